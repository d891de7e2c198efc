# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a request has used of its limits, over all of its prompts and sequences."""

import asyncio
import pickle
import time
import uuid
from collections.abc import AsyncIterator, Collection, Iterable, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from vllm.exceptions import VLLMValidationError
from vllm.limits.settings import COPIED_MIB, NESTING, SEQUENCES

__all__ = [
    "NESTING",
    "RequestBudget",
    "TOKEN_BYTES",
    "TURN_SECONDS",
    "check_copied_bytes",
    "check_sequences",
    "in_turns_with",
]

_Item = TypeVar("_Item")

TOKEN_BYTES = 4
TURN_SECONDS = 0.005
"""How long one request may keep the event loop before the others get it."""


@dataclass
class _Used:
    prompt_bytes: int = 0
    turn_began: float = field(default_factory=time.monotonic)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    processors: list[Any] | None = None
    """The request's `logits_processors`, once they are admitted."""


class RequestBudget(msgspec.Struct, dict=True):
    """What one request has used of its limits, shared by all its prompts.

    It travels in `SamplingParams`. Only its fields reach the engine core.
    """

    num_prompts: int = 1
    key: bytes = msgspec.field(default_factory=lambda: uuid.uuid4().bytes)
    is_shallow_json: bool = False
    """Whether the request's free-form values came from a JSON body within the limit on
    nesting, so that nothing has to walk them.
    """

    @cached_property
    def used(self) -> _Used:
        return _Used()

    def check_copies(self, n: int, *values: object, more_bytes: int = 0) -> None:
        """Raise `VLLMValidationError` if there are too many sequences, or if their
        copies of `values` and of the prompts so far are too large.

        Each sequence also takes `more_bytes`.
        """
        check_sequences(sequences := n * self.num_prompts)
        if sequences == 1:
            return
        try:
            size = len(msgspec.msgpack.encode(values, enc_hook=pickle.dumps))
        except Exception:  # The transport says what is wrong with it.
            return
        copied = (size + more_bytes) * sequences
        check_copied_bytes(copied + self.used.prompt_bytes, sequences)

    async def take_turn(self) -> None:
        """Let other requests run, if this one has had the event loop for a while."""
        # Each prompt is a task. The lock keeps them from all running in one round.
        async with self.used.turn:
            if time.monotonic() - self.used.turn_began > TURN_SECONDS:
                await asyncio.sleep(0)
                self.used.turn_began = time.monotonic()

    async def in_turns(self, items: Iterable[_Item]) -> AsyncIterator[_Item]:
        """The items, with a turn for other requests between them."""
        for item in items:
            yield item
            await self.take_turn()


def check_sequences(count: int) -> None:
    """Raise `VLLMValidationError` if one request may not have that many sequences."""
    if count > SEQUENCES.value:
        raise VLLMValidationError(
            f"The request asks for {count:,} sequences (n for each prompt); the limit "
            f"is {SEQUENCES}. Split it into several requests, {SEQUENCES.remedy}.",
            parameter="n",
        )


def check_copied_bytes(size: int, sequences: int) -> None:
    """Raise `VLLMValidationError` if one request's sequences may not take that much."""
    if size > COPIED_MIB.value * 2**20:
        raise VLLMValidationError(
            f"Each of the request's {sequences:,} sequences gets a copy of its prompt "
            f"and options, {size >> 20:,} MiB or more in all; the limit is "
            f"{COPIED_MIB}. Split it into several requests, {COPIED_MIB.remedy}."
        )


def in_turns_with(query: Sized, items: Collection[Any]) -> AsyncIterator[Any]:
    """Iterate over `items`, with a turn for other requests between them.

    It is for a request that makes a prompt of each item and the query's token ids.
    Raises `VLLMValidationError` if that request is past a limit.
    """
    check_sequences(len(items))
    check_copied_bytes(TOKEN_BYTES * len(query) * len(items), len(items))
    return RequestBudget().in_turns(items)
