"""Random structural tags, against xgrammar and on a real tokenizer, with no engine.

For a longer search, call a test's function with more seeds.
"""

import json
import math
import random
from functools import cache

import numpy as np
import pytest
import xgrammar
from transformers import AutoTokenizer

pytestmark = pytest.mark.once

TEXT_MARKER, CONTROL_MARKER = MARKERS = "<think>", "<|call|>"
LONE_MARKER = "<|end|>"
"""For the format `token`. xgrammar loses a reading where fixed text has that too."""
PIECES = [*'abx01-,:; \n"{}[]<>/=', "true", "false", "é", *MARKERS, LONE_MARKER]
"""What the outputs are made of. They cannot spell a marker."""
FIXED = ["a", "ab", "b: ", " ", "\n", ",", "1", '"', "}\n", "</a>", "é", *MARKERS]
TRIGGERS = ["<a", "[b", "x=", f"{TEXT_MARKER}\n", CONTROL_MARKER]
"""None can overlap another. xgrammar would take the first, and we take either."""
SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": 0},
    {"enum": [1, 10, "a"]},
    {"type": "string"},
    {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    {
        "type": "object",
        "properties": {"a": {"type": "string"}, "b": {"$ref": "#"}},
        "required": ["a"],
        "additionalProperties": False,
    },
]
PATTERNS = ["[a-z]+", "[01]*", "a|ab", r"[^\n]{1,3}", "[ab ]+b", "(a,)?"]
GRAMMARS = ['root ::= "a" | "[" root "]"', 'root ::= [ab]* ","?']


def draw_format(rng, depth):
    def inner():
        return draw_format(rng, depth - 1)

    def some(options, least=0):
        return rng.sample(options, rng.randint(least, 2))

    def tag(begin=""):
        ends = some(FIXED, 1)
        begin += rng.choice(FIXED)
        return {"type": "tag", "begin": begin, "content": inner(), "end": ends}

    def flags(*names):
        return {name: rng.random() < 0.4 for name in names}

    leaves = ["const_string", "token", "any_text", "json_schema", "regex", "grammar"]
    nests = ["sequence", "sequence", "or", "optional", "star", "plus", "repeat", "tag"]
    nests += ["tag", "triggered_tags", "tags_with_separator", "dispatch"]
    match kind := rng.choice(nests if depth > rng.random() * 1.5 else leaves):
        case "const_string":
            fields = {"value": "".join(some(FIXED, 1))}
        case "token":
            fields = {"token": LONE_MARKER}
        case "any_text":
            fields = {"excludes": some(FIXED)}
        case "json_schema":
            fields = {"json_schema": rng.choice(SCHEMAS)}
            # Our default for whitespace is stricter than xgrammar's.
            fields["max_whitespace_cnt"] = rng.choice([1, 2])
        case "regex":
            fields = {"pattern": rng.choice(PATTERNS)}
        case "grammar":
            fields = {"grammar": rng.choice(GRAMMARS)}
        case "sequence":
            between = {"type": "const_string", "value": rng.choice(FIXED)}
            fields = {"elements": [inner(), *[between][: rng.randrange(3)], inner()]}
        case "or":
            fields = {"elements": [inner(), inner()]}
        case "optional" | "star" | "plus":
            fields = {"content": inner()}
        case "repeat":
            fields = {"min": rng.randrange(3), "max": rng.choice([2, 3, -1])}
            fields["content"] = inner()
        case "tag":
            fields = tag()
        case "triggered_tags":
            triggers = some(TRIGGERS, 1)
            fields = {"triggers": triggers, "tags": list(map(tag, triggers))}
            fields |= flags("at_least_one", "stop_after_first")
            fields["excludes"] = some([";", "0/"])
        case "tags_with_separator":
            fields = {"tags": [tag(), tag()], "separator": rng.choice(FIXED)}
            fields |= flags("at_least_one", "stop_after_first")
        case "dispatch":
            fields = {"rules": [[each, inner()] for each in some(TRIGGERS, 1)]}
            fields |= flags("loop") | {"excludes": some([";", "0/"])}
    return {"type": kind} | fields


class Model:
    """A vocabulary, with both compilers."""

    def __init__(self, table):
        from vllm.constraints.compile.compiler import Compiler

        self.table, self.eos, self._ours = table, table.eos_ids[0], Compiler(table)
        names = {i: name.encode() for name, i in table.named_ids.items()}
        self.texts = [t or names.get(i, b"") for i, t in enumerate(table.texts)]
        self._stock = xgrammar.GrammarCompiler(
            xgrammar.TokenizerInfo(self.texts, stop_token_ids=[self.eos]), max_threads=1
        )

    def ours(self, tag):
        """What makes a matcher, or None if the tag is refused."""
        from vllm.constraints.errors import LogitsSpecError
        from vllm.constraints.masks.mask_budget import MaskBudget
        from vllm.grammars.constraint import Constraint

        source = Constraint("tags", "structural_tag", tag, is_standard=True)
        try:
            compiled = self._ours.compile(source)
        except LogitsSpecError:
            return None
        return lambda: compiled.new_matcher(MaskBudget(math.inf))

    def stock(self, tag):
        try:
            compiled = self._stock.compile_structural_tag(tag)
        except RuntimeError:
            return None
        return lambda: StockMatcher(compiled, len(self.texts))

    def spell(self, ids):
        return b"".join(self.texts[i] for i in ids)


class StockMatcher:
    def __init__(self, compiled, size):
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._bitmask = xgrammar.allocate_token_bitmask(1, size)
        self.try_accept = self._matcher.accept_token

    def next_token_bitmask(self):
        self._matcher.fill_next_token_bitmask(self._bitmask)
        return self._bitmask.numpy().tobytes()


@cache
def small_model():
    from vllm.vocab.token_table import TokenTable

    texts = [*(each.encode() for each in PIECES[:-2]), b"", b"", b""]
    texts += [bytes([i]) for i in range(256) if bytes([i]) not in texts]
    named = {name: PIECES.index(name) for name in (*MARKERS, LONE_MARKER)}
    return Model(TokenTable(texts, [len(PIECES)], named | {"<eos>": len(PIECES)}))


@cache
def real_model(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    from vllm.vocab.token_table import TokenTable

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens([TEXT_MARKER])
    tokenizer.add_tokens([CONTROL_MARKER, LONE_MARKER], special_tokens=True)
    return Model(TokenTable.read(tokenizer, len(tokenizer), [tokenizer.eos_token_id]))


def draw_tag(rng):
    return json.dumps({"type": "structural_tag", "format": draw_format(rng, 3)})


def allowed(matcher):
    bits = np.frombuffer(matcher.next_token_bitmask(), np.uint8)
    return np.unpackbits(bits, bitorder="little")


def draw_output(rng, matcher, eos):
    """Ids of `PIECES` that the masks allow, and an EOS; or None if none comes soon."""
    ids = []
    while len(ids) < 30:
        if not (options := np.flatnonzero(allowed(matcher)[: eos + 1]).tolist()):
            break
        may_end = eos in options and rng.random() < 0.15
        ids.append(eos if may_end else rng.choice(options))
        if not matcher.try_accept(ids[-1]):
            return None
        if ids[-1] == eos:
            return ids
    return None


def allows(matcher, ids, model):
    """Whether it allows the text of these ids.

    Ours may want a token in bytes: a control token in a part, or one across its end.
    """
    for i in ids:
        is_whole = allowed(matcher)[i] and model.texts[i] not in (b"true", b"false")
        in_bytes = [model.texts.index(bytes([byte])) for byte in model.texts[i]]
        for each in [i] if is_whole or i == model.eos else in_bytes:
            if not (allowed(matcher)[each] and matcher.try_accept(each)):
                return False
    return True


def test_both_allow_the_same_texts(seeds=range(120)):
    model, count = small_model(), 0
    for rng in map(random.Random, seeds):
        tag = draw_tag(rng)
        if not ((ours := model.ours(tag)) and (stock := model.stock(tag))):
            continue
        for one, other in [(ours, stock), (stock, ours)] * 8:
            if ids := draw_output(rng, one(), model.eos):
                only = "ours" if one is ours else "stock"
                assert allows(other(), ids, model), (only, model.spell(ids), tag)
                count += 1
    assert count > 4 * len(seeds)


def test_each_token_of_a_mask_is_accepted(seeds=range(30), model=None):
    """Outputs are made of tokens with punctuation, as those cross a hole's edges."""
    model, count = model or real_model(), 0
    marks = set("".join(PIECES).encode()) - set(b"truefalsthinkc")
    liked = np.array([i for i, t in enumerate(model.texts) if t and marks >= set(t)])
    for rng in map(random.Random, seeds):
        if not (ours := model.ours(tag := draw_tag(rng))):
            continue
        matcher, ids, masks = ours(), [], []
        while len(ids) < 16:
            flags = allowed(matcher)
            assert flags.any(), (model.spell(ids), tag)
            assert flags[model.eos] == takes(matcher, model.eos)
            flags[model.eos] = False
            if not len(every := np.flatnonzero(flags)):
                break
            common = liked[flags[liked] > 0].tolist() or [int(every[0])]
            tried = [int(rng.choice(every)) for _ in range(5)]
            tried += rng.sample(common, min(len(common), 40))
            for i in tried:
                assert takes(matcher, i), (model.spell(ids), model.texts[i], tag)
            count += len(tried)
            masks.append(matcher.next_token_bitmask())
            ids.append(rng.choice(tried[4:]))
            assert matcher.try_accept(ids[-1])
        for mask in reversed(masks):
            matcher.rollback(1)
            assert matcher.next_token_bitmask() == mask, (model.spell(ids), tag)
    assert count > 100 * len(seeds)


def takes(matcher, token_id):
    is_taken = matcher.try_accept(token_id)
    matcher.rollback(is_taken)
    return is_taken
