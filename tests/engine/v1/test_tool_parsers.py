"""Each of upstream's parsers that has a tag, against our grammar, with no engine."""

import json
import random
import re
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import xgrammar
from transformers import AutoTokenizer

from parser_formats import CALLS, tokenized
from tool_calls import SCHEMAS, VALID, tools, well_formed
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.parser_manager import ParserManager
from vllm.tool_parsers import ToolParserManager

pytestmark = pytest.mark.once

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITH_A_TAG = [
    name
    for name in ToolParserManager.list_registered()
    if ToolParserManager.get_tool_parser(name).structural_tag_model
    and name != "ergo"  # It falls back: see its own test.
]
DRAWS = 3
_NO_TOKENS = ("parameter", "function>", "invoke", "DSML")
_AWKWARD = ["\n", "\n\n", " ", '"', "5", "-1", "null", "true", "[", "]", "{", "}", "é"]
_AWKWARD += ['"}', '",', '":', "\\", "</", "<", "```", ";", "<parameter=a>", "<think>"]
_ENDS = ["</parameter>", "</｜DSML｜parameter>", "</｜DSML｜ parameter>", "</function>"]
_ENDS += ["</arg_value>", "<|close|>", "</invoke>", "</｜DSML｜invoke>", '"', "}", "]"]


@cache
def model(is_harmony):
    """A tokenizer with each family's markers, and a compiler for it."""
    from vllm.constraints.compile.compiler import Compiler
    from vllm.vocab.token_table import TokenTable

    if is_harmony:
        return harmony()
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    markup = re.findall(r'<[^<>\s="]+>', "".join(CALLS[name] for name in WITH_A_TAG))
    names = {each for each in markup if not any(part in each for part in _NO_TOKENS)}
    names |= {"<think>", "</think>", "｜DSML｜", "<|python_tag|>"}
    tokenizer.add_tokens(sorted(name for name in names if "|" not in name))
    tokenizer.add_tokens(sorted(n for n in names if "|" in n), special_tokens=True)
    table = TokenTable.read(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    encode = cache(lambda text: tokenizer.encode(text, add_special_tokens=False))
    return SimpleNamespace(
        tokenizer=tokenizer, compiler=Compiler(table), encode=encode, table=table
    )


def harmony():
    """gpt-oss's parser reads the ids of its own encoding."""
    from vllm.constraints.compile.compiler import Compiler
    from vllm.vocab.token_table import TokenTable

    encoding = get_encoding()
    encode = cache(lambda text: encoding.encode(text, allowed_special="all"))
    names = ["start", "end", "message", "channel", "constrain", "call"]
    named = {f"<|{name}|>": encode(f"<|{name}|>")[0] for name in names}
    texts = [b""] * (max(named.values()) + 1)
    for i in range(199_998):
        if "\ufffd" not in (text := encoding.decode([i])):
            texts[i] = text.encode()
    table = TokenTable(texts, [named["<|call|>"]], named)
    tokenizer = tokenized(CALLS["openai"])[0]
    return SimpleNamespace(
        tokenizer=tokenizer, compiler=Compiler(table), encode=encode, table=table
    )


class Request:
    """A request with tools, as the server's parser has adjusted it."""

    def __init__(self, name, choice, strict=None, schemas=SCHEMAS, **fields):
        self.model = model(is_harmony := name == "openai")
        self._kind = ParserManager.get_parser(name, None, True, is_harmony=is_harmony)
        if choice in schemas:
            choice = {"type": "function", "function": {"name": choice}}
        self.body = ChatCompletionRequest(
            messages=[], tools=tools(strict, schemas), tool_choice=choice, **fields
        )
        self.body = self._parser().adjust_request(self.body)
        self.given = self.body.extract_structured_outputs()

    def _parser(self):
        options = {"enable_thinking": False}
        return self._kind(
            self.model.tokenizer, self.body.tools, chat_template_kwargs=options
        )

    def matcher(self):
        from vllm.constraints.masks.mask_budget import MaskBudget
        from vllm.grammars.constraint import Constraint

        tag = Constraint(
            "tags", "structural_tag", self.given.exact_tag, is_standard=True
        )
        return self.model.compiler.compile(tag).new_matcher(MaskBudget(float("inf")))

    def allows(self, text):
        matcher = self.matcher()
        ids = [*self.model.encode(text), self.model.table.eos_ids[0]]
        return all(allowed(matcher)[i] and matcher.try_accept(i) for i in ids)

    def draw(self, rng, start=""):
        """The ids of an output that the masks allow, or None if it grows too long."""
        matcher, ids, eos = self.matcher(), [], self.model.table.eos_ids[0]
        markup = re.findall(
            r"<[^<>]+>",
            json.dumps(json.loads(self.given.exact_tag), ensure_ascii=False),
        )
        markup, wanted = sorted(set(markup)), list(self.model.encode(start))
        while len(ids) < 400:
            flags = allowed(matcher)
            if flags[eos] and not wanted and (flags.sum() == 1 or rng.random() < 0.6):
                return ids
            flags[eos] = False
            if not (wanted and flags[wanted[0]]):
                phrases = rng.choice([_AWKWARD, _ENDS, _ENDS, markup, []])
                phrases = [
                    each for each in map(self.model.encode, phrases) if flags[each[0]]
                ]
                choices = np.flatnonzero(flags)
                assert len(choices), f"It is stuck after {self.text(ids)!r}"
                wanted = list(rng.choice(phrases or [[int(rng.choice(choices))]]))
            ids.append(wanted.pop(0))
            assert matcher.try_accept(ids[-1]), self.text(ids)
        return None

    def text(self, ids):
        table = self.model.table
        names = {i: name.encode() for name, i in table.named_ids.items()}
        return b"".join(table.texts[i] or names[i] for i in ids).decode(
            errors="replace"
        )

    def parsed_whole(self, ids):
        _, _, calls = self._parser().parse(self.text(ids), self.body, True, ids)
        return [(call.name, json.loads(call.arguments)) for call in calls or ()]

    def parsed_in_a_stream(self, ids):
        parser, calls, sent, unsent = self._parser(), {}, "", []
        for count, token_id in enumerate([*ids, *self.model.table.eos_ids], 1):
            text, is_last = self.text(ids[:count]), count > len(ids)
            unsent.append(token_id)
            if text.endswith("\ufffd") and not is_last:
                continue
            delta = parser.parse_delta(
                text[len(sent) :], unsent, self.body, [1], finished=is_last
            )
            sent, unsent = text, []
            for call in delta.tool_calls if delta else ():
                whole = calls.setdefault(call.index, ["", ""])
                whole[0] += call.function.name or ""
                whole[1] += call.function.arguments or ""
        return [(name, json.loads(text or "{}")) for name, text in calls.values()]


def allowed(matcher):
    bits = np.frombuffer(matcher.next_token_bitmask(), np.uint8)
    return np.unpackbits(bits, bitorder="little")


def stock_allows(request, text):
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]))
    compiled = compiler.compile_structural_tag(request.given.structural_tag)
    matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
    return matcher.accept_string(text) and matcher.is_terminated()


def test_they_are_found():
    assert {"hermes", "qwen3_coder", "glm47", "minimax_m2", "deepseek_v4"} < {
        *WITH_A_TAG
    }


@pytest.mark.parametrize("name", WITH_A_TAG)
def test_a_random_call_is_parsed_into_valid_arguments(name):
    rng, count = random.Random(0), 0
    choices = [("required", None), *((tool, None) for tool in SCHEMAS), ("auto", True)]
    if name == "kimi_k3":  # It refuses a named tool.
        choices = [each for each in choices if each[0] not in SCHEMAS] * 3
    for choice, strict in choices:
        request = Request(name, choice, strict)
        start = (
            well_formed(name, "\0", {}).partition("\0")[0] if choice == "auto" else ""
        )
        for ids in filter(None, (request.draw(rng, start) for _ in range(DRAWS))):
            try:
                calls = request.parsed_whole(ids)
                assert calls or choice == "auto"
                for called, arguments in calls:
                    jsonschema.validate(arguments, SCHEMAS[called])
                for called, arguments in (streamed := request.parsed_in_a_stream(ids)):
                    jsonschema.validate(arguments, SCHEMAS[called])
                # Text after a call makes Llama's parser drop it, but not in a stream.
                may_differ = name.startswith("llama") and choice == "auto"
                assert len(streamed) == len(calls) or may_differ
            except Exception as e:
                raise AssertionError(f"{choice}: {request.text(ids)!r}") from e
            count += len(calls)
    assert count >= 2 * DRAWS


@pytest.mark.parametrize("name", WITH_A_TAG)
def test_a_well_formed_call_is_allowed_and_comes_back(name):
    request, count = Request(name, "auto", strict=True), 0
    for tool, arguments in VALID:
        text = well_formed(name, tool, arguments)
        if name == "kimi_k3":
            text = f"<|close|>response<|sep|>{text}"
        if name == "hy_v4":
            text = text.replace("\n<arg", "<arg")
        assert request.allows(text), text
        assert request.parsed_whole(request.model.encode(text)) == [(tool, arguments)]
        count += stock_allows(request, text)
    assert count >= 2


@pytest.mark.parametrize("name", WITH_A_TAG)
def test_no_prose_can_take_the_place_of_a_formatted_answer(name):
    given = {"name": "seven", "schema": {"const": 7}}
    wanted = {"type": "json_schema", "json_schema": given}
    request = Request(name, "auto", response_format=wanted)
    assert not allowed(request.matcher())[request.model.encode("Sure")[0]]
    assert name == "openai" or request.allows("7")


@pytest.mark.parametrize(
    ("name", "careless"),
    [("glm47", {"type": "int"}), ("hermes", {"enum": ["<tool_call>"]})],
)
def test_a_careless_tool_is_as_on_stock_and_the_others_are_enforced(name, careless):
    units = {"unit": {"enum": ["c", "f"]}}
    schemas = {
        "bad": {"properties": units | {"n": careless}},
        "ok": {"properties": units},
    }
    request = Request(name, "required", schemas=schemas)
    for arguments in ({"unit": "c", "n": "x"}, {"unit": "k"}, {"other": "x"}):
        text = well_formed(name, "bad", arguments).replace("bad\n<", "bad<")
        assert request.allows(text) == stock_allows(request, text), text
    assert request.allows(well_formed(name, "ok", {"unit": "c"}))
    assert not request.allows(well_formed(name, "ok", {"unit": "k"}))


def test_a_responses_request_keeps_its_format_to_repeat_it():
    wanted = {"type": "json_schema", "name": "seven", "schema": {"const": 7}}
    tool = {"type": "function", "name": "ping", "parameters": SCHEMAS["ping"]}
    body = ResponsesRequest(input="", tools=[tool], text={"format": wanted})
    parser = ParserManager.get_parser("hermes", None, True)(model(False).tokenizer)
    tags = [
        parser.adjust_request(body).extract_structured_outputs().exact_tag for _ in "12"
    ]
    assert body.text.format.name == "seven"
    assert "ping" in tags[0] and tags[0] == tags[1]


def test_an_argument_whose_type_the_parser_cannot_find_is_not_lost():
    named = {"$defs": {"n": {"$anchor": "n", "type": "integer"}}}
    schemas = {"f": named | {"properties": {"count": {"$ref": "#n"}}}}
    request = Request("qwen3_coder", "required", schemas=schemas)
    assert request.allows(well_formed("qwen3_coder", "f", {"count": 1}))
    with pytest.raises(ValueError, match="take it for a string"):
        Request("qwen3_coder", "required", True, schemas).matcher()


@pytest.mark.since("0.36.0")
def test_ergos_calls_are_left_to_upstreams_backend(monkeypatch):
    """Its tag takes arguments in any order, which `exact` refuses."""
    tokenizer = model(False).tokenizer
    ids = {f"<ctrl{n}>": n + 3 for n in range(101)}
    monkeypatch.setattr(tokenizer, "control_ids", ids, raising=False)
    request = Request("ergo", "required", True)
    xgrammar.Grammar.from_structural_tag(request.given.structural_tag)
    with pytest.raises(ValueError, match="any_order"):
        request.matcher()
