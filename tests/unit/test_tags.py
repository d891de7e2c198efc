"""Structural tags, on bytes and a few tokens that cross the edges of a hole."""

import gc
import json
import math
import weakref

import pytest
from tokenizers import AddedToken

from test_forced import Trained
from tiny import PIECES
from vllm.constraints.admission import admission_for
from vllm.constraints.compile.compiler import Compiler, compiler_for
from vllm.constraints.compile.libraries.validator import AnswerJob
from vllm.constraints.compile.translation import TagTranslation
from vllm.constraints.masks.forced import ForcedTokens
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.tags import allowed, compiled
from vllm.constraints.tags.admission import TagAdmission
from vllm.constraints.waiting import run_check
from vllm.grammars.constraint import Constraint
from vllm.limits.settings import GRAMMAR_SECONDS
from vllm.logits_specs import LogitsSpecError, Vocabulary
from vllm.vocab.token_table import TokenTable

WORDS = ['"}', '"}\n', "}\n", '",', ' "', ' {"', " a", " ab", " a.", ".\n", "></", ">a"]
WORDS += ["1,", ", ", "<think>", "word"]
TEXTS = [*(bytes([i]) for i in range(256)), *(w.encode() for w in WORDS), b"", b""]
CALL, EOS = len(TEXTS) - 2, len(TEXTS) - 1
NAMED = {name: TEXTS.index(name.encode()) for name in ("<think>", "word")}
NAMED |= {"<|call|>": CALL, "</s>": EOS}
IDS = {text: i for i, text in enumerate(TEXTS) if text} | {b"<|call|>": CALL}
COMPILER = Compiler(TokenTable(TEXTS, [EOS], NAMED))


def of(kind, **fields):
    return {"type": kind} | fields


def fixed(text):
    return of("const_string", value=text)


def row(*items):
    formats = [fixed(each) if isinstance(each, str) else each for each in items]
    return of("sequence", elements=formats)


def free(*excludes):
    return of("any_text", excludes=excludes)


def regex(pattern):
    return of("regex", pattern=pattern)


def schema(given, **fields):
    return of("json_schema", json_schema=given, **fields)


def tag(begin, content, end):
    return of("tag", begin=begin, content=content, end=end)


def triggered(*tags, **fields):
    return of("triggered_tags", triggers=["<f"], tags=tags, **fields)


def having(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def xml(given, style="qwen_xml"):
    return tag("<f>\n", schema(given, style=style), "</f>")


def members(**values):
    each = (f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in values.items())
    return f"<f>\n{''.join(each)}</f>"


DIGIT, STRING = {"type": "integer", "minimum": 0, "maximum": 9}, {"type": "string"}
F, G = tag("<f>", schema(DIGIT), "</f>"), tag("<fg>", regex("[a-z]+"), "</f>")
A = fixed("a")
UNREADABLE = {"$ref": "#/nowhere"}


def constraint(given):
    whole = given if "structures" in given else of("structural_tag", format=given)
    return Constraint("tags", "structural_tag", json.dumps(whole), is_standard=True)


def begin(given, compiler=COMPILER, seconds=math.inf):
    return compiler.compile(constraint(given)).new_matcher(MaskBudget(seconds))


def encode(text):
    """With the longest tokens."""
    data, ids = text.encode(), []
    while data:
        start = max(filter(data.startswith, IDS), key=len)
        ids.append(IDS[start])
        data = data[len(start) :]
    return ids


def mask(matcher):
    bits = int.from_bytes(matcher.next_token_bitmask(), "little")
    return {i for i in range(bits.bit_length()) if bits >> i & 1}


def follows(matcher, ids):
    """Whether the masks allow the ids. Each of their tokens must be accepted."""
    for token_id in ids:
        assert (options := mask(matcher)), "It is a dead end."
        for i in options.intersection([*b'a1 ",}>\n', *range(256, EOS + 1)]):
            assert matcher.try_accept(i), TEXTS[i]
            matcher.rollback(1)
        assert mask(matcher) == options
        if token_id not in options:
            assert not matcher.try_accept(token_id)
            return False
        assert matcher.try_accept(token_id)
    return True


def allows(given, text):
    return follows(begin(given), [*encode(text), EOS])


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        (fixed("é<think>"), ["é<think>"], ["é", "é<think>a"]),
        (of("token", token=CALL), ["<|call|>"], ["", "<think>"]),
        (free("ab"), ["", "a b<|call|>"], ["x ab", "aab"]),
        (of("any_tokens", exclude_tokens=["<think>"]), ["<|call|>"], ["a<think>"]),
        (of("or", elements=[A, fixed("ab")]), ["a", "ab"], ["", "b"]),
        (of("optional", content=A), ["", "a"], ["aa"]),
        (of("star", content=A), ["", "aaa"], ["b"]),
        (of("plus", content=A), ["a", "aaa"], [""]),
        (of("repeat", min=2, max=3, content=A), ["aa", "aaa"], ["a", "aaaa"]),
        (of("repeat", min=2, max=-1, content=A), ["aaaaa"], ["a"]),
        (tag("[", free(), ["]", "."]), ["[a]", "[."], ["[a", "[a.]"]),
        (tag(of("token", token=CALL), A, ""), ["<|call|>a"], ["a"]),
        (
            triggered(F, G, excludes=["no"]),
            ["", "a<f>1</f>b<fg>x</f><"],
            ["<f>10</f>", "<fx", "<f>1", "no"],
        ),
        (triggered(F, at_least_one=True), ["<f>1</f>a<f>2</f>"], ["", "a<f>1</f>"]),
        (triggered(F, stop_after_first=True), ["a", "a<f>1</f>"], ["<f>1</f>a"]),
        (
            of(
                "token_triggered_tags",
                trigger_tokens=[CALL],
                tags=[tag(of("token", token=CALL), A, ".")],
            ),
            ["b<|call|>a.\n"],
            ["<|call|>b"],
        ),
        (
            of("tags_with_separator", tags=[F, G], separator=", "),
            ["", "<f>1</f>, <fg>a</f>"],
            ["<f>1</f>, ", "<f>1</f><f>1</f>"],
        ),
        (of("dispatch", rules=[["=", A]]), ["b=ab=a"], ["=b"]),
        (of("dispatch", rules=[["=", A]], loop=False), ["b=a"], ["=ab"]),
        (tag("[", of("dispatch", rules=[["=", A]]), "]"), ["[]=a]"], ["[=]"]),
        (of("token_dispatch", rules=[[CALL, A]]), ["<|call|>a"], ["<|call|>b"]),
        (
            row("[", of("grammar", grammar='root ::= "a" | "(" root ")"'), "]"),
            ["[((a))]"],
            ["[(a]"],
        ),
        (
            {
                "structures": [{"begin": "<f>", "schema": DIGIT, "end": "</f>"}],
                "triggers": ["<f"],
            },
            ["a<f>1</f>b"],
            ["<f>a</f>"],
        ),
        (schema(True), ['[{"a": 1}]'], ["a"]),
        (schema(having(a=DIGIT), max_whitespace_cnt=1), ['{ "a":1}'], ['{  "a":1}']),
        (
            tag("<f>", schema(STRING, excludes=["</f>"]), "</f>"),
            ['<f>"</"</f>'],
            ['<f>"</f>"</f>'],
        ),
        (
            tag("<f>", schema({"uniqueItems": True, "type": "array"}), "]"),
            ['<f>[1, {"a": 1, "b": 1}]]'],
            ["<f>[1, 1]]", '<f>[{"a": 1, "a": 2}]]'],
        ),
        (
            of("qwen_xml_parameter", json_schema=having(a=DIGIT)),
            ["<parameter=a>1</parameter>"],
            ["", "<parameter=a>10</parameter>"],
        ),
        (
            xml(having(a=STRING | {"maxLength": 3}, b=DIGIT)),
            [members(a="a<", b=1)],
            [members(a="abcd", b=1), members(a="a")],
        ),
        (
            xml({"additionalProperties": DIGIT}),
            [members(a=1, ab=2)],
            [members(a=1, b=2).replace("=b", "=a")],
        ),
        # Tokens that enter a hole, leave one, or do both.
        (row("x: ", regex("[a-z]+"), ".", free()), ["x: ab.\n", "x: a."], ["x: ."]),
        (
            row("[", schema(DIGIT), ", ", schema(STRING), ", ", schema(STRING), "]"),
            ['[1, "a", "b"]'],
            ['[1, "a", 1]'],
        ),
        (row(regex("[a-z]+"), " ", regex("[a-z]+")), ["b ab"], ["b a."]),
        (row("a ", schema(having(a=STRING)), "\n"), ['a {"a": "b"}\n'], ["a {}\n"]),
        (row(schema(DIGIT), "1"), ["21"], ["2", "211"]),
    ],
)
def test_formats(given, good, bad):
    assert [text for text in good + bad if allows(given, text)] == good


@pytest.mark.parametrize(
    "part", [regex("a+"), of("grammar", grammar='root ::= "a"+'), schema(STRING)]
)
def test_many_tokens_enter_a_hole_as_few_do(monkeypatch, part):
    given = row(" ", part, "b")
    expected = mask(begin(given))
    monkeypatch.setattr(allowed, "_MOST_TRIED", 0)
    assert mask(begin(given, Compiler(COMPILER.table))) == expected > {ord(" ")}


@pytest.mark.parametrize("marker", ["<think>", "<|call|>"])
def test_a_marker_is_only_its_token(marker):
    assert not follows(begin(fixed(marker)), marker.encode())
    assert not follows(begin(tag("", free(), marker)), marker.encode())


def test_an_added_word_is_no_marker():
    assert follows(begin(fixed("word")), [*b"word", EOS])


def nested(depth):
    return of("optional", content=nested(depth - 1)) if depth else A


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (of("other"), "'other' is not supported"),
        (of("const_string"), "no structural tag: KeyError"),
        (of("const_string", value=1), "no structural tag"),
        (of("const_string", value="\ud800"), "surrogates"),
        (of("sequence", elements="ab"), "no structural tag"),
        (of("or", elements=[]), "empty list"),
        (of("token", token=1), "no marker"),
        (of("token", token="word"), "no marker"),
        (of("token", token="</s>"), "no marker"),
        (of("any_text", max_chars=5), "limit on its length"),
        (free("a" * 257), "over 256 bytes"),
        (of("repeat", min=2, max=1, content=A), "from 2 to 1"),
        (of("repeat", min=0, max=math.inf, content=A), "no structural tag"),
        (of("repeat", min=0, max=10**6, content=free()), "may be empty"),
        (triggered(tag("<g>", A, "")), "begins with no trigger"),
        (schema(False), "must be an object"),
        (schema({}, any_order=True), "any_order"),
        (schema({}, style="gemma"), "style 'gemma'"),
        (schema({}, excludes=["a"]), "must be markup"),
        (schema({"const": "a</f>"}, excludes=["</f>"]), "spells </f>"),
        (schema(UNREADABLE), "nowhere"),
        (regex("("), "unterminated"),
        (regex(r"<\|call\|>"), "spells the token"),
        (of("grammar", grammar='root ::= "<|call|>"'), "spells the token"),
        (row(free(), schema({})), "touches free text"),
        (of("star", content=regex("a+")), "touches free text or another"),
        (of("or", elements=[schema({"const": i}) for i in range(65)]), "at one place"),
        (nested(250), "levels deep"),
    ],
)
def test_refusals(given, cause):
    with pytest.raises(LogitsSpecError, match=f"(?s)cannot compile.*{cause}"):
        begin(given)


def test_a_note_may_spell_what_is_excluded():
    assert allows(schema(DIGIT | {"description": "</f>"}, excludes=["</f>"]), "1")


def test_a_long_sequence():
    twice = of("or", elements=[row(*"ab" * 5000)] * 2)
    assert follows(begin(of("star", content=twice)), b"abab")


def test_a_best_effort_schema_is_followed_if_it_can_be():
    mark = {"x-best-effort": True}
    assert allows(schema(UNREADABLE | mark), "10")
    assert not allows(schema(DIGIT | mark), "10")
    assert allows(xml(UNREADABLE | mark), members(a="b"))


def test_an_eos_does_not_move_it():
    assert follows(matcher := begin(F), [*encode("<f>1</f>"), EOS, EOS])
    assert matcher.has_ended() and mask(matcher) == {EOS}
    matcher.rollback(3)
    assert not matcher.has_ended() and mask(matcher) == {ord(">")}


def test_it_rolls_back_further_than_it_remembers():
    matcher = begin(row("[", schema(STRING), "]", free()))
    assert all(map(matcher.try_accept, b'["a"]' + b"b" * 1500))
    matcher.rollback(1502)
    assert follows(matcher, [*b'b"]', EOS])


def test_readings_do_not_multiply():
    given = of("plus", content=row(regex("[a ]+"), " "))
    assert all(map((matcher := begin(given)).try_accept, encode("a" + " a" * 12)))
    assert len(matcher._history[-1].insides) <= 13


def test_it_forgets_states(monkeypatch):
    monkeypatch.setattr(compiled, "_MOST_THREADS", 20)
    shared = COMPILER.compile(constraint(fixed("abc" * 30)))
    assert follows(shared.new_matcher(MaskBudget(math.inf)), [*b"abc" * 30, EOS])
    assert len(shared.tag._states) <= 20


def test_a_dropped_tag_needs_no_garbage_collection():
    shared, _ = COMPILER.library("tags").build(constraint(triggered(F, G)))
    assert follows(shared.new_matcher(MaskBudget(math.inf)), encode("<f>1</f>"))
    references = list(map(weakref.ref, shared))
    gc.disable()
    try:
        del shared
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_the_budget_covers_its_first_holes():
    matcher = begin(schema(DIGIT), seconds=1e-9)
    with pytest.raises(LogitsSpecError, match="masks took over"):
        matcher.next_token_bitmask()


class WithMarkers(Trained):
    def __init__(self):
        super().__init__()
        self.backend_tokenizer.pre_tokenizer.add_prefix_space = False
        self.backend_tokenizer.add_tokens([AddedToken('<call name"')])
        self.added_tokens_decoder = self.backend_tokenizer.get_added_tokens_decoder()


@pytest.mark.parametrize(
    ("given", "pieces"),
    [
        (row("X<|user|>name"), ["<|user|>", "name", "</s>"]),
        (row("Xname<|user|>", free()), ["name", "<|user|>"]),
        (row('X<call name"', free()), ['<call name"']),
        (row("X", regex("ok"), "<|user|>", regex("[ab]")), ["ok", "<|user|>"]),
        (row("X", regex("ok"), '": true<|user|>'), ["ok", '":', "Ġtrue", "<|user|>"]),
        (row("X", free(), "name"), []),
    ],
)
def test_jumps(given, pieces):
    tokenizer = WithMarkers()
    size = tokenizer.backend_tokenizer.get_vocab_size()
    vocabulary = Vocabulary(size, lambda: tokenizer)
    matcher, forced = begin(given, compiler_for(vocabulary)), ForcedTokens(vocabulary)
    ids = [vocabulary.table.texts.index(b"X")]
    assert matcher.try_accept(ids[0])
    while ids[-1] and (more := forced.find([matcher], ids[-1], 0, 99)):
        assert all(map(matcher.try_accept, more))
        ids += more
    found = tokenizer.convert_ids_to_tokens(ids[1:])
    assert found[: len(pieces)] == pieces and found[len(pieces) :] in ([], ["</s>"])


def test_admission_tries_only_new_parts(registry, monkeypatch):
    trials, tried = admission_for(registry.vocabulary, "tiny"), []
    admit, admission = trials.admit, TagAdmission(trials)

    def counting(job, *others):
        tried.append(len(job.parts))
        return admit(job, *others)

    def admitted(*tags):
        given = constraint(triggered(*tags))
        return given, run_check(admission.admit(given, GRAMMAR_SECONDS, "spec"))

    monkeypatch.setattr(trials, "admit", counting)
    loose = tag("<fh>", schema(UNREADABLE | {"x-best-effort": True}), "")
    admitted(F, G, F | {"begin": "<fi>"})
    assert "nowhere" in admitted(G, loose)[1].refusals[0]
    given, (translation, refusals) = admitted(loose, F)
    assert (tried, refusals) == ([2, 1], [])
    compiler = Compiler(registry.vocabulary.table)
    matcher = compiler.compile(TagTranslation(given, translation)).new_matcher(
        MaskBudget(math.inf)
    )
    ids = [PIECES.index(f"<0x{byte:02X}>") for byte in b"<f>10"]
    assert list(map(matcher.try_accept, ids)) == [True] * 4 + [False]
    with pytest.raises(LogitsSpecError, match="nowhere"):
        admitted(F, tag("<fh>", schema(UNREADABLE), ""))
    with pytest.raises(LogitsSpecError, match="may be empty"):
        admitted(tag("<f>", of("repeat", min=10**6, max=-1, content=free()), ""))


def fault(given, *texts):
    job = AnswerJob(constraint(given).text, texts, "structural_tag")
    return COMPILER.try_out(job).decode()


SHORT = {"type": ["string", "null"], "maxLength": 3}
WITH_AN_ID = tag("<f", row(regex(r"\d+"), "<|call|>", schema(DIGIT)), "</f>")


@pytest.mark.parametrize(
    ("given", "valid", "invalid", "cause"),
    [
        (triggered(F), "10<f>1</f>", "<f>1</f>a<f>10</f>", "fails maximum"),
        (triggered(F), "<f> 1\n</f>", "<f> 10\n</f>", "fails maximum"),
        (row(free(), schema(having(a=DIGIT))), '{}{"a": 1}', '{"a": 10}', "fails"),
        (schema({}, any_order=True), '{"a": 1}', '{"a": 1, "a": 1}', "comes twice"),
        (
            triggered(WITH_AN_ID),
            "<f1<|call|>1</f><f2<|call|>1</f>",
            "<f1<|call|>10</f><f2<|call|>1</f>",
            "fails maximum",
        ),
        (
            row(of("repeat", min=0, max=10**6, content=free("<")), F),
            "a<f>1</f>",
            "a<f>10</f>",
            "fails maximum",
        ),
        (xml(having(a=SHORT)), members(a=123), members(a=1234), "$.a fails maxLength"),
        (xml(having(a=SHORT)), members(a="null"), members(a="true"), "maxLength"),
        (xml(having(a=DIGIT)), members(a=1), members(b=1), "fails required"),
        (
            xml(having(a={"uniqueItems": True, "type": "array"})),
            members(a=[1, 2]),
            members(a=[1, 1]),
            "$.a fails uniqueItems",
        ),
        (
            xml(having(a={"enum": ["b"]}), "glm_xml"),
            "<f>\n<arg_key>a</arg_key>\n<arg_value>\nb\n</arg_value></f>",
            "<f>\n<arg_key>a</arg_key>\n<arg_value>c</arg_value></f>",
            "$.a fails enum",
        ),
        (
            xml(having(a=DIGIT), "deepseek_xml"),
            '<f>\n<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter></f>',
            '<f>\n<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter></f>',
            "$.a fails type",
        ),
    ],
)
def test_validation(given, valid, invalid, cause):
    assert fault(given, valid) == ""
    assert cause in fault(given, invalid)


@pytest.mark.parametrize(
    ("given", "texts"),
    [
        (triggered(F, tag("<f>", schema(STRING), "</f>")), ['<f>"a"', '<f>"a"</f>']),
        (triggered(F), ["<f>[1, "]),
        (schema(DIGIT | {"x-best-effort": True}), ["10"]),
        (of("sequence"), ["a"]),
        (tag("<f>", schema(DIGIT, style="gemma"), "</f>"), ["<f>10</f>"]),
    ],
)
def test_validation_passes_what_it_cannot_judge(given, texts):
    assert fault(given, *texts) == ""
