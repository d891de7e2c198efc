# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hands a stream its jumped tokens one by one, as if each had been sampled.

Several tool and reasoning parsers lose text when they get more than a token at once.
Outputs are split as they are taken, since those that wait for a slow reader are merged.
"""

import asyncio
import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from vllm.constraints.v1.options import logprobs_allow_jumps
from vllm.limits.v1.config.request_budget import TURN_SECONDS
from vllm.outputs import (
    CompletionOutput,
    PoolingRequestOutput,
    RequestOutput,
    SamplingMask,
)
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM


def splitting_jumps(
    queue: RequestOutputCollector, request: EngineCoreRequest, engine: "AsyncLLM"
) -> RequestOutputCollector:
    """The request's new `queue`, or another if it is a stream that may jump."""
    params = request.sampling_params
    is_constrained = params and (params.structured_outputs or params.logits_processors)
    if not (params and is_constrained and queue.aggregate):
        return queue
    config = engine.model_config
    if not config.jump_forward or not logprobs_allow_jumps(params, config):
        return queue
    return _TokenByToken(request, engine.output_processor)


class _TokenByToken(RequestOutputCollector):
    def __init__(self, request: EngineCoreRequest, outputs: OutputProcessor) -> None:
        super().__init__(RequestOutputKind.DELTA, request.request_id)
        params = request.sampling_params
        assert params is not None
        self._request = request
        self._tokenizer = outputs.tokenizer if params.detokenize else None
        if tokens := outputs.adapter_tokens:
            self._tokenizer = tokens.tokenizer_for(
                request.lora_request, self._tokenizer
            )
        self._interval = max(params.stream_interval or 1, outputs.stream_interval)
        self._sequences: dict[int, _Sequence] = {}
        self._parts: Iterator[RequestOutput] = iter(())
        self._turn_began = time.monotonic()

    def get_nowait(self) -> RequestOutput | None:
        """None also when it is other requests' turn, as a jump may be very long."""
        is_its_turn = time.monotonic() - self._turn_began < TURN_SECONDS
        return next(self._parts, None) if is_its_turn else None

    async def get(self) -> RequestOutput | PoolingRequestOutput:
        await asyncio.sleep(0)
        while (part := next(self._parts, None)) is None:
            whole = await super().get()
            assert isinstance(whole, RequestOutput)
            self._parts = self._split(whole)
        self._turn_began = time.monotonic()
        return part

    def _split(self, whole: RequestOutput) -> Iterator[RequestOutput]:
        """An output for each step that it would have taken without jumps."""
        steps = zip_longest(*map(self._split_completion, whole.outputs))
        step = next(steps, None)
        while step is not None:
            part = copy.copy(whole)
            part.outputs = [each for each in step if each is not None]
            step = next(steps, None)
            part.finished = whole.finished and step is None
            yield part
            # A stream has these once.
            whole.prompt_logprobs = None if whole.prompt_logprobs is None else []
            whole.prompt_token_id_logprobs = None

    def _split_completion(self, whole: CompletionOutput) -> Iterator[CompletionOutput]:
        if whole.index not in self._sequences:
            detokenizer = IncrementalDetokenizer.from_new_request(
                self._tokenizer, self._request
            )
            self._sequences[whole.index] = _Sequence(detokenizer, self._interval)
        return self._sequences[whole.index].split(whole)


class _Token(NamedTuple):
    """A token, as its place in the output that brought it."""

    source: CompletionOutput
    place: int
    is_jumped: bool


class _Sequence:
    """Decodes the tokens a second time, to learn where each one's text ends."""

    def __init__(self, detokenizer: IncrementalDetokenizer, interval: int) -> None:
        self._detokenizer = detokenizer
        self._interval = interval
        self._unsent: list[_Token] = []
        self._unsent_text = ""
        self._sum_of_logprobs = 0.0

    def split(self, whole: CompletionOutput) -> Iterator[CompletionOutput]:
        """The first token, then every `stream_interval` of them, and the end."""
        text, start = self._unsent_text + whole.text, 0
        jumped = set(whole.jumped_positions)
        for place, token_id in enumerate(whole.token_ids):
            self._unsent.append(_Token(whole, place, place in jumped))
            if whole.finished() and place == len(whole.token_ids) - 1:
                break
            if whole.logprobs:
                self._sum_of_logprobs += whole.logprobs[place][token_id].logprob
            self._detokenizer.update([token_id], stop_terminated=False)
            if (self._detokenizer.num_output_tokens() - 1) % self._interval == 0:
                due = self._detokenizer.get_next_output_text(finished=False, delta=True)
                end = start + len(due)
                total = None if whole.logprobs is None else self._sum_of_logprobs
                part = CompletionOutput(whole.index, "", [], total, whole.logprobs)
                yield self._with_unsent_tokens(part, text[start:end])
                start = end
        self._unsent_text = text[start:]
        if whole.finished():
            yield self._with_unsent_tokens(whole, self._unsent_text)

    def _with_unsent_tokens(
        self, like: CompletionOutput, text: str
    ) -> CompletionOutput:
        """A copy of `like` with that text, and the unsent tokens instead of its own."""
        tokens, self._unsent = self._unsent, []
        # Slices keep the container's type, which may be `FlatLogprobs`.
        logprobs = None if like.logprobs is None else like.logprobs[:0]
        masks = []
        for source, place, _ in tokens:
            if logprobs is not None and source.logprobs:
                logprobs.extend(source.logprobs[place : place + 1])  # type: ignore[arg-type]
            if source.sampling_mask is not None:
                masks.append(source.sampling_mask.token_ids[place])
        return replace(
            like,
            text=text,
            token_ids=[token.source.token_ids[token.place] for token in tokens],
            logprobs=logprobs,
            sampling_mask=SamplingMask(masks) if masks else None,
            jumped_positions=[i for i, token in enumerate(tokens) if token.is_jumped],
        )
