# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The engine core's record of the adapters that every rank has."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm.containment.v1.adapter_digests import digest_of_ranks
from vllm.containment.v1.worker.adapter_loading import LoadReport, load_adapter
from vllm.lora.request import LoRARequest

if TYPE_CHECKING:
    from vllm.v1.executor import Executor

_MAX_REMEMBERED = 4096
_WHOLE = "-whole"


class LoadedAdapters:
    def __init__(self, executor: "Executor") -> None:
        self._executor = executor
        self.digests: dict[int, str] = {}
        """The digests of the adapters that all ranks are known to have, by id."""
        self._last_seen: dict[int, str] = {}

    def likely_digest(self, adapter: LoRARequest) -> str:
        """The adapter's last known digest, or "". Any thread may ask."""
        return self._last_seen.get(adapter.lora_int_id, "")

    def is_whole(self, adapter_id: int) -> bool:
        """Whether the adapter is known to replace the whole embedding or head."""
        return self.digests.get(adapter_id, "").endswith(_WHOLE)

    def load(self, adapter: LoRARequest, in_use: Iterable[int]) -> LoadReport | None:
        """Load the adapter on every rank. Returns a failed rank's report, or None.

        It waits for the steps in flight. A failed `load_inplace` leaves the old
        weights, if every rank still has them.
        """
        adapter_id = adapter.lora_int_id
        answers: list[list[LoadReport]] = self._executor.collective_rpc(
            load_adapter,  # type: ignore[arg-type]
            args=(adapter, sorted(in_use)),
        )
        reports = [report for answer in answers for report in answer]
        failures = [report for report in reports if report.cause is not None]

        held = set.intersection(*(report.held for report in reports))
        if 0 < len(failures) < len(reports):
            held.discard(adapter_id)
        for uneven in sorted(set.union(*(report.held for report in reports)) - held):
            self._executor.remove_lora(uneven)
        self.digests = {i: digest for i, digest in self.digests.items() if i in held}
        if failures:
            return failures[0]

        digest = digest_of_ranks({report.digest for report in reports})
        if any(report.is_whole for report in reports):
            digest += _WHOLE  # So its running requests are admitted anew if it changes.
        self.digests[adapter_id] = self._last_seen[adapter_id] = digest
        if len(self._last_seen) > _MAX_REMEMBERED:
            del self._last_seen[next(iter(self._last_seen))]
        return None
