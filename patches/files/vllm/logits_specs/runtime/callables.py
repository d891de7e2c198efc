# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Calls a processor in whichever of the libraries' forms it has."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

import torch

from vllm.constraints.errors import LogitsSpecError

from ..batched import BatchedProcessor

Processor = Callable[..., object]
"""A logits processor in any form that `as_step` knows. Its result is not trusted."""

Step = Callable[[list[int], list[int], torch.Tensor], object]
"""(prompt ids, output ids, logits of one sequence) -> logits."""

# Recognized by name, so that neither library is imported for it.
_BATCH_BASES = {
    ("transformers", "LogitsProcessor"),
    ("transformers", "LogitsProcessorList"),
    ("outlines", "OutlinesLogitsProcessor"),
}
_LIST = re.compile(r"\b(list|tuple|(mutable)?sequence|collection|iterable)\b", re.I)
_BATCH = re.compile(rf"tensor|array|{_LIST.pattern}\[[\w.]*{_LIST.pattern}", re.I)


def as_step(processor: object) -> Step:
    """The processor as a `Step`. Raises `LogitsSpecError` if it has no known form.

    Each processor gets lists of its own, so none can change another's history.
    """
    if isinstance(processor, BatchedProcessor):
        raise LogitsSpecError("a BatchedProcessor's factory must be its own class")
    if not callable(processor):
        raise LogitsSpecError(f"a processor must be callable, got {type(processor)}")
    if has_batch_base(processor):
        if any(map(_declares_lists, members := _members(processor))):
            return in_a_row([_as_step_among_batches(each) for each in members])
        return _as_step_among_batches(processor)
    if len(_required(_signature(processor))) == 2:
        annotation = _annotation_of_ids(processor)
        if "Tensor" in annotation and "list[" not in annotation.lower():
            return BatchOfOne(processor)
    return as_step_on_lists(processor)


def _as_step_among_batches(processor: Processor) -> Step:
    """The step for a processor that its library would call with batch tensors.

    The processor gets lists instead if its signature asks for them.
    """
    if _declares_lists(processor):
        return as_step_on_lists(processor)
    return BatchOfOne(processor)


def _members(processor: Any) -> list[Processor]:
    """What a `LogitsProcessorList` would call in turn; nothing for other processors."""
    if (
        getattr(processor.__call__, "__qualname__", "")
        != "LogitsProcessorList.__call__"
    ):
        return []
    return list(processor) if all(map(callable, processor)) else []


def in_a_row(steps: Sequence[Step]) -> Step:
    """The steps as one, so that a later one may undo an earlier one."""

    def run(prompt: list[int], output: list[int], logits: Any) -> object:
        for step in steps:
            logits = step(prompt, output, logits)
        return logits

    return run


def as_step_on_lists(processor: Processor) -> Step:
    """Like `as_step`, for a processor that takes its ids as lists."""
    signature = _signature(processor)
    required = _required(signature)
    if len(required) == 3:
        return _WithPrompt(processor)
    positional = [
        p for p in signature.parameters.values() if p.kind <= p.VAR_POSITIONAL
    ]
    if len(required) < 3 and (
        len(positional) >= 2 or any(p.kind == p.VAR_POSITIONAL for p in positional)
    ):
        return lambda prompt, output, logits: processor(list(output), logits)
    raise LogitsSpecError(
        "a processor must take (output_ids, logits) or (prompt_ids, output_ids, "
        f"logits), but this one takes {signature}"
    )


def has_batch_base(processor: Processor) -> bool:
    """Whether the processor derives from a library class that takes batch tensors."""
    bases = {(c.__module__.split(".")[0], c.__name__) for c in type(processor).__mro__}
    return bool(bases & _BATCH_BASES)


def _signature(processor: Processor) -> inspect.Signature:
    if isinstance(processor, torch.nn.Module):
        return inspect.signature(processor.forward)
    return inspect.signature(processor)


def _required(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [
        p
        for p in signature.parameters.values()
        if p.kind < p.VAR_POSITIONAL and p.default is p.empty
    ]


def _declares_lists(processor: Processor) -> bool:
    """Whether the processor's signature asks for one sequence's ids, not a batch."""
    required = _required(_signature(processor))
    if len(required) == 3:
        return True
    if not (annotation := _annotation_of_ids(processor)):
        return bool(required) and required[0].name == "output_ids"
    return bool(_LIST.search(annotation)) and not _BATCH.search(annotation)


def _annotation_of_ids(processor: Processor) -> str:
    """The first parameter's type as text, with aliases resolved; empty for none."""
    first = next(iter(_signature(processor).parameters.values()), None)
    if first is None or first.annotation is first.empty:
        return ""
    annotation = first.annotation
    if isinstance(annotation, str):
        # Alone, as the other parameters' types may exist only for a type checker.
        alone = SimpleNamespace(__annotations__={"ids": annotation})
        with suppress(Exception):
            annotation = get_type_hints(alone, _globals_of(processor))["ids"]
    for inner in ("__value__", "__supertype__"):  # Of `type X = ...` and `NewType`.
        annotation = getattr(annotation, inner, annotation)
    return str(annotation)


def _globals_of(processor: Any) -> dict[str, Any]:
    """The global names that the processor's annotations may use."""
    while isinstance(processor, partial):
        processor = processor.func
    if isinstance(processor, torch.nn.Module):
        processor = processor.forward
    elif not inspect.isroutine(processor):
        processor = processor.__call__
    return getattr(inspect.unwrap(processor), "__globals__", {})


class _WithPrompt:
    """Calls a processor as logits-processor-zoo does: prompt, output and logits."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._prompt: list[int] | None = None

    def __call__(
        self, prompt: list[int], output: list[int], logits: torch.Tensor
    ) -> object:
        if self._prompt is None:
            self._prompt = list(prompt)
        return self._processor(self._prompt, list(output), logits)


class BatchOfOne:
    """Calls a processor as transformers does: with batch tensors, prompt included."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._ids: torch.Tensor | None = None

    def __call__(
        self, prompt: list[int], output: list[int], logits: torch.Tensor
    ) -> object:
        if self._ids is None:
            self._ids = torch.tensor([prompt], dtype=torch.int64, device=logits.device)
        new = self._ids.new_tensor([output[self._ids.shape[1] - len(prompt) :]])
        self._ids = torch.cat([self._ids, new], dim=1)
        result = self._processor(self._ids.clone(), logits[None])
        if isinstance(result, torch.Tensor) and result.shape == (1, len(logits)):
            return result[0]
        return result
