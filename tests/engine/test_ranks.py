"""All patches at once on two ranks, since such an engine takes a minute to start."""

import contextlib

import pytest

from engines import V1, engine, generate, greedy, ray_cluster, sampled_ids
from processors import FAULTY, RECORDER, Counter, spec
from scenarios import PADDING, check_faults, check_guarantees, expected

LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "ray": {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
}
if not V1:  # Its ranks are always Ray's.
    LAYOUTS = {"ray": {"tensor_parallel_size": 2}}


# Ray only starts the ranks, so the model runner that its users have is enough.
MARKS = {"ray": pytest.mark.gpu_runner} if V1 else {}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=MARKS.get(name, ())) for name in LAYOUTS],
)
def llm(request, checkpoint):
    # The embedding has more padding than the head, so each rank must drop some rows.
    model = checkpoint(
        1000, 1048, 1000, head_rows=1032, loud=PADDING, layout="sharded-bin"
    )
    cluster = ray_cluster() if request.param == "ray" else contextlib.nullcontext()
    options = LAYOUTS[request.param] | {"allowed_logits_processors": [RECORDER, FAULTY]}
    with cluster, engine(model, **options) as llm:
        yield llm


def test_a_mismatched_checkpoint_loads_and_padding_is_masked(llm):
    assert greedy(llm) == expected(count=8)
    assert max(sampled_ids(llm, n=4, max_tokens=4)) < 1000


def test_processors_keep_their_guarantees(llm, tmp_path):
    check_guarantees(llm, tmp_path / "events")


def test_a_processor_fails_only_its_own_request(llm):
    check_faults(llm, ["factory", "raise", "nan"])


def test_a_constraint(llm):
    choice = spec("choice", choices=["café"])
    (output,) = generate(llm, ignore_eos=False, logits_processors=[choice])
    assert output.text == "café"


@pytest.mark.v1
def test_a_live_processor_needs_the_pickle_switch(llm):
    with pytest.raises(ValueError, match='{"name": "processors:.*INSECURE_SERIAL'):
        generate(llm, logits_processors=[Counter()])
