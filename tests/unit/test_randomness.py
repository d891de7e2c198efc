"""Processors that use the global random generators, and the engine that does too."""

import random
import sys
import threading

import numpy as np
import pytest
import torch

from tiny import SIZE, Tokenizer, spec
from vllm.logits_specs import Registry, Vocabulary
from vllm.logits_specs.runtime.chain import Chain, Job, ProcessorFailure, run_chains
from vllm.logits_specs.runtime.live import LiveProcessor


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws(device):
    on_device = torch.rand((), device=device)
    return [random.random(), np.random.rand(), float(torch.rand(())), float(on_device)]


class Noisy:
    """Writes its draws into the logits, and draws wherever else its code runs."""

    def __init__(self, device, own_seed=None, seeds_each_call=False, fails=None):
        self.device, self.seed = device, own_seed if seeds_each_call else None
        self.fails = fails
        if own_seed is not None:
            seed_all(own_seed)
        draws(device)
        assert fails != "factory"

    def __call__(self, output_ids, logits):
        if self.seed is not None:
            seed_all(self.seed)
        logits[:4] = torch.tensor(draws(self.device))
        assert self.fails != "call"
        return logits

    def __getstate__(self):
        draws(self.device)
        return self.__dict__

    def __setstate__(self, state):
        self.__dict__.update(state)
        draws(self.device)

    def __del__(self):
        draws(self.device)


class Cloned(Noisy):
    def clone(self):
        return Noisy(self.device)


NOISY = f"{__name__}:Noisy"


def listing(*names):
    return Registry(Vocabulary(SIZE, Tokenizer), names)


def run(registry, device, *processors, steps=3):
    """What each processor drew, as [sequence, step, generator]."""
    jobs = [Job(i, Chain(registry, [p]), [5], []) for i, p in enumerate(processors)]
    logits = torch.zeros(steps, len(jobs), SIZE, device=device)
    for step in logits:
        run_chains(jobs, step)
    return logits[:, :, :4].transpose(0, 1).cpu()


def assert_all_differ(drawn):
    assert len(drawn.unique()) == drawn.numel()


@pytest.fixture
def left_alone(device):
    """Call it before the processors run. It gives the check for afterwards."""

    def start():
        seed_all(1)
        np.random.randn()  # NumPy now holds the second number of a pair.

    def before():
        start()
        wanted = np.random.randn(), draws(device)
        start()
        return lambda: (np.random.randn(), draws(device)) == wanted

    return before


@pytest.mark.parametrize(
    "args",
    [{}, {"own_seed": 7}, {"own_seed": 7, "seeds_each_call": True}, {"fails": "call"}],
)
def test_a_specs_whole_life(device, left_alone, args):
    is_unchanged = left_alone()
    run(listing(NOISY), device, spec(NOISY, device=device, **args))
    assert is_unchanged()


def test_a_factory_that_fails_after_another_has_built(device, left_alone):
    good, bad = spec(NOISY, device=device), spec(NOISY, device=device, fails="factory")
    is_unchanged = left_alone()
    with pytest.raises(ProcessorFailure, match="AssertionError"):
        Chain(listing(NOISY), [good, bad])
    assert is_unchanged()


@pytest.mark.parametrize("kind", [Noisy, Cloned])
@pytest.mark.parametrize("crosses_processes", [False, True])
def test_a_live_objects_copies(registry, device, left_alone, kind, crosses_processes):
    if crosses_processes:
        pytest.importorskip("cloudpickle")
    template = kind(device)
    is_unchanged = left_alone()
    live = LiveProcessor(template, crosses_processes=crosses_processes)
    assert_all_differ(run(registry, device, live, live))
    assert is_unchanged()


def test_another_bit_generator_is_taken_back(registry, device, left_alone):
    def replace(output_ids, logits):
        np.random.set_bit_generator(np.random.PCG64(0))
        return logits

    is_unchanged = left_alone()
    run(registry, device, replace)
    assert is_unchanged()


def test_draws_differ_between_calls_sequences_and_requests(device):
    registry, fresh = listing(NOISY), spec(NOISY, device=device)
    seeder = spec(NOISY, device=device, own_seed=7, seeds_each_call=True)
    runs = [run(registry, device, seeder, fresh, seeder, fresh)[1::2] for _ in range(2)]
    assert_all_differ(torch.stack(runs))


def test_a_seeding_factory_draws_as_it_would_alone(device):
    seed_all(7)
    alone = torch.tensor([draws(device) for _ in range(4)][1:])
    seeded, fresh = spec(NOISY, device=device, own_seed=7), spec(NOISY, device=device)
    drawn = run(listing(NOISY), device, seeded, fresh, seeded)
    assert torch.equal(drawn[0], alone) and torch.equal(drawn[2], alone)


def test_the_engines_seed_decides_the_draws(device):
    drawn = []
    for seed in (3, 4, 3):
        seed_all(seed)
        drawn.append(run(listing(NOISY), device, spec(NOISY, device=device)))
    assert torch.equal(drawn[0], drawn[2])
    assert_all_differ(torch.stack(drawn[:2]))


def test_a_module_that_seeds(device, left_alone, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "seeds_at_import.py").write_text(
        f"import {__name__} as t\nt.seed_all(5)\nclass Noisy(t.Noisy): pass\n"
    )
    name, drawn = "seeds_at_import:Noisy", []
    for is_imported in (False, False, True):
        if not is_imported:
            sys.modules.pop("seeds_at_import", None)
        is_unchanged = left_alone()
        registry = listing(name)
        assert is_unchanged()
        seed_all(len(drawn))
        drawn.append(run(registry, device, *[spec(name, device=device)] * 2))
    assert torch.equal(drawn[0], drawn[1]) and torch.equal(drawn[0], drawn[2])
    assert_all_differ(drawn[0])


def test_threads_that_run_processors_at_once(device, left_alone):
    registry, processor = listing(NOISY), spec(NOISY, device=device)
    drawn = []

    def work():
        drawn.extend(run(registry, device, processor) for _ in range(20))

    is_unchanged = left_alone()
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert is_unchanged()
    assert len(torch.stack(drawn).unique(dim=0)) == 60


def test_built_ins_never_touch_the_generators(registry, device, monkeypatch):
    monkeypatch.delattr(random, "getstate")
    drawn = run(registry, device, spec("ban_tokens", ids=[3]))
    assert drawn[0, :, 3].isneginf().all()
