# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Calls a processor in whichever of the libraries' forms it has."""

import inspect
from collections.abc import Callable

import torch

from ..spec import LogitsSpecError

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


def as_step(processor: object) -> Step:
    """The processor as a `Step`. Raises `LogitsSpecError` if it has no known form.

    Each processor gets lists of its own, so none can change another's history.
    """
    if not callable(processor):
        raise LogitsSpecError(f"a processor must be callable, got {type(processor)}")
    required = _required(_signature(processor))
    if has_batch_base(processor) or (len(required) == 2 and _is_tensor(required[0])):
        return BatchOfOne(processor)
    return as_step_on_lists(processor)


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
    """Whether it derives from a library's class whose ids are a batch's tensor."""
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


def _is_tensor(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation)
    return "Tensor" in annotation and "list[" not in annotation.lower()


class _WithPrompt:
    """logits-processor-zoo's form: the prompt, the output and the logits."""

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
    """transformers' form: tensors with a batch dimension, the prompt included."""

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
