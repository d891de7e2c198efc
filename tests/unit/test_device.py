"""What the worker's part costs a device: scratch memory, and waiting."""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tiny import SIZE, spec
from vllm.constraints.masks import bitmask
from vllm.logits_specs import Registry, Vocabulary
from vllm.logits_specs.runtime.chain import Chain, Job, run_chains


class Scratch(TorchDispatchMode):
    """The most bytes that new tensors have held at once, on any device."""

    def __init__(self):
        super().__init__()
        self.peak = self.held = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not any(value.alias_info for value in func._schema.returns)
        if is_new and isinstance(result, torch.Tensor):
            self.hold(result.nbytes)
            weakref.finalize(result, self.hold, -result.nbytes)
        return result

    def hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def test_scratch_memory_at_1024_rows_of_256k_ids(device, monkeypatch):
    size = 256 << 10
    if device == "cpu":  # Take a GPU's path.
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    registry = Registry(Vocabulary(size, lambda: None))
    chain = Chain(registry, [spec("ban_tokens", ids=[3]), lambda _, x: x + 1])
    logits = torch.zeros(1024, size, device=device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with Scratch() as scratch:
        assert not run_chains([Job(row, chain, [], []) for row in range(1024)], logits)
    assert logits[:, 3].isneginf().all() and logits[:, 4].eq(1).all()
    assert 8 << 20 < scratch.peak < 128 << 20
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() - before < 128 << 20


def test_running_out_of_memory_fails_only_the_rows_that_needed_it(
    registry, device, monkeypatch
):
    def no_memory(*args):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(bitmask, "_on_the_device", no_memory)
    lists = [[spec("ban_tokens", ids=[3])], [lambda _, x: x + 1]]
    jobs = [Job(row, Chain(registry, each), [], []) for row, each in enumerate(lists)]
    logits = torch.zeros(2, SIZE, device=device)
    failures = run_chains(jobs, logits)
    assert list(failures) == [0] and logits[1].eq(1).all()
    assert failures[0].out_of_memory and "[0] (ban_tokens)" in str(failures[0])


@contextlib.contextmanager
def no_waiting(device):
    """On CUDA, an operation that waits for the device raises."""
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def test_empty_rows_are_marked_without_waiting(device):
    never = -torch.inf
    rows = [[never, never], [never, never], [1.0, never], [-1e30, never]]
    logits = torch.tensor(rows, device=device)
    markers = torch.tensor([1, -1, 1, 1], device=device)
    with no_waiting(device):
        bitmask.mark_empty_rows(logits, markers)
    assert logits[:, 1].tolist() == [0, never, never, 0]
    assert logits[:, 0].tolist() == pytest.approx([row[0] for row in rows])


@pytest.mark.parametrize(
    ("bits", "first"), [(b"\0", 0), (b"\xff\xf7\0", 11), (b"\x7f", 7), (b"\xff", 8)]
)
def test_the_first_banned_id(bits, first):
    assert bitmask.first_banned_id(bits) == first
