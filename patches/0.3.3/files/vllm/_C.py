# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Plain PyTorch stand-ins for the CUDA kernels, with the same signatures.

Python prefers the compiled `_C` module, so only a wheel without it loads this one.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor


class _Kernels:
    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"The CPU wheel has no kernel {name}.")


class _Ops(_Kernels):
    def silu_and_mul(self, out: Tensor, x: Tensor) -> None:
        gate, up = x.chunk(2, dim=-1)
        out.copy_(F.silu(gate) * up)

    def gelu_and_mul(self, out: Tensor, x: Tensor) -> None:
        gate, up = x.chunk(2, dim=-1)
        out.copy_(F.gelu(gate) * up)

    def gelu_new(self, out: Tensor, x: Tensor) -> None:
        out.copy_(F.gelu(x, approximate="tanh"))

    gelu_fast = gelu_new

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        x = x.float()
        normalized = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        out.copy_(normalized.to(out.dtype) * weight)

    def fused_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> None:
        self.rms_norm(x, residual.add_(x), weight, eps)

    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        head_size: int,
        cos_sin_cache: Tensor,
        is_neox: bool,
    ) -> None:
        cos, sin = cos_sin_cache[positions].unsqueeze(-2).chunk(2, dim=-1)
        for x in (query, key):
            rotated = x.unflatten(-1, (-1, head_size))[..., : cos_sin_cache.shape[-1]]
            half = rotated.shape[-1] // 2
            a = rotated[..., :half] if is_neox else rotated[..., 0::2]
            b = rotated[..., half:] if is_neox else rotated[..., 1::2]
            new_a, new_b = a * cos - b * sin, b * cos + a * sin
            a.copy_(new_a)
            b.copy_(new_b)

    def paged_attention_v1(
        self,
        out: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        num_kv_heads: int,
        scale: float,
        block_tables: Tensor,
        context_lens: Tensor,
        block_size: int,
        max_context_len: int,
        alibi_slopes: Tensor | None,
        kv_cache_dtype: str,
    ) -> None:
        for i, length in enumerate(context_lens.tolist()):
            blocks = block_tables[i, : math.ceil(length / block_size)].long()
            keys = key_cache[blocks].permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
            values = value_cache[blocks].permute(0, 3, 1, 2).flatten(0, 1)
            out[i : i + 1] = attend(
                query[i : i + 1], keys[:length], values[:length], scale, alibi_slopes
            )

    def paged_attention_v2(
        self, out: Tensor, exp_sums: Tensor, maxes: Tensor, tmp: Tensor, *args: Any
    ) -> None:
        self.paged_attention_v1(out, *args)


class _CacheOps(_Kernels):
    def reshape_and_cache(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slots: Tensor,
        kv_cache_dtype: str,
    ) -> None:
        real = slots >= 0  # The others are padding.
        block_size, x = key_cache.shape[3:]
        blocks, offsets = slots[real] // block_size, slots[real] % block_size
        key_cache[blocks, :, :, offsets] = key[real].unflatten(-1, (-1, x))
        value_cache[blocks, :, :, offsets] = value[real]

    def copy_blocks(
        self,
        key_caches: list[Tensor],
        value_caches: list[Tensor],
        copies: Mapping[int, Sequence[int]],
    ) -> None:
        for cache in (*key_caches, *value_caches):
            for source, targets in copies.items():
                cache[list(targets)] = cache[source].clone()

    def swap_blocks(
        self, source: Tensor, target: Tensor, moves: Mapping[int, int]
    ) -> None:
        target[list(moves.values())] = source[list(moves)]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    alibi_slopes: Tensor | None,
    window: int | None = None,
) -> Tensor:
    """Causal attention over [..., tokens, heads, head size]. Queries come last."""
    groups = query.shape[-2] // key.shape[-2]
    key, value = (x.float().repeat_interleave(groups, dim=-2) for x in (key, value))
    scores = torch.einsum("...qhd,...khd->...hqk", query.float(), key) * scale
    positions = torch.arange(key.shape[-3])
    distance = positions[-query.shape[-3] :, None] - positions
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * distance
    hidden = (distance < 0) | (distance >= (window or len(positions)))
    weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
    return torch.einsum("...hqk,...khd->...qhd", weights, value).to(query.dtype)


ops = _Ops()
cache_ops = _CacheOps()
