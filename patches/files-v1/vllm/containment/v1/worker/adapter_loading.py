# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Loads an adapter between two steps, and tells the engine core what came of it."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

import torch

from vllm.containment.v1.adapter_digests import (
    digest_of_files,
    digest_of_ranks,
    digest_of_tensors,
    saved_files,
)
from vllm.containment.v1.frontend.error_causes import describe
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger(__name__)

_digests: "WeakKeyDictionary[LoRAModel, str]" = WeakKeyDictionary()
_whole_somewhere: "WeakSet[LoRAModel]" = WeakSet()
"""Under an external launcher, the adapters that take a whole slot on any rank."""


@dataclasses.dataclass
class LoadReport:
    """One rank's result of loading an adapter."""

    held: set[int] = dataclasses.field(default_factory=set)
    """The ids of all adapters that the rank has now."""
    digest: str = ""
    """The digest of the adapter's weights; empty if there is a `cause`."""
    cause: str | None = None
    """Why the adapter could not be loaded."""
    is_out_of_memory: bool = False
    is_whole: bool = False
    """Whether it takes one of the slots of `max_lora_whole_embeddings`."""


def load_adapter(
    worker: "Worker", adapter: LoRARequest, in_use: Iterable[int]
) -> list[LoadReport]:
    """Load the adapter on this rank, and return a list with the rank's report.

    The list has all ranks' reports if each rank has an engine core of its own.

    It does not raise, since an executor would then drop the other ranks' answers. To
    make room, an adapter that is `in_use` is evicted last.
    """
    manager = worker.model_runner.lora_manager._adapter_manager
    for adapter_id in in_use:
        manager.get_adapter(adapter_id)
    before = manager.get_adapter(adapter.lora_int_id)
    must_read = before is None or adapter.load_inplace

    report = LoadReport()
    try:
        model = _read(worker, manager, adapter) if must_read else before
        assert model is not None
        if model not in _digests:
            _digests[model] = digest_of_tensors(model)
        report.digest = _digests[model]
        own_rows = getattr(model, "own_rows", {})
        report.is_whole = any(rows.is_whole for rows in own_rows.values())
    except Exception as e:
        logger.exception("Cannot load the adapter %r.", adapter.lora_name)
        if manager.get_adapter(adapter.lora_int_id) is not before:
            manager.remove_adapter(adapter.lora_int_id)  # It is only half there.
        report.cause = describe(e)
        report.is_out_of_memory = isinstance(e, MemoryError | torch.OutOfMemoryError)
    report.held = set(manager.list_adapters())

    backend = worker.vllm_config.parallel_config.distributed_executor_backend
    if backend != "external_launcher":
        return [report]
    if not must_read:
        report.is_whole = model in _whole_somewhere
        return [report]
    reports = _of_all_ranks(report)
    if report.cause is None and model is not None:
        _digests[model] = digest_of_ranks({each.digest for each in reports})
        if any(each.is_whole for each in reports):
            _whole_somewhere.add(model)
    return reports


def _read(
    worker: "Worker", manager: "LoRAModelManager", adapter: LoRARequest
) -> "LoRAModel":
    """Load the adapter anew, and return it.

    Its files give its digest, unless they changed while it was loaded.
    """
    from vllm.lora.utils import get_adapter_absolute_path  # A slow import.

    folder, files = "", []
    # A trainer's subclass brings tensors of its own.
    if type(adapter) is LoRARequest:
        with contextlib.suppress(Exception):  # The loader says what is wrong.
            folder = get_adapter_absolute_path(adapter.lora_path)
            files = saved_files(folder)
    worker.add_lora(adapter)
    model = manager.get_adapter(adapter.lora_int_id)
    assert model is not None
    if files:
        with contextlib.suppress(OSError):
            digest = digest_of_files(files)
            if files == saved_files(folder):
                _digests[model] = digest + ("-3d" if adapter.is_3d_lora_weight else "")
    return model


def _of_all_ranks(own: LoadReport) -> list[LoadReport]:
    reports = [own]
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            by_rank = [reports] * group.world_size
            torch.distributed.all_gather_object(by_rank, reports, group=group.cpu_group)
            reports = [report for each in by_rank for report in each]
    return reports
