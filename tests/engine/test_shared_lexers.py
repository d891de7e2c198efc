"""Sequences that fill llguidance's lexer together are served as each is alone."""

import pytest

from engines import V1, engine, generate
from processors import spec

# Nearly every token leads to a new state, so some hundred masks fill a lexer.
PATTERN = "[a-z ]*[a-m][a-z ]{40}"
REGEX = spec("regex", pattern=PATTERN)
WIDE = {"n": 24, "seed": 1, "max_tokens": 24}


def unchanged(output_ids, logits):
    return logits


def check_all_are_served(llm, **options):
    outputs = generate(llm, **WIDE, **options)
    assert {output.finish_reason for output in outputs} == {"length"}
    assert all(output.text.replace(" ", "").islower() for output in outputs)


def standard_field():
    from vllm.sampling_params import StructuredOutputsParams

    return {"structured_outputs": StructuredOutputsParams(regex=PATTERN)}


@pytest.mark.once
def test_in_the_core_in_the_worker_and_on_the_guidance_backend(padded):
    options = {"structured_outputs_config": {"backend": "guidance"}} if V1 else {}
    with engine(padded, **options) as llm:
        check_all_are_served(llm, logits_processors=[REGEX])
        if V1:
            anything = spec("regex", pattern=".*")
            check_all_are_served(llm, logits_processors=[anything, unchanged, REGEX])
            check_all_are_served(llm, **standard_field())
