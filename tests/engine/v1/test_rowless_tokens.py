"""The guidance-rowless-tokens patch."""

import pytest

from checkpoints import make_tokenizer
from engines import engine, generate
from vllm.sampling_params import StructuredOutputsParams


@pytest.mark.parametrize("kind", ["merged", "added"])
def test_guidance_with_three_more_tokens_than_rows(checkpoint, tmp_path, kind):
    """The three also take the mask into another word of 32 bits."""
    tokenizer = make_tokenizer(1027 if kind == "merged" else 1024)
    if kind == "added":
        tokenizer.add_tokens(["one", "two", "three"])
    tokenizer.save_pretrained(tmp_path)
    word = tokenizer.decode([1026]).strip()
    options = {"structured_outputs_config": {"backend": "guidance"}}
    with engine(
        checkpoint(1024, 1024, 1024), tokenizer=str(tmp_path), **options
    ) as llm:
        only = StructuredOutputsParams(choice=[f"a {word}"])
        (output,) = generate(
            llm, structured_outputs=only, ignore_eos=False, max_tokens=16
        )
    assert (output.finish_reason, output.text) == ("stop", f"a {word}")
