# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Validates `structured_outputs` once, after a trial has shown that it ends.

`SamplingParams.verify` would do so in native code, on the event loop, for every prompt.
"""

import copy
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from cachetools import LRUCache

from vllm import envs
from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.constraints.admission import ConstraintAdmission, admission_for
from vllm.constraints.errors import shorten
from vllm.constraints.fingerprints import fingerprint
from vllm.constraints.trials import lanes
from vllm.constraints.v1.config import PerTokenizer, Recipe, make_vocabulary, recipe_of
from vllm.constraints.v1.frontend.grammar_jobs import backends_to_try, job_for
from vllm.constraints.waiting import Check, Overloaded, run_check, run_check_async
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.limits.settings import GRAMMAR_SECONDS, Limit
from vllm.limits.v1.config.request_budget import RequestBudget
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import (
    SamplingParams,
    StructuredOutputsParams,
    check_json_nesting,
)
from vllm.tokenizers import TokenizerLike

SOURCE = "structured_outputs"
Params = TypeVar("Params", bound=SamplingParams | PoolingParams)


class Checked(StructuredOutputsParams):
    """Validated `structured_outputs`, shared by equal requests. Never change it."""

    refusal = ""
    """Why `exact` has refused the constraint, if it has fallen back."""
    has_unmarked_calls = False
    """Whether the model may call a tool in a way that its tag does not notice."""


def is_checked(params: SamplingParams) -> bool:
    """Whether the request's `structured_outputs` needs no further validation."""
    given = params.structured_outputs
    # A copy that `replace` has made keeps the class, but loses the backend.
    return isinstance(given, Checked) and given._backend is not None


class RequestChecks:
    """Tries and validates `structured_outputs`, and remembers the results.

    Its methods raise `VLLMValidationError`, or `RetryableRequestError` when busy.
    """

    def __init__(
        self,
        config: VllmConfig,
        tokenizer: TokenizerLike | None,
        recipe: Recipe | None = None,
    ) -> None:
        """With a `recipe`, it checks the requests of that tokenizer's adapters."""
        self._config, self._tokenizer = config, tokenizer
        self._options = config.structured_outputs_config or StructuredOutputsConfig()
        self._trials = make_admission(config, recipe)
        self._of_adapters = PerTokenizer(partial(type(self), config, tokenizer))
        self._known: LRUCache[bytes, StructuredOutputsParams] = LRUCache(
            lanes.MAX_REMEMBERED_BYTES, getsizeof=_size_in_cache
        )
        self._lock = threading.Lock()

    def admit(self, params: Params) -> Params:
        """`params`, or a shallow copy whose `structured_outputs` names its backend."""
        if not isinstance(params, SamplingParams):
            return params
        if not (given := self._unchecked(params)):
            return params
        own = self._checks_for(params)
        return self._with(params, own._look_up(given) or run_check(own._check(given)))

    async def admit_async(self, params: Params) -> Params:
        """`admit` without blocking the event loop. Cancelling it stops the trial."""
        if not isinstance(params, SamplingParams):
            return params
        admitted = params
        if given := self._unchecked(params):
            own = self._checks_for(params)
            checked = own._look_up(given) or await run_check_async(
                own._check(given), RetryableRequestError
            )
            admitted = self._with(params, checked)
        if params._budget:
            await params._budget.take_turn()
        elif params.structured_outputs:
            admitted = copy.copy(admitted)
            admitted._budget = RequestBudget()
        return admitted

    def _checks_for(self, params: SamplingParams) -> "RequestChecks":
        recipe = recipe_of(params)
        return self._of_adapters[recipe] if recipe else self

    def _unchecked(self, params: SamplingParams) -> StructuredOutputsParams | None:
        """What is to be checked. None too where `verify` refuses whatever it says."""
        is_unserved = self._tokenizer is None or self._config.model_config.is_diffusion
        return None if is_unserved or is_checked(params) else params.structured_outputs

    def _with(self, params: Params, checked: StructuredOutputsParams) -> Params:
        """A shallow copy of `params` that has `checked`."""
        admitted = copy.copy(params)
        assert isinstance(admitted, SamplingParams)
        admitted.structured_outputs = checked
        return admitted

    def _look_up(
        self, given: StructuredOutputsParams
    ) -> StructuredOutputsParams | None:
        key = fingerprint(vars(given))
        with self._lock:
            known = self._known.get(key) if key else None
        if known:
            self._trials.count_query(SOURCE, is_hit=True)
        return known

    def _check(self, given: StructuredOutputsParams) -> Check[StructuredOutputsParams]:
        check_schema_nesting(given)
        key, checked = fingerprint(vars(given)), Checked.__new__(Checked)
        vars(checked).update(copy.deepcopy(vars(given)))
        with as_request_errors():
            yield from self._choose_backend(checked)
        if isinstance(checked.json, dict):  # Text is quicker to send for each sequence.
            checked.json = json.dumps(checked.json)
        if key:
            with self._lock:
                self._known[key] = checked
        return checked

    def _choose_backend(self, checked: Checked) -> Check[None]:
        """Set `_backend` to upstream's choice, after trials of those that it tries."""
        assert self._tokenizer is not None
        configured, seconds, answer = self._options.backend, 0.0, None
        for backend in backends_to_try(checked, configured, self._tokenizer):
            limit, answer = GRAMMAR_SECONDS, None
            # Past this the core would give up, but it could not stop its thread.
            if envs.VLLM_REGEX_COMPILATION_TIMEOUT_S > 0 and backend == "outlines":
                limit = Limit("VLLM_REGEX_COMPILATION_TIMEOUT_S", 5)
            any_whitespace = not self._options.disable_any_whitespace
            if job := job_for(checked, backend, any_whitespace):
                answer = yield from self._trials.answer_to(job, limit, SOURCE)
                seconds += answer.seconds
                if answer.error is None:
                    break

        # Validation knows more of outlines than a trial does, and its limit is short.
        if answer is None or seconds <= lanes.QUICK_SECONDS or backend == "outlines":
            self._validate(checked, self._options)
        elif answer.error is not None:
            raise VLLMValidationError(
                f"Invalid structured outputs: {shorten(answer.error)}", parameter=SOURCE
            )
        else:  # Validating it here would take as long again, and could not be stopped.
            checked._backend, checked._backend_was_auto = backend, configured == "auto"

    def _validate(
        self, checked: StructuredOutputsParams, options: StructuredOutputsConfig
    ) -> None:
        SamplingParams(structured_outputs=checked)._validate_structured_outputs(
            self._config.model_config, options, self._tokenizer
        )


def make_admission(
    config: VllmConfig, recipe: Recipe | None = None
) -> ConstraintAdmission:
    """The admission that this engine's specs use too."""
    model_name = str(config.model_config.served_model_name)
    return admission_for(make_vocabulary(config, recipe), model_name)


def warm_up_trials(config: VllmConfig) -> None:
    """Start the trial process in the background, so that no request waits for it.

    Call it while the engine core loads, but after it is forked, which would copy pipes.
    """
    model, backend = config.model_config, config.structured_outputs_config.backend
    if model.runner_type == "generate" and not model.skip_tokenizer_init:
        trials = make_admission(config)
        if backend in ("auto", "exact"):
            trials.warm_up("llguidance")
        trials.warm_up("outlines" if backend == "outlines" else "upstream")


def check_schema_nesting(given: StructuredOutputsParams) -> None:
    """Refuse a schema that nests too deeply. Call it before anything walks one."""
    check_json_nesting(given.json)
    check_json_nesting(given.structural_tag, structural_tag=True)


def _size_in_cache(checked: StructuredOutputsParams) -> int:
    values = [*vars(checked).values(), *(checked.choice or ())]
    return lanes.size_in_cache(*(v for v in values if isinstance(v, str | bytes)))


@contextmanager
def as_request_errors() -> Iterator[None]:
    """Turn the exceptions of a trial into a 400 or a 503."""
    try:
        yield
    except lanes.TooCostly as e:
        raise VLLMValidationError(f"{SOURCE}: {e}.", parameter=SOURCE) from None
    except Overloaded as e:
        raise RetryableRequestError(f"{SOURCE}: {e}.") from None
