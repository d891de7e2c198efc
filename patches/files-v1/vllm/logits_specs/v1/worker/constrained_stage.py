# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The worker's part for constraints: the core's masks, and the end of reasoning."""

import copy
from collections.abc import Collection, Sequence

import msgspec
import torch

from vllm.config import VllmConfig
from vllm.constraints.masks.bitmask import TokenMask, apply_masks
from vllm.constraints.v1.options import can_ban
from vllm.constraints.v1.reasoners import Reasoners, SequenceReasoning
from vllm.containment.v1.worker.request_errors import RequestErrors
from vllm.logits_specs.placement import Placement
from vllm.logits_specs.runtime.chain import Chain, as_failure
from vllm.logits_specs.runtime.reasoning import for_the_answer
from vllm.logits_specs.v1.worker.chained import ChainedSequence
from vllm.logits_specs.v1.worker.masked import MaskedSequence
from vllm.logits_specs.v1.worker.min_tokens import MinTokens, apply_by_slot
from vllm.logits_specs.v1.worker.sampler_stage import RequestLogitsProcessors
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext


class _CoreMask(TokenMask):
    """Stands in the chain for the constraints that the core computes."""

    padding_byte = b"\xff"
    bits = b""

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        return self.bits


class ConstrainedLogitsProcessors(RequestLogitsProcessors):
    """In each step the runner calls `take_masks` after `begin_step`.

    A runner without a fast kernel for grammars calls `mask_early` between the two.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        errors: RequestErrors,
        has_grammar_kernel: bool = False,
    ) -> None:
        super().__init__(vllm_config, errors)
        self._has_grammar_kernel = has_grammar_kernel
        self._reasoners = Reasoners(vllm_config)
        self._masked_by_core: set[str] = set()
        self._masked_early: set[str] = set()
        self._stand_ins: dict[str, _CoreMask] = {}
        self._min_tokens: dict[str, MinTokens] = {}

    def start(self, slot: int, request: NewRequestData) -> None:
        params, placement = request.sampling_params, request.spec_placement
        if params is not None and placement is not None:
            if _suits_early_mask(params, placement):
                # As a stage of the sampler, it would make that copy all the logits.
                self._slots.pop(slot, None)
                if not self._has_grammar_kernel:
                    self._masked_by_core.add(request.req_id)
                    self._masked_early.add(request.req_id)
                return
            if placement.in_core:
                self._masked_by_core.add(request.req_id)
            if params.min_tokens and params.all_stop_token_ids:
                self._min_tokens[request.req_id] = MinTokens(params, request.prompt_len)
        super().start(slot, request)
        if params is not None and request.req_id in self._min_tokens:
            # For the sampler, which comes next. Its ban could not be lifted here.
            request.sampling_params = copy.copy(params)
            request.sampling_params.min_tokens = 0

    def finish(self, req_ids: Collection[str]) -> None:
        for req_id in req_ids if self._masked_by_core or self._min_tokens else ():
            self._min_tokens.pop(req_id, None)
            self._masked_by_core.discard(req_id)
            self._masked_early.discard(req_id)
            self._stand_ins.pop(req_id, None)
        super().finish(req_ids)

    def mask_early(
        self, output: GrammarOutput | None, logits: torch.Tensor, req_ids: list[str]
    ) -> None:
        """Mask those requests in place that need no more. Each has one row."""
        if output is None or not self._masked_early:
            return
        row_of = {req_id: row for row, req_id in enumerate(req_ids)}
        given = output.structured_output_request_ids, output.grammar_bitmask
        masks = {
            row_of[req_id]: bitmask.tobytes()
            for req_id, bitmask in zip(*given, strict=True)
            if req_id in self._masked_early
        }
        if masks:
            apply_masks(logits, list(masks), list(masks.values()))

    def take_masks(self, output: GrammarOutput | None) -> GrammarOutput | None:
        """The core's masks without this stage's, or None if that leaves none.

        Applied here, a spec's mask has its place in the list, and raw logprobs do not
        show it.
        """
        for req_id, stand_in in self._stand_ins.items():
            core = self._from_core.get(req_id)
            stand_in.bits = b"" if core is None else core[0].tobytes()
        if output is None or not self._masked_by_core:
            return output
        req_ids, bitmask = output.structured_output_request_ids, output.grammar_bitmask
        others = [
            index
            for index, req_id in enumerate(req_ids)
            if req_id not in self._masked_by_core
        ]
        if len(others) in (0, len(req_ids)):
            return output if others else None
        blocks = bitmask.reshape(len(req_ids), -1, bitmask.shape[1])
        rest = blocks[others].reshape(-1, bitmask.shape[1])
        return GrammarOutput([req_ids[index] for index in others], rest)

    def _after_all_bans(self, logits: torch.Tensor, ctx: LogitsContext) -> None:
        req_ids = {
            slot: sequence.req_id
            for slot in (ctx.idx_mapping_np.tolist() if self._min_tokens else ())
            if isinstance(sequence := self._slots.get(slot), MaskedSequence)
            and sequence.req_id in self._min_tokens
        }
        if req_ids:
            bans = {slot: self._min_tokens[req_id] for slot, req_id in req_ids.items()}
            try:
                apply_by_slot(bans, logits, ctx)
            except Exception as e:  # No memory is left for it.
                for req_id in req_ids.values():
                    self._fail(req_id, as_failure(None, e))

    def _to_build(self, request: NewRequestData) -> Sequence[object]:
        in_core = (request.spec_placement or Placement()).in_core
        entries = enumerate(super()._to_build(request))
        return [entry for position, entry in entries if position not in in_core]

    def _new_chain(self, request: NewRequestData, sequence: ChainedSequence) -> Chain:
        placement = request.spec_placement or Placement()
        core_mask = _CoreMask()
        if placement.in_core:
            self._stand_ins[request.req_id] = core_mask
        chain = Chain(
            self._registry_for(sequence.params),
            sequence.params.logits_processors or (),
            dict.fromkeys(placement.in_core, core_mask),
            sequence.seed,
        )
        if for_answer := placement.after_reasoning - {*placement.in_core}:
            kwargs = msgspec.msgpack.decode(placement.parser_kwargs)
            reasoner = self._reasoners.new(kwargs, sequence.params)
            reasoning = SequenceReasoning(reasoner, sequence.prompt)
            size = self._registry.vocabulary.size
            for position in for_answer:
                label, step = chain.steps[position]
                chain.steps[position] = label, for_the_answer(step, reasoning, size)
        if min_tokens := self._min_tokens.get(request.req_id):
            min_tokens.add_to(chain, sequence.params.logits_processors or ())
        return chain


def _suits_early_mask(params: SamplingParams, placement: Placement) -> bool:
    """Whether the core's mask is all that the request needs, and the result is the same
    if it comes before the sampler, where the runner applies a grammar's."""
    return (
        len(placement.in_core) == len(params.logits_processors or ())
        and params.num_logprobs is None
        and not (params.logit_bias or can_ban(params))
    )
