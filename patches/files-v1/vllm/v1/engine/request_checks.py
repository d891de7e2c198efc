# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bounds what a request's own values can cost the front end and the engine."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from vllm import envs
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.renderers.embed_checks import check_prompt_embeds
from vllm.request_budget import RequestBudget
from vllm.request_limits import is_nested_too_deeply, nesting_refusal
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.grammar_checks import GrammarChecks

_Params = TypeVar("_Params", bound=SamplingParams | PoolingParams)

_BYTES_PER_STOP_ID = 100
"""The core keeps each as an object in a list, and as another in a set."""


class InvalidValue(VLLMValidationError, ValueError):
    """A 400 over HTTP, and still a `ValueError` in Python."""


class RequestChecks:
    """Its methods raise `VLLMValidationError`, or `RetryableRequestError` when busy."""

    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        self.grammars = GrammarChecks(config, tokenizer)

    def admit(self, params: _Params) -> _Params:
        """`params`, or a shallow copy whose `structured_outputs` is checked."""
        if not isinstance(params, SamplingParams) or not params.structured_outputs:
            return params
        admitted = copy.copy(params)
        admitted.structured_outputs = self.grammars.check(params.structured_outputs)
        return admitted

    async def admit_async(self, params: _Params) -> _Params:
        """The slow part of `admit`, without blocking the event loop."""
        if not isinstance(params, SamplingParams):
            return params
        admitted = params
        if given := params.structured_outputs:
            admitted = copy.copy(params)
            admitted.structured_outputs = await self.grammars.check_async(given)
            admitted._budget = params._budget or RequestBudget()
        if params._budget:
            await params._budget.take_turn()
        return admitted


def check_values(
    params: SamplingParams | PoolingParams, tokenizer: TokenizerLike | None
) -> None:
    """The checks that take no longer than reading the values."""
    if not isinstance(params, SamplingParams):
        return check_nesting(getattr(params, "extra_kwargs", None))
    if not _is_shallow_json(params):
        check_nesting(params.extra_args)
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if not isinstance((params.extra_args or {}).get(name), dict | None):
            raise VLLMValidationError(f"{name} must be an object.", parameter=name)
    if params.bad_words and tokenizer is not None:
        most = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
        if sum(map(len, params.bad_words)) > most * tokenizer.max_chars_per_token:
            raise VLLMValidationError(
                f"bad_words is too long: the limit is {most} tokens in all. Send "
                "less, or have the operator raise VLLM_MAX_BAD_WORDS_TOTAL_TOKENS.",
                parameter="bad_words",
            )


def _is_shallow_json(params: SamplingParams | None) -> bool:
    return bool(params and params._budget and params._budget.is_shallow_json)


def check_nesting(values: object, wrapping: int = 0) -> None:
    """Raise `VLLMValidationError` if one of a dict's values is nested too deeply."""
    for name, value in values.items() if isinstance(values, dict) else ():
        if is_nested_too_deeply(value, wrapping):
            raise VLLMValidationError(f"{nesting_refusal(repr(name)[:100])}.")


def check_copied_options(
    params: SamplingParams, budget: RequestBudget, *others: object
) -> None:
    """`check_copies` for the large options that are sent again for every sequence."""
    budget.check_copies(
        params.n,
        params.structured_outputs,
        params.extra_args,
        params.stop,
        params.bad_words,
        params.logit_bias,
        params.allowed_token_ids,
        params.prompt_logprob_token_ids,
        *others,
        more_bytes=_BYTES_PER_STOP_ID * len(params.stop_token_ids or ()),
    )


def check_in_core(request: EngineCoreRequest, vllm_config: VllmConfig) -> None:
    """Refuse values that would end the step, for the whole batch.

    Free-form ones are pickled there for the workers. Not every front end checks them.
    """
    if request.prompt_embeds is not None:
        check_prompt_embeds(request.prompt_embeds, vllm_config.model_config)
    if _is_shallow_json(request.sampling_params):
        return
    values = getattr(request.sampling_params, "extra_args", None)
    if not (values := values or getattr(request.pooling_params, "extra_kwargs", None)):
        return
    check_nesting(values)
    backend = vllm_config.parallel_config.distributed_executor_backend
    if backend == "mp":
        try:
            pickle.dumps(values)
        except Exception as e:
            raise VLLMValidationError(
                f"A value in the request cannot be sent to the workers: {e}"
            ) from e


@contextmanager
def as_validation_errors() -> Iterator[None]:
    """Some of the checks raise a plain `ValueError`, which would be a 500."""
    try:
        yield
    except ValueError as e:
        if isinstance(e, VLLMValidationError):
            raise
        raise InvalidValue(str(e)) from e
