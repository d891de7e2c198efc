# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles a regex or a schema to an index of outlines-core."""

import pickle
from functools import cached_property
from typing import TYPE_CHECKING

from vllm.grammars.constraint import Constraint

from .third_party import ThirdPartyLibrary

if TYPE_CHECKING:
    import outlines_core

_BYTES_PER_PICKLED_BYTE = 6


class OutlinesCore(ThirdPartyLibrary):
    def prepare(self) -> None:
        _ = self._vocabulary

    def build(self, constraint: Constraint) -> tuple["outlines_core.Index", int]:
        index = self._index(constraint)
        return index, _BYTES_PER_PICKLED_BYTE * len(pickle.dumps(index))

    def try_out(self, job: Constraint) -> bytes:
        self._index(job)
        return b""

    def _index(self, constraint: Constraint) -> "outlines_core.Index":
        from outlines_core import Index, json_schema

        text = constraint.text
        if constraint.kind == "json_schema":
            text = json_schema.build_regex_from_schema(text)
        return Index(text, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> "outlines_core.Vocabulary":
        from outlines_core import Vocabulary

        ids_of: dict[bytes, list[int]] = {}
        for i, text in enumerate(self.table.texts):
            if text:
                ids_of.setdefault(text, []).append(i)
        return Vocabulary(self.table.eos_ids[0], ids_of)


LIBRARY = OutlinesCore
