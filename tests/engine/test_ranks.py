"""All patches at once on two ranks, since such an engine takes a minute to start."""

import contextlib

import pytest
import torch

from batched_processors import (
    ECHO,
    NOISY,
    Noisy,
    check_batched_faults,
    check_like_the_tester,
)
from engines import (
    PROMPT,
    V1,
    engine,
    generate,
    greedy,
    ray_cluster,
    run_together,
    sampled_ids,
)
from jumps import PROCESSED, check_drawn_requests
from processors import FAULTY, GAMBLER, RECORDER, Counter, faulty, spec
from scenarios import PADDING, REFERENCE, check_faults, check_guarantees, expected

pytestmark = pytest.mark.two_ranks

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
    listed = [RECORDER, FAULTY, GAMBLER, ECHO, NOISY]
    options = LAYOUTS[request.param] | {"allowed_logits_processors": listed}
    if V1:
        options |= {"jump_forward": True, "disable_log_stats": False} | PROCESSED
    with cluster, engine(model, **options) as llm:
        yield llm


def test_a_mismatched_checkpoint_loads_and_padding_is_masked(llm):
    assert greedy(llm) == expected(count=8)
    assert max(sampled_ids(llm, n=4, max_tokens=4)) < 1000


@pytest.mark.v1
def test_a_standard_field_repeats_no_item(llm):
    from vllm.sampling_params import StructuredOutputsParams

    letter = {"type": "string", "pattern": "^[AB]$"}
    schema = {"type": "array", "items": letter, "uniqueItems": True, "minItems": 2}
    given = StructuredOutputsParams(json=schema, disable_any_whitespace=True)
    outputs = generate(
        llm, structured_outputs=given, n=2, seed=0, max_tokens=12, ignore_eos=False
    )
    assert [each.text in ('["A","B"]', '["B","A"]') for each in outputs] == [True] * 2


def test_processors_keep_their_guarantees(llm, tmp_path):
    check_guarantees(llm, tmp_path / "events")


def test_a_processor_fails_only_its_own_request(llm):
    check_faults(llm, ["factory", "raise", "nan"])


def test_a_random_processor_leaves_the_ranks_in_agreement(llm):
    """Ranks that sample different tokens give logprobs of neither history."""
    fresh, seeded = [spec(GAMBLER)], [spec(GAMBLER, own_seed=7)]
    lists = [fresh, fresh, seeded, seeded]
    results = run_together(llm, *((PROMPT, {"logits_processors": p}) for p in lists))
    for output in generate(llm, n=2, max_tokens=5, temperature=1.0, logprobs=0):
        ids = list(output.token_ids)
        logits = REFERENCE(torch.tensor([PROMPT + ids[:-1]])).logits[0, -len(ids) :]
        logits[:, PADDING] = -torch.inf
        reference = logits.log_softmax(1)[range(len(ids)), ids].sum()
        assert output.cumulative_logprob == pytest.approx(float(reference), abs=0.05)

    one, other, first, second = (list(output.token_ids) for (output,) in results)
    assert one != other and len(set(one)) > 1 and first == second


def test_batched_processors_agree_on_every_rank(llm):
    check_like_the_tester(llm, count=5)


@pytest.mark.v1
def test_a_batched_processor_that_fails_on_the_last_rank_alone(llm):
    check_batched_faults(llm, rank=1)


@pytest.mark.v1
def test_a_failure_on_the_first_rank_leaves_batched_draws_in_agreement(llm):
    lists = [[faulty("raise"), spec(NOISY)], [spec(NOISY)]]
    (failed,), (sound,) = run_together(
        llm, *((PROMPT, {"logits_processors": each}) for each in lists)
    )
    assert failed.finish_reason == "error" and sound.finish_reason != "error"
    first, last = llm.collective_rpc(lambda worker: float(Noisy.total))
    assert last and first in (last, 0)  # Only a pipeline's last stage samples.


def test_constraints_and_token_lists(llm):
    choice, allow = spec("choice", choices=["café"]), spec("allow_tokens", ids=[77])
    lists = [[choice], [allow], [faulty("raise", at=99), choice], [allow, choice]]
    alone, listed, chained, empty = (
        output
        for (output,) in run_together(
            llm, *((PROMPT, {"logits_processors": each}) for each in lists)
        )
    )
    assert alone.text == chained.text == "café" and list(listed.token_ids) == [77] * 6
    assert "[1] (choice): left no token" in empty.stop_reason


@pytest.mark.v1
def test_jumps(llm):
    check_drawn_requests(llm, seed=0, count=3)


@pytest.mark.v1
def test_rows_travel_by_the_engines_own_communicator(llm):
    def watch(worker):
        from vllm.distributed import get_tp_group

        communicator, worker.rows_sent = get_tp_group().device_communicator, []
        if communicator:
            send = communicator.broadcast
            communicator.broadcast = lambda rows, src: (
                worker.rows_sent.append(len(rows)) or send(rows, src)
            )

    llm.collective_rpc(watch)
    greedy(llm, count=1, logits_processors=[spec("choice", choices=["a"])])
    greedy(llm, count=1, logits_processors=[spec("ban_tokens", ids=[5])])
    greedy(llm, count=1, logits_processors=[faulty("raise", at=99)])
    is_split = llm.llm_engine.vllm_config.parallel_config.tensor_parallel_size > 1
    sent = llm.collective_rpc(lambda worker: worker.rows_sent)
    assert sent == [[1] if is_split else []] * 2


@pytest.mark.v1
def test_an_error_on_the_first_rank_alone_fails_its_request(llm):
    """Under pipeline parallelism, that is not the rank that reports."""

    def inject(worker):
        state = worker.model_runner.model_state
        add = state.add_request

        def add_or_raise(slot, request):
            if worker.rank == 0 and request.sampling_params.seed == 13:
                raise RuntimeError("injected")
            add(slot, request)

        state.add_request = add_or_raise

    llm.collective_rpc(inject)
    (failed,), (bystander,) = run_together(llm, (PROMPT, {"seed": 13}), (PROMPT, {}))
    assert failed.finish_reason == "error" and "injected" in failed.stop_reason
    assert list(bystander.token_ids) == expected()


@pytest.mark.v1
def test_every_rank_follows_a_reload(llm, checkpoint):
    def reload(tokens):
        path = checkpoint(1032, 1032, tokens, loud=PADDING)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        return llm.collective_rpc("get_masked_token_ids")

    assert reload(1016) == [list(range(1016, 1032))] * 2
    assert 1000 <= max(sampled_ids(llm, n=4, max_tokens=4)) < 1016
    assert reload(1000) == [list(PADDING)] * 2


@pytest.mark.v1
def test_a_row_that_changes_on_one_rank_is_unmasked_on_all(llm):
    def scale(worker, factor):
        """The last rank holds the head's last rows."""
        if worker.rank == 1:
            head = worker.get_model().lm_head
            head.weight.data[1001 - head.shard_indices.org_vocab_start_index] *= factor

    llm.collective_rpc(scale, args=(2,))
    assert greedy(llm, count=2, logit_bias={1001: 100}) == [1001] * 2
    assert llm.collective_rpc("get_masked_token_ids") == [[1000, *PADDING[2:]]] * 2
    llm.collective_rpc(scale, args=(0.5,))
    assert llm.get_masked_token_ids() == list(PADDING)


@pytest.mark.v1
def test_a_live_processor_needs_the_pickle_switch(llm):
    with pytest.raises(ValueError, match='{"name": "processors:.*INSECURE_SERIAL'):
        generate(llm, logits_processors=[Counter()])
