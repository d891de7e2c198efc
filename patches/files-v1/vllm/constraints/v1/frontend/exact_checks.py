# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives `structured_outputs` to the backend `exact`, or else falls back to stock's."""

import copy

from prometheus_client import Counter

from vllm.config import VllmConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.published_metrics import PUBLISHED
from vllm.constraints.tags.admission import TagAdmission
from vllm.constraints.trials.lanes import TooCostly
from vllm.constraints.v1.config import Recipe
from vllm.constraints.v1.frontend.answers import AnswerChecks
from vllm.constraints.v1.frontend.grammar_checks import (
    SOURCE,
    Checked,
    Params,
    RequestChecks,
    as_request_errors,
)
from vllm.constraints.v1.frontend.unmarked_calls import may_have_unmarked_calls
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

    It also serves the tags that a named `guidance` or `outlines` cannot read.
    """

    def __init__(
        self,
        config: VllmConfig,
        tokenizer: TokenizerLike | None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__(config, tokenizer, recipe)
        self._configured = self._options.backend
        self._under_auto = copy.copy(self._options)
        self._under_auto.backend = "auto"
        if self._configured == "exact":
            self._options = self._under_auto
        self._tags = TagAdmission(self._trials)
        self.answers = AnswerChecks(config, self._trials)

    def _with(self, params: Params, checked: StructuredOutputsParams) -> Params:
        assert isinstance(params, SamplingParams)
        copies = params.n * (params._budget.num_prompts if params._budget else 1)
        if copies > 1 and len(checked._translation or "") * copies > _MOST_BYTES_SENT:
            checked = copy.copy(checked)
            checked._translation = None
        if self._options.backend == "auto" and checked._backend != "exact":
            labels = self._trials.model_name, _kind_of(checked), checked._backend
            FALLBACKS.labels(*labels).inc()
        return super()._with(params, checked)

    def _choose_backend(self, checked: Checked) -> Check[None]:
        checked._translation = None
        if not self._is_for_exact(checked):
            return (yield from super()._choose_backend(checked))
        if isinstance(checked.json, str):
            checked.json = checked.json.removeprefix("\ufeff")
        checked._backend, checked._backend_was_auto = "exact", True
        self._validate(checked, self._under_auto)  # Only what holds for every backend.
        try:
            yield from self._admit_either(checked)
        except LogitsSpecError as e:
            if _needs_exact(checked):
                refusal = f"Invalid constraint spec, or strict tool beside it: {e}."
                raise VLLMValidationError(refusal) from None
            refusal = f"Invalid {_kind_of(checked)} specification: {e}."
            # What is too costly may be a tool that is not strict, which stock serves.
            may_be_loose = checked.exact_tag and isinstance(e, TooCostly)
            if self._configured == "exact" and not may_be_loose:
                raise VLLMValidationError(refusal, parameter=SOURCE) from None
            yield from self._fall_back(checked, refusal)
            checked.refusal = str(e)
            logger.warning("Falling back from exact to %s: %s.", checked._backend, e)

    def _is_for_exact(self, given: StructuredOutputsParams) -> bool:
        if not (given._backend_was_auto or given._backend in (None, "exact")):
            return False
        if self._options.backend == "auto":
            # Mistral's tool parser writes its grammars for the guidance backend.
            is_tekken = (
                is_mistral_tokenizer(self._tokenizer) and self._tokenizer.is_tekken
            )
            return not (is_tekken and grammar_is_likely_lark(given.grammar or ""))
        if given.structural_tag is None or self._configured == "xgrammar":
            return _needs_exact(given)
        is_older_form = not given.exact_tag and '"structures"' in given.structural_tag
        return not (is_older_form and self._configured.startswith("guidance"))

    def _admit_either(self, checked: Checked) -> Check[None]:
        """Admit the request's `exact_tag`, or else a format that stands beside it."""
        if checked.exact_tag is not None:
            checked.has_unmarked_calls = may_have_unmarked_calls(checked.exact_tag)
            tag = StructuredOutputsParams(
                structural_tag=checked.exact_tag,
                disable_any_whitespace=checked.disable_any_whitespace,
            )
            try:
                yield from self._admit(tag)
                tag._backend, tag._backend_was_auto = "exact", True
                return vars(checked).update(vars(tag))
            except LogitsSpecError as e:
                if checked.structural_tag is not None:
                    raise
                logger.warning("No tool can be called beside this format: %s.", e)
                checked.exact_tag = None
        yield from self._admit(checked)

    def _admit(self, given: StructuredOutputsParams) -> Check[None]:
        """Set its `_translation`. Raises `LogitsSpecError` or `Overloaded`."""
        constraint = constraint_of(given, self._options)
        if given.structural_tag is None:
            answer = yield from self._trials.admit(constraint, GRAMMAR_SECONDS, SOURCE)
            given._translation = answer.result
            return
        tag = yield from self._tags.admit(constraint, GRAMMAR_SECONDS, SOURCE)
        given._translation = tag.translation
        for refusal in tag.refusals:
            logger.warning(
                "A tool that is not strict is not held to its schema: %s.", refusal
            )

    def _fall_back(self, checked: Checked, refusal: str) -> Check[None]:
        checked._backend = None
        try:
            with as_request_errors():
                yield from super()._choose_backend(checked)
        except VLLMValidationError as e:
            message = f"{refusal} Other backends refuse it too: {e.args[0]}"
            raise VLLMValidationError(message, parameter=SOURCE) from None


def _needs_exact(given: StructuredOutputsParams) -> bool:
    """Whether the other backends have no constraint of their own to serve."""
    return given.exact_tag is not None and given.exact_tag == given.structural_tag


def _kind_of(given: StructuredOutputsParams) -> str:
    """The name of the field that has the constraint."""
    return get_structured_output_key(given)[0].name.lower()
