"""A constraint that must end before `min_tokens` does, as `structured_outputs` does."""

import pytest

from checkpoints import EOS, make_tokenizer
from engines import NGRAM, PROMPT, engine, run_together
from processors import spec
from vllm.sampling_params import StructuredOutputsParams

SEVEN, Z = make_tokenizer(1000).convert_tokens_to_ids(["7", "z"])
LIKES_EOS = {"logit_bias": {EOS: 100}}
# The pattern, the options, and the number of tokens with the one that stops.
CASES = [
    ("7", {"min_tokens": 4}, 2),
    ("7+", {"min_tokens": 3, **LIKES_EOS}, 4),
    ("7{1,2}", {"min_tokens": 4, **LIKES_EOS}, 3),
    ("7?", {"min_tokens": 1, "allowed_token_ids": [EOS]}, 1),
]


def unchanged(output_ids, logits):
    return logits


def only_the_best(output_ids, logits):
    return logits.masked_fill(logits < logits.max(), -float("inf"))


def placements(pattern):
    regex = spec("regex", pattern=pattern)
    standard = {"structured_outputs": StructuredOutputsParams(regex=pattern)}
    lists = [
        [regex],
        [regex, spec("ban_tokens", ids=[5])],
        [unchanged, regex],
        [regex, only_the_best],
        [spec("regex", pattern=".*"), unchanged, regex],
        [spec("outlines", regex=pattern)],
    ]
    beside = standard | {"logits_processors": [regex]}
    return [standard, beside, *({"logits_processors": each} for each in lists)]


class TestWithoutSpeculation:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        with engine(padded, allowed_logits_processors=["outlines"]) as llm:
            yield llm

    @pytest.mark.parametrize(("pattern", "options", "length"), CASES)
    def test_every_placement_ends_as_the_standard_field_does(
        self, llm, pattern, options, length
    ):
        requests = [(PROMPT, options | each) for each in placements(pattern)]
        outputs = [output for (output,) in run_together(llm, *requests)]
        ends = [(o.text, o.finish_reason, o.stop_reason) for o in outputs]
        assert ends == ends[:1] * len(ends) and ends[0][1] == "stop"
        assert {len(output.token_ids) for output in outputs} == {length}

    def test_a_stop_id_that_is_all_that_is_left(self, llm):
        regex = spec("regex", pattern="7z7")
        options = {
            "min_tokens": 4,
            "stop_token_ids": [Z],
            "allowed_token_ids": [SEVEN, Z],
        }
        for processors in ([regex], [unchanged, regex]):
            request = PROMPT, options | {"logits_processors": processors}
            ((output,),) = run_together(llm, request)
            assert list(output.token_ids) == [SEVEN, Z] and output.stop_reason == Z

    def test_an_earlier_processor_sees_the_ban(self, llm):
        processors = [only_the_best, spec("regex", pattern="(?s).*")]
        options = {"logits_processors": processors, "min_tokens": 3, **LIKES_EOS}
        ((output,),) = run_together(llm, (PROMPT, options))
        assert output.finish_reason == "stop" and len(output.token_ids) == 4


@pytest.mark.gpu_runner
@pytest.mark.since("0.35.0")
def test_among_drafts(padded):
    options = {"max_tokens": 16, "min_tokens": 9, "allowed_token_ids": [SEVEN, EOS]}
    requests = [
        (
            PROMPT,
            options | LIKES_EOS | {"logits_processors": [spec("regex", pattern=p)]},
        )
        for p in ("7+", "7{1,7}")
    ]
    with engine(padded, speculative_config=NGRAM) as llm:
        outputs = [output for (output,) in run_together(llm, *requests)]
    assert [(o.text, o.finish_reason) for o in outputs] == [
        ("7" * 9, "stop"),
        ("7" * 7, "stop"),
    ]
