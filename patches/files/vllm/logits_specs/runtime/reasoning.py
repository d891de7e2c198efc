# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Makes a constraint that runs in the worker hold only for a model's answer."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Protocol

import torch

from vllm.constraints.masks.bitmask import TokenMask, apply_mask, bitmask_without, cdiv

from .callables import Step


class Reasoning(Protocol):
    """One sequence's reasoning, as the engine's reasoning parser sees it."""

    @property
    def opening_ids(self) -> Collection[int]:
        """Tokens that end the reasoning and begin the answer, such as `<tool_call>`."""

    def answer_start(self, output_ids: Sequence[int]) -> int | None:
        """The index of the answer's first token, or None while the model reasons."""


def for_the_answer(
    step: Step | TokenMask, reasoning: Reasoning, size: int
) -> Step | TokenMask:
    """A step of the same kind, which gives `step` only the answer's tokens.

    Until then it bans just the opening ids that the answer cannot begin with.
    """
    if isinstance(step, TokenMask):
        return _MaskForAnswer(step, reasoning, size)

    def run(prompt: list[int], output: list[int], logits: torch.Tensor) -> object:
        if (start := reasoning.answer_start(output)) is not None:
            return step(prompt, output[start:], logits)
        # Such a step cannot be asked ahead, so no opening id is known to be safe.
        return apply_mask(logits, _all_but(reasoning.opening_ids, size))

    return run


class _MaskForAnswer(TokenMask):
    def __init__(self, mask: TokenMask, reasoning: Reasoning, size: int) -> None:
        self._mask, self._reasoning, self._size = mask, reasoning, size

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        if (start := self._reasoning.answer_start(output_ids)) is None:
            return self._while_reasoning
        return self._mask.next_token_bitmask(output_ids[start:])

    @cached_property
    def _while_reasoning(self) -> bytes:
        first = int.from_bytes(self._mask.next_token_bitmask([]), "little")
        banned = [i for i in self._reasoning.opening_ids if not first >> i & 1]
        return _all_but(banned, self._size)


def _all_but(ids: Collection[int], size: int) -> bytes:
    return bitmask_without(ids).ljust(cdiv(size, 8), b"\xff")
