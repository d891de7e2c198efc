# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives `structured_outputs` to the backend `exact`, or else falls back to stock's."""

import copy

from prometheus_client import Counter

from vllm.config import VllmConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.published_metrics import PUBLISHED
from vllm.constraints.v1.frontend.answers import AnswerChecks
from vllm.constraints.v1.frontend.grammar_checks import (
    SOURCE,
    Checked,
    Params,
    RequestChecks,
    as_request_errors,
)
from vllm.constraints.v1.standard_fields import constraint_of
from vllm.constraints.waiting import Check
from vllm.exceptions import VLLMValidationError
from vllm.limits.settings import GRAMMAR_SECONDS
from vllm.logger import init_logger
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tokenizers import TokenizerLike
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import grammar_is_likely_lark

logger = init_logger(__name__)

FALLBACKS = Counter(
    "vllm:constraint_fallbacks",
    "Prompts whose constraint one of upstream's backends serves, instead of exact.",
    ["model_name", "kind", "backend"],
    registry=None,
)
PUBLISHED.append(FALLBACKS)

_MOST_BYTES_SENT = 16 << 20
"""Each sequence takes the translation along. Past this in all, the core makes it."""


class ExactChecks(RequestChecks):
    """Under `auto` it tries `exact` first, and under `exact` it tries nothing else.

    Tool calls' grammars, which `exact` does not read, go to stock's choice under both.
    """

    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        super().__init__(config, tokenizer)
        self._is_named = self._options.backend == "exact"
        if self._is_named:
            self._options = copy.copy(self._options)
            self._options.backend = "auto"
        self._is_used = self._options.backend == "auto"
        self.answers = AnswerChecks(config, self._trials)

    def _with(self, params: Params, checked: StructuredOutputsParams) -> Params:
        assert isinstance(params, SamplingParams)
        copies = params.n * (params._budget.num_prompts if params._budget else 1)
        if copies > 1 and len(checked._translation or "") * copies > _MOST_BYTES_SENT:
            checked = copy.copy(checked)
            checked._translation = None
        if self._is_used and checked._backend != "exact":
            labels = self._trials.model_name, _kind_of(checked), checked._backend
            FALLBACKS.labels(*labels).inc()
        return super()._with(params, checked)

    def _choose_backend(self, checked: Checked) -> Check[None]:
        checked._translation = None
        is_open = checked._backend_was_auto or checked._backend in (None, "exact")
        if not (self._is_used and is_open):
            return (yield from super()._choose_backend(checked))
        if isinstance(checked.json, str):
            checked.json = checked.json.removeprefix("\ufeff")
        checked._backend, checked._backend_was_auto = "exact", True
        self._validate(checked)  # Only what holds for every backend.
        if self._is_for_tools(checked):
            checked._backend = None
            return (yield from super()._choose_backend(checked))
        try:
            constraint = constraint_of(checked, self._options)
            answer = yield from self._trials.admit(constraint, GRAMMAR_SECONDS, SOURCE)
            checked._translation = answer.result
        except LogitsSpecError as e:
            refusal = f"Invalid {_kind_of(checked)} specification: {e}."
            if self._is_named:
                raise VLLMValidationError(refusal, parameter=SOURCE) from None
            yield from self._fall_back(checked, refusal)
            checked.refusal = str(e)
            logger.warning("Falling back from exact to %s: %s.", checked._backend, e)

    def _fall_back(self, checked: Checked, refusal: str) -> Check[None]:
        checked._backend = None
        try:
            with as_request_errors():
                yield from super()._choose_backend(checked)
        except VLLMValidationError as e:
            message = f"{refusal} Other backends refuse it too: {e.args[0]}"
            raise VLLMValidationError(message, parameter=SOURCE) from None

    def _is_for_tools(self, given: StructuredOutputsParams) -> bool:
        """Whether it is a tag, or a grammar such as Mistral's tool parser writes."""
        return given.structural_tag is not None or (
            is_mistral_tokenizer(self._tokenizer)
            and self._tokenizer.is_tekken
            and grammar_is_likely_lark(given.grammar or "")
        )


def _kind_of(given: StructuredOutputsParams) -> str:
    """The name of the field that has the constraint."""
    return get_structured_output_key(given)[0].name.lower()
