# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A grammar of one of upstream's backends, under its request's budget for masks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from vllm.constraints.errors import LogitsSpecError, shorten
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

_Result = TypeVar("_Result")


class BudgetedGrammar(StructuredOutputGrammar):
    """Wraps a backend's grammar, and charges its time to the request's budget.

    Like `ExactGrammar`, it keeps its `failure` instead of raising it.
    """

    def __init__(
        self,
        grammar: StructuredOutputGrammar,
        budget: MaskBudget,
        count_steps: Callable[[], int],
    ) -> None:
        self.grammar, self.budget = grammar, budget
        self._count_steps = count_steps
        self.failure: BaseException | None = None

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._run(self.grammar.accept_tokens, request_id, tokens):
            return True
        if isinstance(self.grammar, GuidanceGrammar) and self.failure is None:
            # The backend only logs that it has met a limit of llguidance.
            cause = self.grammar.ll_matcher.get_error()
            if cause and not cause.startswith("NoExtension"):
                self.failure = LogitsSpecError(
                    f"{shorten(cause)}. Simplify the grammar"
                )
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return self._run(self.grammar.validate_tokens, tokens) or []

    def rollback(self, num_tokens: int) -> None:
        self._run(self.grammar.rollback, num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self.budget.add_token(self._count_steps())
        self._run(self.grammar.fill_bitmask, bitmask, batch_index)
        if self.failure:
            bitmask[batch_index].fill_(-1)

    def is_terminated(self) -> bool:
        return self.grammar.is_terminated()

    def reset(self) -> None:
        self._run(self.grammar.reset)
        if isinstance(self.grammar, GuidanceGrammar):  # Its own `reset` leaves these.
            self.grammar.terminated, self.grammar.rollback_lag = False, 0

    def _run(self, method: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """What the method returns, or None if it or an earlier one has failed."""
        try:
            return None if self.failure else self.budget.run(method, *arguments)
        except KeyboardInterrupt:
            raise
        except BaseException as e:  # A panic in Rust is no `Exception`.
            self.failure = e
            return None
