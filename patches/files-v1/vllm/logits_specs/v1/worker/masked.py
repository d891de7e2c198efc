# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The worker's part for requests whose processors are all masks that it already has.

Those are token lists, and what the core's grammar allows. No step waits for the device,
each rank masks for itself, and drafts are verified under the masks.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import torch

from vllm.compat import bitmask_applier
from vllm.config import ModelConfig
from vllm.constraints.masks.bitmask import (
    TokenMask,
    apply_masks,
    cdiv,
    first_banned_id,
    mark_empty_rows,
)
from vllm.constraints.v1.options import can_ban, never_banned
from vllm.logits_specs import LogitsSpecError, Registry
from vllm.logits_specs.registry import TOKEN_LISTS
from vllm.logits_specs.spec import spec_name
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

Bitmask = npt.NDArray[np.int32]
"""As in `GrammarOutput`: 32 ids to a word, and a row per draft and one more."""


@dataclass
class MaskedSequence:
    req_id: str
    listed: Bitmask | None
    """One row: what its token lists allow, if it has any."""
    can_run_out: bool
    """Whether something else may ban all that the core's mask allows, if it has one."""
    visited: bool = False


def as_masked(
    req_id: str,
    params: SamplingParams,
    entries: Sequence[object],
    registry: Registry,
    config: ModelConfig,
) -> MaskedSequence | None:
    """A `MaskedSequence` for these of its processors, or None if it needs a chain.

    It does if it has another kind of processor, or if its token lists could leave no
    token: without a mask of its own, the core would not notice that.
    """
    if not entries:
        return MaskedSequence(req_id, None, can_run_out=can_ban(params))
    if not TOKEN_LISTS.issuperset(map(spec_name, entries)):
        return None
    allowed = -1
    for entry in entries:
        try:
            listed = registry.build_for(entry)
        except LogitsSpecError:
            return None
        assert isinstance(listed, TokenMask)
        allowed &= int.from_bytes(listed.next_token_bitmask([]), "little")
    if not allowed & never_banned(params, config):
        return None
    bits = allowed.to_bytes(4 * cdiv(registry.vocabulary.size, 32), "little")
    row = np.frombuffer(bits, np.int32)
    return MaskedSequence(req_id, row, can_run_out=True)


@dataclass(frozen=True)
class GrammarKernel:
    """The GPU model runner's kernel for bitmasks, and the batch of this step."""

    worker: "StructuredOutputsWorker"
    batch: "InputBatch"

    def apply(
        self, logits: torch.Tensor, ctx: LogitsContext, masks: Mapping[int, Bitmask]
    ) -> None:
        """Mask the requests at these places. `ctx` may cover only part of the batch."""
        batch, count = self.batch, len(ctx.idx_mapping_np)
        if count < batch.num_reqs:  # Many drafts are verified in chunks.
            first = batch.idx_mapping_np.tolist().index(ctx.idx_mapping_np[0])
            bounds = batch.cu_num_logits[first : first + count + 1]
            batch = dataclasses.replace(
                batch,
                req_ids=batch.req_ids[first : first + count],
                cu_num_logits=bounds - bounds[:1],
            )
        shape = (self.worker.mask_stride, next(iter(masks.values())).shape[-1])
        blocks = [np.broadcast_to(mask, shape) for mask in masks.values()]
        bitmask = np.ascontiguousarray(np.concatenate(blocks))  # As the kernel reads.
        req_ids = [batch.req_ids[place] for place in masks]
        bitmask_applier(self.worker)(logits, batch, req_ids, bitmask)


def mask_sequences(
    sequences: Mapping[int, MaskedSequence],
    from_core: Mapping[str, Bitmask],
    kernel: GrammarKernel | None,
    logits: torch.Tensor,
    ctx: LogitsContext,
) -> None:
    """Mask the rows of the sequences, which are keyed by their place in `ctx`.

    Without `kernel`, each request has one row. A row that is left without a token
    gets one that the core's mask bans, so that the core fails the request.
    """
    masks: dict[int, Bitmask] = {}
    markers: dict[int, list[int]] = {}
    for place, sequence in sequences.items():
        core, listed = from_core.get(sequence.req_id), sequence.listed
        if core is not None:
            masks[place] = core if listed is None else core & listed
            if sequence.can_run_out:
                slot = int(ctx.idx_mapping_np[place])
                markers[slot] = [first_banned_id(row.tobytes()) for row in core]
        elif listed is not None:
            masks[place] = listed
    if masks and kernel:
        kernel.apply(logits, ctx, masks)
    elif masks:
        apply_masks(logits, list(masks), [mask.tobytes() for mask in masks.values()])
    if markers:
        width = max(map(len, markers.values()))
        table = np.full((ctx.idx_mapping_np.max() + 1, width), -1)
        table[list(markers)] = list(markers.values())
        table[table >= logits.shape[1]] = -1  # That mask bans nothing.
        by_slot = async_tensor_h2d(table, logits.device)
        mark_empty_rows(
            logits, by_slot[ctx.expanded_idx_mapping, ctx.expanded_local_pos]
        )
