# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A request's processors after admission, in a form that its sequences share."""

import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from .runtime.live import LiveProcessor


class CheckedSpec(dict[str, Any]):
    """A checked spec as a dict, which must not change.

    A process holds each distinct spec only once.
    """

    def __init__(self, text: bytes) -> None:
        self.text = text
        """Its JSON on one line, and then what its checker has prepared."""
        self.json, _, self.prepared = text.partition(b"\n")
        super().__init__(json.loads(self.json))
        self.built: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        """By registry, an unused built-in processor, which sequences get copies of."""

    @cached_property
    def notes(self) -> dict[str, Any]:
        """What `Preparer` has found for a user's factory: `is_batched` and `data`."""
        return json.loads(self.prepared) if self.prepared else {}

    def with_prepared(self, data: bytes) -> "CheckedSpec":
        """The same spec, which takes this data to the processes that build it."""
        return checked_spec(b"%b\n%b" % (self.json, data)) if data else self

    def __reduce__(self) -> tuple[Callable[[bytes], "CheckedSpec"], tuple[bytes]]:
        return checked_spec, (self.text,)


_in_use: WeakValueDictionary[bytes, CheckedSpec] = WeakValueDictionary()
_recent: deque[CheckedSpec] = deque(maxlen=8)
"""Keeps the latest specs alive in a worker, from one sequence to the next."""


def checked_spec(text: bytes) -> CheckedSpec:
    """The spec with this text, which is parsed only if the process lacks it."""
    if (spec := _in_use.get(text)) is None:
        _in_use[text] = spec = CheckedSpec(text)
        _recent.append(spec)
    return spec


class Admitted(list[CheckedSpec | LiveProcessor]):
    """One request's admitted processors, which need no second check."""

    def __init__(
        self,
        entries: Iterable[CheckedSpec | LiveProcessor] = (),
        key: bytes = b"",
        model_name: str = "",
    ) -> None:
        super().__init__(entries)
        self.key = key or uuid.uuid4().bytes
        """The request's identity, the same for all its prompts and sequences."""
        self.model_name = model_name
        self.has_failed = False

    def __copy__(self) -> "Admitted":
        """This same list: a copy of a request's options is still that request."""
        return self

    def __deepcopy__(self, memo: object) -> "Admitted":
        return self
