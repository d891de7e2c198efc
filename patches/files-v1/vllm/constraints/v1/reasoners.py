# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds where a model's answer begins, with the engine's reasoning parser."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from cachetools import LRUCache

from vllm.config import VllmConfig
from vllm.constraints.compile.cache import MAX_COMPILED
from vllm.constraints.v1.config import PerTokenizer, make_vocabulary, recipe_of
from vllm.grammars.constraint import Constraint
from vllm.grammars.token_names import mentions
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.reasoning.gptoss_reasoning_parser import GptOssReasoningParser
from vllm.tokenizers import cached_tokenizer_from_config

_LONGEST_HEADER = 16
"""The most tokens from `<|channel|>` to `<|message|>` on the final channel."""


class HarmonyReasoner(GptOssReasoningParser):
    """Finds the start of gpt-oss's answer, which is the message on the final channel.

    vLLM's own parser for gpt-oss never waits for that, as `structured_outputs` is
    rewritten for that model.
    """

    @property
    def reasoning_end_str(self) -> str:
        return "<|message|>"

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        if not input_ids or input_ids[-1] != self.vocab.get(self.reasoning_end_str):
            return False
        first = max(0, len(input_ids) - _LONGEST_HEADER)
        ids = [input_ids[i] for i in range(first, len(input_ids))]
        tail = self.model_tokenizer.decode(ids, skip_special_tokens=False)
        _, found, header = tail.rpartition("<|channel|>")
        return bool(found) and header.lstrip().startswith("final")

    def is_reasoning_end_streaming(
        self, input_ids: Sequence[int], delta_ids: Iterable[int]
    ) -> bool:
        return self.is_reasoning_end(input_ids)


class Reasoners:
    """Makes each request's own instance of the engine's reasoning parser."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._vllm_config = vllm_config
        self._mentions: LRUCache[tuple[object, ...], bool] = LRUCache(MAX_COMPILED)
        self._of_adapters = PerTokenizer(partial(make_vocabulary, vllm_config))

    def new(self, kwargs: Mapping[str, Any], params: object) -> ReasoningParser:
        """A parser, given the request's `reasoning_parser_kwargs` and `params`."""
        return self._class(tokenizer=self.tokenizer_for(params), **kwargs)

    def tokenizer_for(self, params: object) -> Any:
        """The tokenizer of the request's adapter, or else the engine's."""
        if recipe := recipe_of(params):
            return self._of_adapters[recipe].engine_tokenizer
        return cached_tokenizer_from_config(self._vllm_config.model_config)

    def mentions_the_end(
        self, reasoner: ReasoningParser, constraint: Constraint
    ) -> bool:
        """Whether the constraint names the token that ends reasoning, by text or id."""
        text = reasoner.reasoning_end_str or ""
        ids = [reasoner.vocab[text]] if text in reasoner.vocab else []
        if (key := (constraint.key, text, *ids)) not in self._mentions:
            self._mentions[key] = mentions(constraint, text, ids)
        return self._mentions[key]

    @cached_property
    def _class(self) -> type[ReasoningParser]:
        config = self._vllm_config.structured_outputs_config
        if config.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(
                config.reasoning_parser_plugin
            )
        found = ReasoningParserManager.get_reasoning_parser(config.reasoning_parser)
        return HarmonyReasoner if found is GptOssReasoningParser else found


def will_reason(
    reasoner: ReasoningParser, prompt: Sequence[int], reasoning_ended: bool | None
) -> bool:
    """Whether the output begins as reasoning.

    `reasoning_ended` is what the route says of the prompt, if anything.
    """
    if reasoning_ended is None or isinstance(reasoner, HarmonyReasoner):
        return not reasoner.is_reasoning_end(prompt)
    return not reasoning_ended


class SequenceReasoning:
    """Follows one sequence in a worker, as `StructuredOutputManager` does."""

    def __init__(self, reasoner: ReasoningParser, prompt: Sequence[int]) -> None:
        self._reasoner = reasoner
        self._ids = list(prompt)
        self._prompt_len = len(prompt)
        self._answer_start: int | None = None

    @property
    def opening_ids(self) -> Collection[int]:
        """Tokens that end reasoning by being the answer's first."""
        return self._reasoner.implicit_reasoning_end_token_ids

    def answer_start(self, output_ids: Sequence[int]) -> int | None:
        """The index of the answer's first token, or None while the model reasons."""
        for index in range(len(self._ids) - self._prompt_len, len(output_ids)):
            if self._answer_start is not None:
                break
            self._ids.append(token_id := output_ids[index])
            if (end := self._reasoner.find_reasoning_end([token_id])) is None:
                if self._reasoner.is_reasoning_end_streaming(self._ids, [token_id]):
                    self._answer_start = index + 1
            elif end.offset == 0:
                self._answer_start = index if end.implicit else index + 1
        return self._answer_start
