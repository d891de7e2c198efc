"""All patches at once on two ranks, since such an engine takes a minute to start."""

import contextlib

import pytest

from checkpoints import make_weights, reference_greedy
from engines import PROMPT, engine, greedy, ray_cluster, sampled_ids

PADDING = range(1000, 1032)
WEIGHTS = make_weights(1032, loud=PADDING)
LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "ray": {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
}


@pytest.fixture(scope="module", params=LAYOUTS)
def llm(request, checkpoint):
    # 1000 / 1048 / 1000 with a head of 1032, so that each rank drops padding too.
    model = checkpoint(
        1000, 1048, 1000, head_rows=1032, loud=PADDING, layout="sharded-bin"
    )
    cluster = ray_cluster() if request.param == "ray" else contextlib.nullcontext()
    with cluster, engine(model, **LAYOUTS[request.param]) as llm:
        yield llm


def test_a_mismatched_checkpoint_loads_and_padding_is_masked(llm):
    assert greedy(llm) == reference_greedy(WEIGHTS, PROMPT, 8, PADDING)
    assert max(sampled_ids(llm, n=4, max_tokens=4)) < 1000
