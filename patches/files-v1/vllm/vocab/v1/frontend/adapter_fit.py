# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Refuses an adapter whose shapes alone show that it needs other engine options."""

import torch

from vllm.config import VllmConfig
from vllm.vocab.own_rows.needs import find_needs, require
from vllm.vocab.own_rows.saved import read_folder_tables
from vllm.vocab.tensors import Shapes, VocabRowsError
from vllm.vocab.v1.config.adapter_room import find_offer, served_tables


def fit_adapter(vllm_config: VllmConfig, folder: str, shapes: Shapes) -> set[int]:
    """The ids that the adapter has new rows for, as far as its shapes show.

    Raises `VocabRowsError` with the options that it lacks, if those show that too. Only
    the workers can tell how many rows of a whole tensor differ from the model's.
    """
    lora = vllm_config.lora_config
    assert lora is not None
    tensors = {
        name: torch.empty(shape, device="meta") for name, shape in shapes.items()
    }
    try:
        tables = served_tables(read_folder_tables(folder, tensors), lora)
    except VocabRowsError:
        raise
    except Exception:  # Loading the adapter reports that.
        return set()
    if vllm_config.model_config.runner_type != "generate":
        tables.pop("head", None)
    offer = find_offer(vllm_config, lora)
    if not all(need.is_met for need in find_needs(tables, {}, offer)):
        require(find_needs(tables, None, offer))
    ids = {i for saved in tables.values() for i in saved.token_ids}
    for table, saved in tables.items():
        size = len(saved.weight.tensor) if saved.weight else 0
        if size != offer.rows or (table == "head" and saved.is_trained):
            ids.update(range(offer.used, size))
    return ids
