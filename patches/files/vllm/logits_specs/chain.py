# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One sequence's processors, run in order and kept within the rules."""

import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .admission import label
from .calling import Step, adapt
from .live import LiveProcessor
from .registry import Registry
from .spec import LogitsSpec, LogitsSpecError, shorten

# Beyond this a score means "certain" or "never", and scaling it would overflow.
_HUGE = 1e30


class ProcessorFailure(Exception):
    """Names the processor and the cause. Its request cannot go on."""


class Chain:
    def __init__(self, registry: Registry, processors: Sequence[Any]) -> None:
        self._steps: list[tuple[str, Step]] = []
        for position, entry in enumerate(processors):
            with _blaming(label(position, None)):
                if callable(entry):  # From a request that bypassed admission.
                    entry = LiveProcessor(entry, crosses_processes=False)
                if not isinstance(entry, LiveProcessor):
                    # Sequences of one request share the spec; factories may keep args.
                    entry = pickle.loads(pickle.dumps(LogitsSpec.from_value(entry)))
            who = label(position, entry.name)
            with _blaming(who):
                live = isinstance(entry, LiveProcessor)
                step = entry.new_step() if live else adapt(registry.build(entry))
                self._steps.append((who, step))

    def __len__(self) -> int:
        return len(self._steps)

    def run(
        self, prompt: list[int], output: list[int], logits: torch.Tensor
    ) -> list[torch.Tensor]:
        """Change one row of logits in place.

        Returns each processor's highest score, for `check`. They stay on the device,
        so that a whole batch needs one synchronization.
        """
        peaks = []
        for who, step in self._steps:
            masked = logits.isneginf()
            with _blaming(who):
                # On a copy: a processor may keep or reshape what it is given.
                result = step(prompt, output, logits.clone())
                if not isinstance(result, torch.Tensor):
                    raise LogitsSpecError(
                        f"returned {type(result)} instead of a tensor"
                    )
                if result.shape != logits.shape:
                    raise LogitsSpecError(
                        f"returned shape {tuple(result.shape)} "
                        f"instead of {tuple(logits.shape)}"
                    )
                logits.copy_(result.detach())
            logits.masked_fill_(masked, -math.inf).clamp_(max=_HUGE)
            peaks.append(logits.max())
        return peaks

    def check(self, peaks: Sequence[float]) -> None:
        for (who, _), peak in zip(self._steps, peaks, strict=True):
            if math.isnan(peak):
                raise ProcessorFailure(f"{who}: returned NaN")
            if peak <= -_HUGE:
                raise ProcessorFailure(
                    f"{who}: left no token to sample. Tokens that earlier processors, "
                    "vocab_limit or other options (such as min_tokens) mask stay masked"
                )


@contextmanager
def _blaming(who: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as e:  # Also sys.exit(), and the panics of Rust libraries.
        cause = str(e) if isinstance(e, LogitsSpecError) else f"{type(e).__name__}: {e}"
        printable = shorten(cause).encode(errors="replace").decode()
        raise ProcessorFailure(f"{who}: {printable}") from e
