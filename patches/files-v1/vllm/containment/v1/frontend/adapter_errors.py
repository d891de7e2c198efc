# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Says whose fault it is that the engine could not load an adapter."""

from vllm.exceptions import RetryableRequestError, VLLMError, VLLMValidationError


def load_error(name: str, cause: Exception) -> VLLMError:
    """The error to answer with when an adapter fails to load.

    It is chosen by the cause's text, as only that arrives of a worker's exception.
    """
    if isinstance(cause, VLLMError):
        return cause
    message = f"Cannot load the adapter {name!r}: {cause}"
    if any(sign in str(cause) for sign in ("out of memory", "allocate memory")):
        return RetryableRequestError(message)
    return VLLMValidationError(message)
