# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles a structural tag. Its pieces go to the library `llguidance`.

What makes masks is imported late, as it needs torch, which a trial does not have.
"""

import json
from functools import cached_property
from typing import TYPE_CHECKING, cast

from vllm.grammars.constraint import Constraint
from vllm.grammars.tags.markers import Markers

from ...tags.parts import PartsJob, RewrittenPart, rewrite
from ..translation import TagTranslation
from . import Library
from .llguidance import LLGuidance

if TYPE_CHECKING:
    from ...tags.token_search import TokenSearch

_BYTES_PER_CHARACTER = 16


class Tags(Library):
    def prepare(self) -> None:
        import vllm.grammars.tags.arguments  # noqa: F401

        self._pieces.prepare()

    def try_out(self, job: PartsJob) -> bytes:
        return json.dumps([rewrite(part, self._pieces) for part in job.parts]).encode()

    def build(self, source: Constraint | TagTranslation) -> tuple[object, int]:
        from ...tags.allowed import AllowedTokens
        from ...tags.compiled import CompiledTag
        from ...tags.matcher import SharedTag

        self._pieces.prepare_masks()
        tag = source.tag if isinstance(source, TagTranslation) else source
        compiled = CompiledTag(tag, self._markers, self._search, self.compiler.compile)
        if isinstance(source, TagTranslation):
            data = source.data
        else:
            data = self.try_out(PartsJob(compiled.parts))
        compiled.load([RewrittenPart(*fields) for fields in json.loads(data)])
        allowed = AllowedTokens(compiled)
        size = _BYTES_PER_CHARACTER * len(tag.text) + len(data) + allowed.size
        return SharedTag(compiled, allowed), size

    @property
    def _pieces(self) -> LLGuidance:
        return cast(LLGuidance, self.compiler.library("llguidance"))

    @cached_property
    def _markers(self) -> Markers:
        from ...tags.compiled import markers_of

        return markers_of(self.table)

    @cached_property
    def _search(self) -> "TokenSearch":
        from ...tags.token_search import TokenSearch

        return TokenSearch(self.table)


LIBRARY = Tags
