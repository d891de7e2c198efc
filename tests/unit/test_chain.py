"""The worker's call path, for processors of each form and each way to fail."""

import gc
import sys
import weakref

import pytest
import torch

from tiny import EOS, SIZE, spec
from vllm.logits_specs import Registry
from vllm.logits_specs.runtime.chain import Chain, Job, ProcessorFailure, run_chains


def step(registry, device, *lists):
    """A row for each list of processors. Returns the logits and the failures."""
    logits = torch.zeros(len(lists), SIZE, device=device)
    jobs = [
        Job(row, Chain(registry, processors), [5, 6], [7])
        for row, processors in enumerate(lists)
    ]
    return logits, run_chains(jobs, logits)


def test_each_form_gets_its_arguments(registry, device):
    seen = []

    def two(output_ids, logits):
        seen.append((output_ids, logits.shape))
        return logits

    def three(prompt_ids, output_ids, logits):
        seen.append((prompt_ids, output_ids, logits.shape))
        return logits

    def batched(input_ids: torch.Tensor, scores):
        seen.append((input_ids.tolist(), input_ids.device.type, scores.shape))
        return scores + 1

    logits, failures = step(registry, device, [two, three, batched])
    assert not failures and logits.eq(1).all()
    assert seen == [
        ([7], (SIZE,)),
        ([5, 6], [7], (SIZE,)),
        ([[5, 6, 7]], device, (1, SIZE)),
    ]


def test_they_run_in_list_order_and_none_revives_an_id(registry, device):
    add, double = (lambda _, x: x + 1), (lambda _, x: x * 2)
    revive = [spec("ban_tokens", ids=[3]), lambda _, x: torch.ones_like(x)]
    logits, failures = step(registry, device, [add, double], [double, add], revive)
    assert not failures
    assert logits[:, 3].tolist() == [2, 1, -torch.inf] and logits[2, 4] == 1


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda _, logits: 1 / 0, "ZeroDivisionError"),
        (lambda _, logits: sys.exit("enough"), "SystemExit: enough"),
        (lambda _, logits: logits[:10], "returned shape (10,)"),
        (lambda _, logits: None, "NoneType"),
        (lambda _, logits: logits * torch.nan, "returned NaN"),
        (spec("ban_tokens", ids=[3]), "left no token"),
    ],
)
def test_a_failure_is_named_and_spares_other_rows(registry, device, processor, cause):
    allow = spec("allow_tokens", ids=[3])
    logits, failures = step(registry, device, [allow], [allow, processor], [allow])
    assert list(failures) == [1] and logits[1].eq(0).all()
    assert "logits_processors[1]" in str(failures[1]) and cause in str(failures[1])
    assert logits[::2].isfinite().nonzero().tolist() == [[0, 3], [1, 3]]


def test_a_spec_that_cannot_be_built(registry):
    with pytest.raises(ProcessorFailure, match=r"\[0\] \(os:system\): not allowed"):
        Chain(registry, [spec("os:system", command="true")])


def test_a_failure_does_not_keep_its_batch_alive(registry, device):
    chain = Chain(registry, [lambda ids, logits: 1 / 0])
    logits = torch.zeros(1, 3, device=device)
    alive = weakref.ref(logits)
    gc.disable()
    try:
        failure = run_chains([Job(0, chain, [], [])], logits)[0]
        del logits
        assert alive() is None and "1 / 0" in failure.trace
        assert "ZeroDivisionError" in str(failure)
    finally:
        gc.enable()


def test_a_factory_that_changes_its_tokenizer_spares_other_factories(registry):
    seen = []

    def factory(tokenizer, eos=None):
        tokenizer.eos_token_id = eos or tokenizer.eos_token_id
        seen.append(tokenizer.eos_token_id)
        return lambda _, logits: logits

    registry = Registry(registry.vocabulary)
    registry.factories |= {"changes": factory, "reads": factory}
    Chain(registry, [spec("changes", eos=99), spec("reads")])
    assert seen == [99, EOS] and registry.vocabulary.tokenizer.eos_token_id == EOS
