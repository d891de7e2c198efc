# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A sequence's constraints, as a grammar of `StructuredOutputManager`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm.constraints.masks.bitmask import TokenMask
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher, forced_token_error
from vllm.constraints.v1.core.matcher_grammar import MatcherGrammar
from vllm.constraints.v1.options import never_banned
from vllm.logits_specs import Registry
from vllm.logits_specs.registry import TOKEN_LISTS
from vllm.logits_specs.runtime.chain import ProcessorFailure, as_failure, no_token_left
from vllm.logits_specs.spec import ProcessorLabel, spec_name
from vllm.logits_specs.v1.failures import report
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore


class SpecGrammar(MatcherGrammar):
    """All of `matchers` at once, which are keyed by their position in the list.

    It runs in the core's step, so it never raises. After a failure it masks nothing,
    and rejects the token that is sampled.
    """

    def __init__(
        self,
        req_id: str,
        params: SamplingParams,
        matchers: Mapping[int, Matcher],
        budget: MaskBudget,
        registry: Registry,
        core: "EngineCore",
    ) -> None:
        self._req_id = req_id
        self._params = params
        self._processors = params.logits_processors or []
        self.matchers = matchers
        self._registry = registry
        self.budget = budget
        self._core = core
        self._num_accepted = 0
        self._rejected: list[int] = []
        self._failure: ProcessorFailure | None = None

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        count = self._accept_prefix(tokens)
        if count < len(tokens):
            self.rollback(count)
            self._rejected = tokens[: count + 1]
        return count == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        count = self._accept_prefix(tokens)
        self.rollback(count)
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        self._num_accepted -= num_tokens
        for position, matcher in self.matchers.items():
            try:
                matcher.rollback(num_tokens)
            except BaseException as e:
                self._fail(position, e)

    def reset(self) -> None:
        self.rollback(self._num_accepted)

    def is_terminated(self) -> bool:
        """Never, as that would lift the mask: under `ignore_eos`, only EOS follows."""
        return False

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self.budget.add_token(self._core.num_executed_steps)
        row = bitmask.numpy()[batch_index]
        row.fill(-1)
        for position, matcher in self.matchers.items():
            if self._failure:
                break
            try:
                row &= np.frombuffer(matcher.next_token_bitmask(), np.int32, len(row))
            except BaseException as e:
                self._fail(position, e)
        # An empty row is no failure yet: it may follow a draft that is not accepted.
        if self._failure or not row.any():
            row.fill(-1)

    def explain_rejection(self) -> RequestError:
        """Why the last `accept_tokens` returned False. The grammar's last call."""
        try:
            failure = self._failure or self._find_cause()
        except BaseException as e:
            failure = as_failure(self._label(min(self.matchers)), e)
        return report(self._req_id, failure)

    def _accept_prefix(self, tokens: list[int]) -> int:
        """How many of the tokens were accepted, up to the first that is not allowed."""
        for count, token_id in enumerate(tokens):
            if self._failure or self._first_to_reject(token_id) is not None:
                return count
            self._num_accepted += 1
        return len(tokens)

    def _first_to_reject(self, token_id: int) -> int | None:
        """That constraint's position, or None if all have accepted the token."""
        moved: list[Matcher] = []
        for position, matcher in self.matchers.items():
            try:
                if matcher.try_accept(token_id):
                    moved.append(matcher)
                    continue
                for earlier in moved:
                    earlier.rollback(1)
            except BaseException as e:
                self._fail(position, e)
            return position
        return None

    def _find_cause(self) -> ProcessorFailure:
        """Either the worker found no token left, or an option overrode the mask."""
        *accepted, token_id = self._rejected
        self._accept_prefix(accepted)
        left = never_banned(self._params, self._core.vllm_config.model_config)
        for position, bits in self._masks():
            if not (left := left & int.from_bytes(bits, "little")):
                return no_token_left(self._label(position))
        position = self._first_to_reject(token_id) or min(self.matchers)
        return as_failure(self._label(position), forced_token_error(token_id))

    def _masks(self) -> Iterator[tuple[int, bytes]]:
        """The next token's masks from the constraints and the token lists, in order."""
        for position, entry in enumerate(self._processors):
            if position in self.matchers:
                yield position, self.matchers[position].next_token_bitmask()
            elif spec_name(entry) in TOKEN_LISTS:
                listed = self._registry.build_for(entry)
                assert isinstance(listed, TokenMask)
                yield position, listed.next_token_bitmask([])

    def _fail(self, position: int, cause: BaseException) -> None:
        self._failure = self._failure or as_failure(self._label(position), cause)

    def _label(self, position: int) -> ProcessorLabel:
        return ProcessorLabel(position, spec_name(self._processors[position]))
