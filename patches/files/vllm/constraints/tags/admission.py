# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Admits a structural tag, after a trial of only those of its parts that are new."""

import json
import threading
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache

from vllm.grammars.constraint import Constraint
from vllm.grammars.tags.envelope import row
from vllm.grammars.tags.markers import Markers
from vllm.grammars.tags.reader import read_tag
from vllm.limits.settings import Limit

from ..admission import ConstraintAdmission
from ..errors import LogitsSpecError, shorten
from ..trials.lanes import MAX_REMEMBERED_BYTES, too_slow
from ..waiting import Check
from .compiled import markers_of
from .parts import PartsJob, RewrittenPart, key_of


class _Known(NamedTuple):
    text: str
    """The `RewrittenPart` as JSON."""
    seconds: float


class AdmittedTag(NamedTuple):
    translation: bytes
    """The data of a `TagTranslation`."""
    refusals: list[str]
    """Why new best-effort schemas in it are not enforced."""


class TagAdmission:
    """One front end's. It is thread-safe."""

    def __init__(self, trials: ConstraintAdmission) -> None:
        self._trials = trials
        self._known: LRUCache[bytes, _Known] = LRUCache(
            MAX_REMEMBERED_BYTES,
            getsizeof=lambda known: min(len(known.text) + 512, MAX_REMEMBERED_BYTES),
        )
        self._lock = threading.Lock()

    def admit(self, tag: Constraint, limit: Limit, source: str) -> Check[AdmittedTag]:
        """A check that raises `LogitsSpecError` or `Overloaded`."""
        markers = self._markers
        try:
            parts = read_tag(tag, markers, lambda part, site: row()).parts
        except ValueError as e:
            cause = shorten(str(e))
            raise LogitsSpecError(f"cannot compile the {tag.kind}: {cause}") from None
        keys, refusals = list(map(key_of, parts)), []
        with self._lock:
            known = {key: each for key in keys if (each := self._known.get(key))}
        if new := {k: p for k, p in zip(keys, parts, strict=True) if k not in known}:
            job = PartsJob(list(new.values()))
            answer = yield from self._trials.admit(job, limit, source)
            for key, fields in zip(new, json.loads(answer.result), strict=True):
                part = RewrittenPart(*fields)
                known[key] = _Known(json.dumps(fields), part.seconds)
                refusals += [part.refusal] if part.refusal else []
            with self._lock:
                self._known.update((key, known[key]) for key in new)
        else:
            self._trials.count_query(source, is_hit=True)
        # Known parts are charged too, as the core may compile them again.
        if sum(each.seconds for each in known.values()) > limit.value:
            raise too_slow(tag, limit)
        texts = ",".join(known[key].text for key in keys)
        return AdmittedTag(f"[{texts}]".encode(), refusals)

    @cached_property
    def _markers(self) -> Markers:
        return markers_of(self._trials.vocabulary.table)
