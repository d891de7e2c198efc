# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bounds what a request's own values can cost the front end and the engine."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.limits.settings import is_nested_too_deeply, nesting_refusal
from vllm.limits.v1.config.request_budget import RequestBudget
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike

_BYTES_PER_STOP_ID = 100
"""The core's memory for a stop id: an object in a list, and another in a set."""


class InvalidValue(VLLMValidationError, ValueError):
    """A 400 over HTTP, and still a `ValueError` in Python."""


def check_values(
    params: SamplingParams | PoolingParams, tokenizer: TokenizerLike | None
) -> None:
    """Run the checks of `params` that take no longer than reading the values."""
    if not isinstance(params, SamplingParams):
        return check_nesting(getattr(params, "extra_kwargs", None))
    if not is_shallow_json(params):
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


def is_shallow_json(params: SamplingParams | None) -> bool:
    """Whether the values of `params` came from a JSON body within the nesting limit."""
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


@contextmanager
def as_validation_errors() -> Iterator[None]:
    """Turn a check's plain `ValueError`, which would be a 500, into a 400."""
    try:
        yield
    except ValueError as e:
        if isinstance(e, VLLMValidationError):
            raise
        raise InvalidValue(str(e)) from e
