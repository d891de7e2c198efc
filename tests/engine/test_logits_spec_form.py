"""Imports nothing that the patch adds, so that it can fail without the patch."""

from engines import engine, generate
from processors import spec


def test_plain_data_constrains_each_sequence(checkpoint):
    allow = spec("allow_tokens", ids=[77, 78])
    with engine(checkpoint(1000, 1000, 1000)) as llm:
        outputs = generate(llm, n=4, max_tokens=16, logits_processors=[allow])
    assert len(outputs) == 4
    for output in outputs:
        assert len(output.token_ids) == 16 and {*output.token_ids} <= {77, 78}
