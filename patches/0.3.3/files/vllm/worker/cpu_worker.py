# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The GPU worker, less streams, pinned memory and profiling."""

import torch
import torch.distributed

from vllm._C import cache_ops
from vllm.config import CacheConfig, ModelConfig, ParallelConfig
from vllm.model_executor.parallel_utils.parallel_state import (
    ensure_model_parallel_initialized,
)
from vllm.model_executor.utils import set_random_seed
from vllm.worker.cache_engine import CacheEngine
from vllm.worker.worker import Worker as GPUWorker

_DEFAULT_CACHE_BYTES = 1 << 30

KVCache = list[tuple[torch.Tensor, torch.Tensor]]


class Worker(GPUWorker):
    def init_model(self, cupy_port: int | None = None) -> None:
        self._refuse_what_needs_cuda()
        self.model_config.enforce_eager = True
        self.device = torch.device("cpu")
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(
                "gloo",
                init_method=self.distributed_init_method,
                world_size=self.parallel_config.world_size,
                rank=self.rank,
            )
        ensure_model_parallel_initialized(
            self.parallel_config.tensor_parallel_size,
            self.parallel_config.pipeline_parallel_size,
        )
        set_random_seed(self.model_config.seed)

    def _refuse_what_needs_cuda(self) -> None:
        model_type = self.model_config.hf_config.model_type
        for used, feature in (
            (self.model_config.quantization, "quantization"),
            (self.lora_config, "LoRA"),
            (model_type in ("mixtral", "deepseek"), "mixture-of-experts models"),
            (
                self.model_config.dtype == torch.float16,
                "float16 (set dtype to float32)",
            ),
        ):
            if used:
                raise NotImplementedError(f"The CPU wheel does not support {feature}.")

    def profile_num_available_blocks(
        self,
        block_size: int,
        gpu_memory_utilization: float,
        cpu_swap_space: int,
        cache_dtype: str,
    ) -> tuple[int, int]:
        block_bytes = CacheEngine.get_cache_block_size(
            block_size, cache_dtype, self.model_config, self.parallel_config
        )
        for_one_sequence = self.model_config.max_model_len // block_size * 2
        blocks = max(_DEFAULT_CACHE_BYTES // block_bytes, for_one_sequence)
        return blocks, int(cpu_swap_space // block_bytes)

    def init_cache_engine(self, cache_config: CacheConfig) -> None:
        engine = _CacheEngine(cache_config, self.model_config, self.parallel_config)
        # Upstream starts these as None, and declares no other type.
        self.cache_config = cache_config  # type: ignore[assignment]
        self.cache_engine = engine  # type: ignore[assignment]
        self.gpu_cache = engine.gpu_cache  # type: ignore[assignment]
        self.model_runner.set_block_size(cache_config.block_size)


class _CacheEngine(CacheEngine):
    def __init__(
        self,
        cache_config: CacheConfig,
        model_config: ModelConfig,
        parallel_config: ParallelConfig,
    ) -> None:
        self.head_size = model_config.get_head_size()
        self.num_layers = model_config.get_num_layers(parallel_config)
        self.num_heads = model_config.get_num_kv_heads(parallel_config)
        self.block_size = cache_config.block_size
        self.dtype = model_config.dtype
        self.gpu_cache = self._allocate(cache_config.num_gpu_blocks)
        self.cpu_cache = self._allocate(cache_config.num_cpu_blocks)

    def _allocate(self, blocks: int | None) -> KVCache:
        assert blocks is not None  # The engine has profiled by now.
        return [
            (
                torch.empty(blocks, *self.get_key_block_shape(), dtype=self.dtype),
                torch.empty(blocks, *self.get_value_block_shape(), dtype=self.dtype),
            )
            for _ in range(self.num_layers)
        ]

    def _swap(self, source: KVCache, target: KVCache, moves: dict[int, int]) -> None:
        for layer_source, layer_target in zip(source, target, strict=True):
            for pair in zip(layer_source, layer_target, strict=True):
                cache_ops.swap_blocks(pair[0], pair[1], moves)
