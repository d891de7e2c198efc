# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`no_repeat_ngram`."""

import torch

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.vocabulary import Vocabulary

from ..batched import Batch, BatchedProcessor
from ..ranges import LONGEST
from ..run_hashes import prefix_hashes, weight
from . import Builtin


class NoRepeatNgram(BatchedProcessor):
    """No `size` tokens in a row occur twice among the last `window` tokens.

    Those are the output's, unless `include_prompt` is set.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        /,
        size: int,
        window: int | None = None,
        include_prompt: bool = False,
    ) -> None:
        if type(size) is not int or size < 1:
            raise LogitsSpecError(f"size must be a positive integer, got {size!r:.40}")
        if window is not None and (type(window) is not int or window < size):
            raise LogitsSpecError(
                f"window must be an integer of at least size, got {window!r:.40}"
            )
        if not isinstance(include_prompt, bool):
            raise LogitsSpecError("include_prompt must be true or false")
        self.stem = min(size - 1, LONGEST)
        """How many tokens of an n-gram come before its last."""
        self.stem_weight = weight(self.stem)
        self.window = min(window or LONGEST, LONGEST)
        self.include_prompt = include_prompt

    @classmethod
    def process(cls, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        count = min(batch.max_length, max(p.window for p in batch.processors))
        with_prompt = batch.column("include_prompt", torch.bool)
        known = torch.where(with_prompt, batch.lengths, batch.output_lengths)
        first = count - known.minimum(batch.column("window", torch.int64))

        tokens = batch.last_tokens(count)
        prefixes = prefix_hashes(tokens)
        ends = torch.arange(count + 1, device=batch.device)
        starts = ends - batch.column("stem", torch.int64)
        before = prefixes.gather(1, starts.clamp(min=0))
        stems = prefixes.sub_(before.mul_(batch.column("stem_weight", torch.int64)))

        ids = tokens.clamp(0, logits.shape[1] - 1)
        repeats = (stems[:, :-1] == stems[:, -1:]) & (starts[:, :-1] >= first)
        ceilings = torch.where(repeats & (ids == tokens), -torch.inf, torch.inf)
        return logits.scatter_reduce_(1, ids, ceilings.to(logits.dtype), "amin")


BUILTINS = {"no_repeat_ngram": Builtin(NoRepeatNgram, "ban")}
