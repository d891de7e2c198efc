# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lends the global random generators to users' processors, and takes them back.

Every rank draws its seeds from those generators, so a processor that runs on one rank
must leave them as they were. It must not share a state with other processors either,
as one that calls `seed()` would then decide what the others draw.
"""

import hashlib
import random
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_Loaded = TypeVar("_Loaded")
_NO_LOAN = nullcontext()


class RandomState:
    """What Python's, NumPy's and torch's generators hold for one owner.

    A new one is seeded when it is first used: from `origin`, or else from the state
    of the engine, so that the engine's seed decides what processors draw.
    """

    def __init__(self, origin: bytes = b"") -> None:
        self.origin = origin
        self.python: tuple[Any, ...] = ()
        self.numpy: np.random.BitGenerator | None = None
        self.torch: list[torch.Tensor] = []

    def __enter__(self) -> None:
        self.load()

    def __exit__(self, *error: object) -> None:
        self.save()

    def save(self) -> None:
        """Copy the generators' state into this object; a device's goes to the host."""
        self.python = random.getstate()
        self.numpy = get_bit_generator()
        self.torch = [generator.get_state() for generator in _torch_generators()]

    def load(self) -> None:
        """Set the global generators to this state."""
        if self.numpy is None:
            self.python = random.Random(self._seed("python")).getstate()
            self.numpy = np.random.MT19937(self._seed("numpy"))
        random.setstate(self.python)
        # Copying NumPy's state would take ten times as long as all the rest.
        with get_bit_generator().lock:  # Another thread may be drawing.
            set_bit_generator(self.numpy)
        for index, generator in enumerate(_torch_generators()):
            if index < len(self.torch):
                generator.set_state(self.torch[index])
            elif self.origin:
                generator.manual_seed(self._seed(f"torch {index}"))

    def _seed(self, name: str) -> int:
        return int.from_bytes(_digest(self.origin, name)[:8], "little")


class Seed(NamedTuple):
    """One sequence's seed, from which its processors' random numbers follow."""

    value: int = 0
    is_given: bool = False
    """Whether its request has one. Otherwise the engine has drawn it."""

    @classmethod
    def of(cls, given: int | None, fresh: random.Random) -> "Seed":
        """The request's seed, or a fresh one. Libraries take no negative ones."""
        if given is None:
            return cls(fresh.getrandbits(32))
        return cls(given % (1 << 64), is_given=True)

    def state_for(self, position: int) -> RandomState:
        """A state for the processor at this place in the request's list."""
        return RandomState(_digest(self.value, position))

    def stream_for(self, position: int) -> int:
        """A signed number of 64 bits for that processor."""
        digest = _digest(self.value, position, "stream")
        return int.from_bytes(digest[:8], "little", signed=True)


class Loan:
    """A `with` block in which processors may use the global random generators.

    The first call of `to` sets the engine's state aside, and the block's end restores
    it.

    Only one thread at a time has the generators on loan.
    """

    _lock: ClassVar = threading.RLock()
    _depth: ClassVar[int] = 0
    _engine_digest: ClassVar[bytes] = b""
    _seeded: ClassVar[int] = 0
    """How many states were seeded since the engine's last changed."""

    def __init__(self) -> None:
        self._engine: RandomState | None = None
        self._numpy: dict[str, Any] = {}

    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, *error: object) -> None:
        if self._engine is None:
            return
        try:
            self._engine.load()
            if self._numpy["has_gauss"]:  # It is kept beside the bit generator.
                np.random.set_state(self._numpy)
        finally:
            Loan._depth -= 1
            Loan._lock.release()

    def to(self, state: RandomState | None) -> AbstractContextManager[None]:
        """A block in which draws and seeds act on `state`. None does nothing."""
        if state is None:
            return _NO_LOAN
        if self._engine is None:
            self._set_aside()
        if not state.origin:
            Loan._seeded += 1
            state.origin = _digest(Loan._engine_digest, Loan._seeded)
        return state

    def _set_aside(self) -> None:
        engine = RandomState()
        Loan._lock.acquire()
        try:
            engine.save()
            self._numpy = np.random.get_state(legacy=False)
        except BaseException:
            Loan._lock.release()
            raise
        self._engine = engine
        Loan._depth += 1
        if Loan._depth == 1:
            digest = _digest(
                hash(engine.python[1]),
                *self._numpy["state"].values(),
                *(state.numpy() for state in engine.torch),
            )
            if digest != Loan._engine_digest:
                Loan._engine_digest, Loan._seeded = digest, 0


def import_on_loan(load: Callable[[], _Loaded]) -> tuple[_Loaded, bytes]:
    """What `load` returns, and a digest of the seeds that it set (empty if none)."""
    torch_seed = torch.initial_seed()
    with Loan() as loan, loan.to(RandomState()):
        before = _seeds()
        try:
            loaded = load()
        finally:
            after = _seeds()
            # A device that has not started has no state, but remembers the last seed.
            if after["torch"] != before["torch"]:
                torch.manual_seed(torch_seed)
    return loaded, b"".join(after[of] for of in after if after[of] != before[of])


def _seeds() -> dict[str, bytes]:
    """A digest of each library's random state, which changes when it is seeded."""
    return {
        "python": _digest(hash(random.getstate()[1])),
        "numpy": _digest(*np.random.get_state(legacy=False)["state"].values()),
        "torch": _digest(torch.initial_seed()),
    }


def _torch_generators() -> list[torch.Generator]:
    """PyTorch's CPU generator, and each started device's. ROCm counts as `cuda`."""
    generators = [torch.default_generator]
    for kind in ("cuda", "xpu"):
        generators += getattr(getattr(torch, kind, None), "default_generators", ())
    return generators


def _digest(*parts: object) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(
            part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()
        )
    return digest.digest()
