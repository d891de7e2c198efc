"""A model with two EOS ids, and an engine core in this process."""

from checkpoints import EOS, with_eos_ids
from engines import engine, generate


def test_the_second_one_stops_a_request(padded, tmp_path):
    with engine(with_eos_ids(padded, tmp_path, [EOS, 500])) as llm:
        (output,) = generate(llm, logit_bias={500: 100}, ignore_eos=False)
    assert (list(output.token_ids), output.stop_reason) == ([500], 500)
