# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs logits processors as a worker does, without an engine or a model.

```python
tester = ProcessorTester(tokenizer, allowed=["my_processors:StopAfter"])
spec = {"name": "my_processors:StopAfter", "args": {"text": ".", "times": 2}}
assert tester.generate([spec], prefer="One. Two. Three.").text == "One. Two."
```
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm.constraints.vocabulary import Vocabulary
from vllm.constraints.waiting import run_check

from .admission import Admission
from .registry import Registry
from .runtime.chain import Job, ProcessorFailure
from .runtime.on_lists import WholeChain, run_whole_chains
from .runtime.randomness import Seed

__all__ = ["Generated", "ProcessorFailure", "ProcessorTester"]

Tokens = str | Sequence[int]
"""Text, which is encoded without special tokens, or token ids."""

_PREFERENCE = 100.0


@dataclass(frozen=True)
class Generated:
    token_ids: list[int]
    """The generated ids, with the EOS token if one came."""
    text: str
    finish_reason: str
    """`stop` after an EOS token, else `length`."""


class ProcessorTester:
    """Runs processors as an engine with this tokenizer and `allowed` list would.

    The tokenizer is one of transformers.

    `vocab_size` is the width of the logits. Ids past the tokenizer are masked, as
    padding is. The methods take what `SamplingParams(logits_processors=...)` takes.
    They raise `LogitsSpecError` where an engine would refuse the request, and
    `ProcessorFailure`, whose `trace` has the traceback, where it would fail it.
    """

    def __init__(
        self,
        tokenizer: Any,
        allowed: Iterable[str] = (),
        vocab_size: int | None = None,
        device: str = "cpu",
    ) -> None:
        self._tokenizer, self._device = tokenizer, device
        self._size = vocab_size or len(tokenizer)
        self._padding = range(min(len(tokenizer), self._size), self._size)
        vocabulary = Vocabulary(self._size, lambda: tokenizer, masked_ids=self._padding)
        self._registry = Registry(vocabulary, allowed)
        self._admission = Admission(
            self._registry, "(testing)", crosses_processes=False, allow_pickle=False
        )

    def generate(
        self,
        processors: Sequence[object],
        prompt: Tokens = (),
        prefer: Tokens = (),
        max_tokens: int = 64,
        seed: int = 0,
    ) -> Generated:
        """Generate one sequence, taking the highest of random scores at each step.

        The next token of `prefer` scores highest, so it comes unless a processor
        objects. `seed` decides those scores, and is the sequence's seed.
        """
        job, preferred = self._start(processors, prompt, seed), self._ids(prefer)
        random = torch.Generator().manual_seed(seed)
        reason = "length"
        while len(job.output) < max_tokens and reason == "length":
            scores = torch.randn(self._size, generator=random)
            scores[preferred[len(job.output) :][:1]] = _PREFERENCE
            job.output.append(int(self._step(job, scores).argmax()))
            if job.output[-1] == self._tokenizer.eos_token_id:
                reason = "stop"
        text = self._spelled(job.output).decode(errors="replace")
        return Generated(job.output, text, reason)

    def logits_after(
        self,
        processors: Sequence[object],
        output: Tokens = (),
        prompt: Tokens = (),
        logits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """What the processors make of `logits`, zeros by default, after that output.

        They are called for each earlier token first, as in an engine.
        """
        job = self._start(processors, prompt)
        scores = torch.zeros(self._size) if logits is None else logits
        for token_id in self._ids(output):
            self._step(job, scores)
            job.output.append(token_id)
        return self._step(job, scores)

    def allows(
        self, processors: Sequence[object], output: Tokens, prompt: Tokens = ()
    ) -> bool:
        """Whether the processors let that output be generated, and end after it."""
        job = self._start(processors, prompt)
        for token_id in [*self._ids(output), self._tokenizer.eos_token_id]:
            scores = self._step(job, torch.zeros(self._size))
            # Beside a forced token, no other can be sampled.
            if not scores.softmax(0)[token_id] > 0:
                return False
            job.output.append(token_id)
        return True

    def _start(
        self, processors: Sequence[object], prompt: Tokens, seed: int = 0
    ) -> Job:
        check = self._admission.check(processors, set(self._padding), has_core=True)
        admitted, ids = run_check(check), self._encoded(prompt)
        chain = WholeChain(self._registry, admitted, Seed(seed, True), len(ids))
        return Job(0, chain, ids, [])

    def _step(self, job: Job, scores: torch.Tensor) -> torch.Tensor:
        logits = scores.to(self._device, torch.float32, copy=True)[None]
        logits[0, self._padding.start :] = -torch.inf
        if failures := run_whole_chains([job], logits):
            raise failures[0]
        return logits[0]

    def _spelled(self, ids: Sequence[int]) -> bytes:
        return b"".join(self._registry.vocabulary.table.texts[i] for i in ids)

    def _ids(self, output: Tokens) -> list[int]:
        """The ids of an output, without the space that some tokenizers put first.

        An output goes on from a prompt, so its first token is spelled anew if it has
        that space.
        """
        ids = self._encoded(output)
        if not isinstance(output, str) or self._spelled(ids) != f" {output}".encode():
            return ids
        texts, rest = self._registry.vocabulary.table.texts, self._spelled(ids[:1])[1:]
        start = []
        while rest:
            fitting = (
                i for i, text in enumerate(texts) if text and rest.startswith(text)
            )
            start.append(max(fitting, key=lambda i: (len(texts[i]), i)))
            rest = rest[len(texts[start[-1]]) :]
        return start + ids[1:]

    def _encoded(self, tokens: Tokens) -> list[int]:
        if isinstance(tokens, str):
            return list(self._tokenizer.encode(tokens, add_special_tokens=False))
        return list(tokens)
