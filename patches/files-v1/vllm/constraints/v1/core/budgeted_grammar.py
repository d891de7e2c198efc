# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A backend's grammar, under its request's budget for masks."""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from vllm.constraints.errors import LogitsSpecError, shorten
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.containment.v1.frontend.error_causes import describe
from vllm.limits.v1.core.rejected_tokens import explain_rejected_token
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger(__name__)

_Result = TypeVar("_Result")


class BudgetedGrammar(StructuredOutputGrammar):
    """Wraps a backend's grammar, and charges its time to the request's budget.

    It runs in the core's step, so it never raises. After a failure it masks nothing,
    and rejects the token that is sampled. There is no `budget` under `LLM`, whose
    caller has the engine to itself.
    """

    def __init__(
        self,
        grammar: StructuredOutputGrammar,
        request: Request,
        budget: MaskBudget | None,
        core: "EngineCore",
    ) -> None:
        self.grammar = grammar
        self._request = weakref.ref(request)
        self.budget = budget or MaskBudget(math.inf)
        self._core = core
        self._has_failed = False

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._run(self.grammar.accept_tokens, request_id, tokens):
            return True
        if (request := self._request()) and request.explain_rejection is None:
            error = self._limit_met() or explain_rejected_token(request.sampling_params)
            request.explain_rejection = lambda: error or _DEAD_END
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return self._run(self.grammar.validate_tokens, tokens) or []

    def rollback(self, num_tokens: int) -> None:
        self._run(self.grammar.rollback, num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self.budget.add_token(self._core.num_executed_steps)
        self._run(self.grammar.fill_bitmask, bitmask, batch_index)
        if self._has_failed:
            bitmask[batch_index].fill_(-1)

    def is_terminated(self) -> bool:
        return self.grammar.is_terminated()

    def reset(self) -> None:
        self._run(self.grammar.reset)

    def _limit_met(self) -> RequestError | None:
        """The error for a limit of llguidance, or None. The backend only logs it."""
        if not isinstance(self.grammar, GuidanceGrammar):
            return None
        cause = self.grammar.ll_matcher.get_error()
        if not cause or cause.startswith("NoExtension"):
            return None
        return RequestError(
            "validation_error",
            f"structured_outputs: {shorten(cause)}. Simplify the grammar.",
        )

    def _run(self, method: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """What the method returns, or None if it or an earlier one has failed."""
        if self._has_failed:
            return None
        try:
            return self.budget.run(method, *arguments)
        except LogitsSpecError as e:
            error = RequestError("validation_error", f"structured_outputs: {e}.")
        except KeyboardInterrupt:
            raise
        except BaseException as e:  # A panic in Rust is no `Exception`.
            logger.exception("A grammar has failed.")
            error = RequestError("grammar_error", f"structured_outputs: {describe(e)}")
        self._has_failed = True
        if request := self._request():
            request.explain_rejection = lambda: error
        return None


_DEAD_END = RequestError(
    "validation_error",
    "structured_outputs: the grammar left no token to sample. Check that each of its "
    "rules can end, and that vocab_limit leaves it a way on.",
)
