"""Imports nothing that the patch adds, so that it can fail without the patch."""

from engines import engine, generate
from processors import spec


def test_plain_data_constrains_each_sequence(checkpoint):
    choice = spec("choice", choices=["café", "bada"])
    with engine(checkpoint(1000, 1000, 1000)) as llm:
        outputs = generate(llm, n=4, ignore_eos=False, logits_processors=[choice])
    assert len(outputs) == 4
    assert {output.text for output in outputs} <= {"café", "bada"}
