"""Constraints on a model whose tokenizer has `<think>`, `<tool_call>` and the like."""

import pytest

from checkpoints import EOS
from engines import engine, generate, greedy
from processors import spec
from thinking import REPLIES, TOKENIZER, ids, prompt

pytestmark = pytest.mark.once

CALLS = "start: <think> /[a-z ]*/ </think> <tool_call> %json {} </tool_call>"
CONTROL = ["<|assistant|>", "<|channel|>", "<s>"]


@pytest.fixture(scope="module")
def llm(thinker):
    with engine(thinker, allowed_logits_processors=["outlines"]) as llm:
        yield llm


def reply(llm, question, *processors):
    options = {"ignore_eos": False, "logits_processors": list(processors)}
    return greedy(llm, prompt(question), count=30, **options)


@pytest.mark.parametrize(
    ("question", "constraint"),
    [
        ("talk", spec("regex", pattern="<think>[a-z ]+</think>[a-z]+")),
        ("talk", spec("outlines", regex="<think>[a-z ]+</think>[a-z]+")),
        ("talk", spec("choice", choices=["no", REPLIES["talk"]])),
        ("talk", spec("grammar", grammar='start: "<think>" /[a-z ]+/ "</think>bada"')),
        ("call", spec("grammar", grammar=CALLS)),
        (
            "harmony",
            spec(
                "grammar",
                grammar="start: (<|channel|> | <|message|> | <|end|> | /[a-z]+/)+",
            ),
        ),
    ],
)
def test_a_constraint_that_allows_the_models_reply_keeps_its_tokens(
    llm, question, constraint
):
    assert reply(llm, question, constraint) == [*ids(REPLIES[question]), EOS]


def test_a_named_token_is_not_spelled(llm):
    grammar = spec("grammar", grammar="start: </tool_call> <|end|>")
    assert reply(llm, "talk", grammar) == [*ids("</tool_call><|end|>"), EOS]


@pytest.mark.parametrize(
    "constraint",
    [spec("regex", pattern="(?s).*"), spec("grammar", grammar="start: /.+/ <|end|>")],
)
def test_control_tokens_stay_out_of_free_text(llm, constraint):
    control = TOKENIZER.convert_tokens_to_ids(CONTROL)

    def favour_them(output_ids, logits):
        logits[control] += 100
        return logits

    assert reply(llm, "talk", favour_them)[0] in control
    assert not set(reply(llm, "talk", favour_them, constraint)) & set(control)


def test_an_unknown_name_is_refused(llm):
    grammar = spec("grammar", grammar='start: "<a>" b\nb: <thought>')
    with pytest.raises(ValueError, match="line 2: <thought> is not an added token"):
        generate(llm, logits_processors=[grammar])
