# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles a structural tag. Its pieces go to the library `llguidance`."""

import json
from functools import cached_property
from typing import cast

from vllm.grammars.constraint import Constraint
from vllm.grammars.tags.markers import Markers

from ...tags.allowed import AllowedTokens
from ...tags.compiled import CompiledTag, markers_of
from ...tags.matcher import SharedTag
from ...tags.parts import PartsJob, RewrittenPart, rewrite
from ...tags.token_search import TokenSearch
from ..translation import TagTranslation
from . import Library
from .llguidance import LLGuidance

_BYTES_PER_CHARACTER = 16


class Tags(Library):
    def prepare(self) -> None:
        import vllm.grammars.tags.arguments  # noqa: F401

        self._pieces.prepare()

    def try_out(self, job: PartsJob) -> bytes:
        return json.dumps([rewrite(part, self._pieces) for part in job.parts]).encode()

    def build(self, source: Constraint | TagTranslation) -> tuple[SharedTag, int]:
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
        return markers_of(self.table)

    @cached_property
    def _search(self) -> TokenSearch:
        return TokenSearch(self.table)


LIBRARY = Tags
