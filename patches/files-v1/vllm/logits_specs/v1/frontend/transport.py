# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Sends a request's specs to an engine core once, however many sequences it has.

In place of the list, each sequence carries the request's key. The first to go to an
engine also has each spec's JSON. Both ends remember the same few requests, since they
see the messages in the same order.
"""

import copy
from collections import defaultdict
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from vllm.exceptions import RetryableRequestError
from vllm.logits_specs.admitted import Admitted, CheckedSpec, checked_spec
from vllm.v1.engine import EngineCoreRequest

_Message = TypeVar("_Message")
_Recent = defaultdict[object, LRUCache[bytes, list[Any]]]
"""For each peer, the processors of the latest requests that were sent, by key."""


def _recent_requests() -> _Recent:
    return defaultdict(lambda: LRUCache(8))


_sent_by: WeakKeyDictionary[object, _Recent] = WeakKeyDictionary()


def pack_specs(message: _Message, client: object, engine: object = None) -> _Message:
    """The message with its specs packed, for `client` to send to `engine`.

    The client must send it before any other message.
    """
    if not isinstance(message, EngineCoreRequest) or message.sampling_params is None:
        return message
    admitted = message.sampling_params.logits_processors
    if not isinstance(admitted, Admitted):
        return message
    sent = _sent_by.setdefault(client, _recent_requests())[engine]
    entries = []
    if sent.get(admitted.key) is None:
        sent[admitted.key] = []
        entries = [e.text if isinstance(e, CheckedSpec) else e for e in admitted]
    packed = copy.copy(message)
    packed.sampling_params = copy.copy(message.sampling_params)
    packed.sampling_params.logits_processors = [admitted.key, *entries]
    return packed


class SpecReceiver:
    """Restores in the engine core what `pack_specs` has packed.

    Only the thread that takes requests in may call it.
    """

    def __init__(self) -> None:
        self._received = _recent_requests()

    def unpack(self, processors: list[Any], client_index: int) -> list[Any]:
        """A request's processors as they were admitted; unchanged if never packed."""
        key, *entries = processors
        if not isinstance(key, bytes):
            return processors
        received = self._received[client_index]
        if entries:
            specs = (checked_spec(e) if isinstance(e, bytes) else e for e in entries)
            received[key] = Admitted(specs, key)
        if key not in received:
            raise RetryableRequestError(
                "The sequence that carried this request's logits_processors has failed."
            )
        return received[key]
