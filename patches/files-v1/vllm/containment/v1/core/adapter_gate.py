# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a request into a step only when every rank has its adapter.

So no step reads an adapter or runs without one, and the digest of the weights that
compute a block is known before the block has a key in any cache.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import msgspec

from vllm.config import VllmConfig
from vllm.containment.v1.core.adapter_keys import key_encoder_outputs
from vllm.containment.v1.core.loaded_adapters import LoadedAdapters
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.interface import PauseState, SchedulerInterface
from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.executor import Executor

_Hasher = Callable[[Request], list[BlockHash]]


class AdapterGate:
    """The scheduler's check that every rank has a request's adapter.

    It asks the workers only to load an adapter, or after a call that may have changed
    theirs.
    """

    _scheduler: "Scheduler"

    def __init__(self, vllm_config: VllmConfig, executor: "Executor") -> None:
        self._config = vllm_config.lora_config
        self._adapts_encoder = self._config and self._config.enable_tower_connector_lora
        self._executor = executor
        self._loaded = LoadedAdapters(executor)
        self._must_check_running = False
        self._reloads: dict[int, LoRARequest] = {}
        """Reloads that wait for the next step, as this one uses the old weights."""
        self._passed: set[int] = set()
        """The adapters of the requests that were let into this step."""

    def install(
        self, scheduler: SchedulerInterface, hasher: _Hasher | None
    ) -> _Hasher | None:
        """Attach the gate to the scheduler; return the block hasher for requests.

        That hasher uses the adapter's last known digest, which spares the scheduler's
        thread the hashing unless the weights are new.
        """
        self._scheduler = cast("Scheduler", scheduler)
        if self._config is None:
            return hasher
        self._scheduler.adapter_gate = self
        if hasher is None:
            return None

        def hash_blocks(request: Request) -> list[BlockHash]:
            if request.lora_digest is None and request.lora_request is not None:
                self._set_digest(
                    request, self._loaded.likely_digest(request.lora_request)
                )
            return hasher(request)

        return hash_blocks

    def add(self, adapter: LoRARequest) -> bool:
        """Load the adapter on every rank and return True, or raise with the cause."""
        if self._config is None:
            return self._executor.add_lora(adapter)
        self._must_check_running = True
        if failure := self._loaded.load(adapter, self._running_adapters()):
            if failure.is_out_of_memory:
                raise RetryableRequestError(f"out of memory: {failure.cause}")
            raise VLLMValidationError(str(failure.cause))
        self._settle(adapter)
        return True

    def distrust(self) -> None:
        """Forget which adapters the workers have, as those may be gone or changed.

        The workers are asked again before an adapter is used.
        """
        self._loaded.digests.clear()
        self._must_check_running = True

    def start_step(self) -> None:
        """Preempt the running requests whose adapter has changed or cannot be read."""
        self._passed.clear()
        scheduler = self._scheduler
        is_paused = scheduler.pause_state == PauseState.PAUSED_ALL  # Maybe asleep.
        if is_paused or not (self._must_check_running or self._reloads):
            return
        running = self._running_adapters()
        while self._reloads:
            self._load_or_fail(self._reloads.popitem()[1], set(running))
        for adapter_id, adapter in running.items():
            if adapter_id not in self._loaded.digests:
                self._load_or_fail(adapter, set(running))
        self._must_check_running = False

        for request in scheduler.running[::-1]:  # They return in their order.
            if request.lora_request is None:
                continue
            digest = self._loaded.digests.get(request.lora_request.lora_int_id)
            if digest != request.lora_digest:
                scheduler.running.remove(request)
                scheduler._preempt_request(
                    request, time.monotonic(), drop_stale_output=True
                )

    def admits(self, request: Request, scheduled: set[int]) -> bool:
        """Whether the waiting request may start now, beside the `scheduled` adapters.

        If its adapter cannot be loaded, it fails with this step's output.
        """
        adapter = request.lora_request
        if adapter is None:
            return True
        adapter_id = adapter.lora_int_id
        if adapter_id in self._reloads or request.request_id in self._errors:
            return False
        if adapter.load_inplace and adapter_id in scheduled:
            self._reloads[adapter_id] = adapter
            return False
        if adapter.load_inplace or adapter_id not in self._loaded.digests:
            assert self._config is not None and self._config.max_cpu_loras is not None
            in_use = (scheduled | self._passed) - {adapter_id}
            if len(in_use) >= self._config.max_cpu_loras:
                return False
            if not self._load_or_fail(adapter, in_use):
                return False
        if self._loaded.is_whole(adapter_id):
            assert self._config is not None
            others = (scheduled | self._passed) - {adapter_id}
            taken = sum(map(self._loaded.is_whole, others))
            if taken >= self._config.max_lora_whole_embeddings:
                return False
        self._passed.add(adapter_id)
        self._follow(request, self._loaded.digests[adapter_id])
        return True

    @property
    def _errors(self) -> dict[str, RequestError]:
        """Errors by request id, which the scheduler reports with its next output."""
        return self._scheduler.grammar_compile_error_reqs

    def _running_adapters(self) -> dict[int, LoRARequest]:
        adapters = (request.lora_request for request in self._scheduler.running)
        return {adapter.lora_int_id: adapter for adapter in adapters if adapter}

    def _users_of(self, adapter: LoRARequest) -> list[tuple[Request, LoRARequest]]:
        """The requests that use the adapter's id, each with its own `LoRARequest`."""
        return [
            (request, own)
            for request in self._scheduler.requests.values()
            if (own := request.lora_request) and own.lora_int_id == adapter.lora_int_id
        ]

    def _load_or_fail(self, adapter: LoRARequest, in_use: set[int]) -> bool:
        """Load the adapter, or fail the requests that need this very load.

        Returns whether the adapter was loaded.
        """
        self._must_check_running = True
        failure = self._loaded.load(adapter, in_use)
        if failure is None:
            self._settle(adapter)
            return True
        error = RequestError(
            "adapter_error",
            f"Cannot load the adapter {adapter.lora_name!r}: {failure.cause}",
            retryable=failure.is_out_of_memory,
        )
        for request, own in self._users_of(adapter):
            if (own.path, own.load_inplace) == (adapter.path, adapter.load_inplace):
                self._errors[request.request_id] = error
        return False

    def _settle(self, adapter: LoRARequest) -> None:
        """After a load in place, keep requests from repeating it, or from undoing it.

        A model runner would read the folder at every step of a request that has
        `load_inplace`.
        """
        if not adapter.load_inplace:
            return
        settled = msgspec.structs.replace(adapter, load_inplace=False)
        for request, own in self._users_of(adapter):
            if own.path == adapter.path or not own.load_inplace:
                request.lora_request = settled

    def _follow(self, request: Request, digest: str) -> None:
        """Key the request's caches by `digest`; drop what other weights computed."""
        if request.lora_digest == digest:
            if request.resumable:  # Its input may have grown.
                self._key_encoder_outputs(request, digest)
            return
        scheduler = self._scheduler
        if request.num_computed_tokens:  # From a connector, or from earlier input.
            if scheduler.aux_output_connector is not None:
                scheduler.aux_output_connector.request_finished(request)
            scheduler._free_request_blocks(request)
            request.num_computed_tokens = 0
        if self._adapts_encoder and not scheduler.is_encoder_decoder:
            scheduler.encoder_cache_manager.free(request)
        self._set_digest(request, digest)
        request.update_block_hashes()

    def _set_digest(self, request: Request, digest: str) -> None:
        request.lora_digest = digest
        request.block_hashes.clear()
        self._key_encoder_outputs(request, digest)

    def _key_encoder_outputs(self, request: Request, digest: str) -> None:
        if self._adapts_encoder:
            key_encoder_outputs(request, digest)
