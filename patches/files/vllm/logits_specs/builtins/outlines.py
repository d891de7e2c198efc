# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `outlines` processor."""

import functools
import importlib.metadata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm.constraints.masks.bitmask import apply_mask, cdiv

from ..constrained import ConstraintChecker
from ..regex_or_schema import RegexOrSchema
from . import Builtin

if TYPE_CHECKING:
    from outlines_core import Index


class Outlines(RegexOrSchema["Index"]):
    """outlines' own processor where 1.0 or newer is installed, else its engine."""

    library = "outlines"

    def start(self, compiled: "Index") -> None:
        from outlines_core import Guide

        self._guide = self._processor = None
        self._last_id = self.vocabulary.table.eos_ids[0]
        if _has_outlines_1():
            # Optional, and so the type checker may know neither it nor `set_stance`.
            from outlines.backends import outlines_core as backend  # type: ignore[import-not-found, unused-ignore]

            self._processor = backend.OutlinesCoreLogitsProcessor(compiled, "torch")
        else:
            self._guide = Guide(compiled)

    def accept_token(self, token_id: int) -> None:
        self._last_id = token_id
        if self._guide is not None:
            self._guide.advance(token_id, return_tokens=False)

    def __call__(self, output_ids: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        self.accept_new_tokens(output_ids)
        if self._guide is not None:
            words = np.zeros(cdiv(self.vocabulary.size, 32), np.uint32)
            self._guide.write_mask_into(words.ctypes.data, len(words), words.itemsize)
            return apply_mask(logits, words.tobytes())
        assert self._processor is not None
        # It reads only the last id. Compiling its kernel would stall the batch.
        with torch.compiler.set_stance("force_eager"):  # type: ignore[attr-defined, unused-ignore]
            logits = self._processor(torch.tensor([self._last_id]), logits)
        self._last_id = self.vocabulary.table.eos_ids[0]
        return logits


@functools.cache
def _has_outlines_1() -> bool:
    found = importlib.metadata.distributions(name="outlines")
    return any(not outlines.version.startswith("0.") for outlines in found)


BUILTINS = {
    "outlines": Builtin(
        Outlines,
        "constraint",
        ConstraintChecker,
        library=("outlines_core", "outlines-core"),
    )
}
