# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Admits a request's `logits_processors` in the front end."""

import copy
from functools import cached_property, partial
from typing import TypeVar

from vllm import envs
from vllm.config import VllmConfig
from vllm.constraints.v1.config import (
    PerTokenizer,
    Recipe,
    make_vocabulary,
    recipe_of,
    unsupported_feature,
)
from vllm.constraints.waiting import Check, Overloaded, run_check, run_check_async
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.limits.settings import check_limits
from vllm.logits_specs import LogitsSpecError, Registry
from vllm.logits_specs.admission import Admission
from vllm.logits_specs.admitted import Admitted
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import BeamSearchParams, SamplingParams
from vllm.vocab.v1.config.apply_limit import masked_except

_Params = TypeVar("_Params", bound=SamplingParams | PoolingParams)


class LogitsSpecValidationError(VLLMValidationError, LogitsSpecError):
    """A 400 over HTTP, and a `ValueError` in Python."""

    def __init__(self, message: str) -> None:
        VLLMValidationError.__init__(self, message, parameter="logits_processors")


def refuse_with_beam_search(params: BeamSearchParams) -> None:
    """Raise if processors were assigned to `params`, which the search would ignore."""
    if getattr(params, "logits_processors", None):
        raise LogitsSpecValidationError(
            "logits_processors is not supported with beam search."
        )


class LogitsSpecAdmission:
    """The front end's checks, which are set up when the first request needs them."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        check_limits()
        self._vllm_config = vllm_config
        self._allow_pickle = envs.VLLM_ALLOW_INSECURE_SERIALIZATION
        self._of_adapters = PerTokenizer(
            partial(_new_admission, vllm_config, self._allow_pickle)
        )
        if isinstance(vllm_config.model_config.allowed_logits_processors, list):
            _ = self._admission  # A wrong name stops the engine from starting.

    @cached_property
    def _admission(self) -> Admission:
        return _new_admission(self._vllm_config, self._allow_pickle)

    def _admission_for(self, params: SamplingParams) -> Admission:
        if (recipe := recipe_of(params)) is None:
            return self._admission
        own = self._of_adapters[recipe]
        own.crosses_processes = self._admission.crosses_processes
        return own

    def set_engine_core_in_process(self, in_process: bool) -> None:
        """Note whether the engine core runs in this process.

        If its only worker does too, processors are not pickled.
        """
        backend = self._vllm_config.parallel_config.distributed_executor_backend
        local_worker = backend in ("uni", "external_launcher")
        self._admission.crosses_processes = not (in_process and local_worker)

    @property
    def registry(self) -> Registry:
        """The processors that a request may name."""
        return self._admission.registry

    def admit(self, params: _Params, *, resumable: bool = False) -> _Params:
        """`params`, or a shallow copy with checked processors.

        Raises `LogitsSpecValidationError` if they cannot be served, and
        `RetryableRequestError` if they cannot be checked now.
        """
        if not isinstance(params, SamplingParams) or params.logits_processors is None:
            return params
        config = self._vllm_config.model_config
        masked = masked_except(config, params._adapter_token_ids)
        return run_check(self._check(params, masked, resumable))

    async def admit_async(self, params: _Params) -> _Params:
        """The slow part of `admit`, without blocking the event loop."""
        if not isinstance(params, SamplingParams):
            return params
        if isinstance(params.logits_processors, Admitted | None):
            return params
        # An adapter may have tokens for masked ids, and it is not known yet.
        config = self._vllm_config
        masked = set() if config.lora_config else masked_except(config.model_config, ())
        check = self._check(params, masked, False)
        return await run_check_async(check, RetryableRequestError)

    def _check(
        self, params: _Params, masked: set[int], resumable: bool
    ) -> Check[_Params]:
        assert isinstance(params, SamplingParams)
        processors = params.logits_processors
        feature = unsupported_feature(self._vllm_config)
        if resumable:
            feature = "streaming input"
        elif params.trace_decode_token_ids:
            feature = "trace_decode_token_ids"
        if feature and processors:
            raise LogitsSpecValidationError(
                f"logits_processors is not supported with {feature}."
            )
        admitted = copy.copy(params)
        try:
            has_core = not params.structured_outputs  # It takes only one grammar.
            admission = self._admission_for(params)
            checked = yield from admission.check(processors, masked, has_core)
        except LogitsSpecError as e:
            raise LogitsSpecValidationError(str(e)) from e.__cause__
        except Overloaded as e:
            raise RetryableRequestError(str(e)) from None
        admitted.logits_processors = checked or None
        return admitted


def _new_admission(
    vllm_config: VllmConfig, allow_pickle: bool, recipe: Recipe | None = None
) -> Admission:
    return Admission(
        make_registry(vllm_config, recipe),
        str(vllm_config.model_config.served_model_name),
        crosses_processes=True,
        allow_pickle=allow_pickle,
    )


def make_registry(vllm_config: VllmConfig, recipe: Recipe | None = None) -> Registry:
    """The engine's processors. Raises `LogitsSpecError` if a listed one is missing."""
    allowed = vllm_config.model_config.allowed_logits_processors or ()
    return Registry(make_vocabulary(vllm_config, recipe), allowed)
