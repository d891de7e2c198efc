# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps an adapter's LoRA weights from being dropped silently."""

from typing import TYPE_CHECKING

from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.vocab.own_rows.saved import table_of
from vllm.vocab.v1.config.adapter_room import is_vocab_module, lacking_options

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager

logger = init_logger(__name__)

_TO_IGNORE = (
    "To serve it without them, name the other modules in --lora-target-modules."
)


def check_all_are_used(manager: "LoRAModelManager", adapter: "LoRAModel") -> None:
    """Raise `ValueError` if trained weights of the adapter would have no effect.

    It only warns if the operator has left their modules out, or if some layers take
    the adapter's weights while others may be missing by design.
    """
    names = [*manager.modules]
    names += [name for parts in manager.packed_modules.values() for name in parts]
    used = {id(manager._get_lora_layer_weights(adapter, name)) for name in names}
    unused = [
        name
        for name, weights in adapter.loras.items()
        if id(weights) not in used
        and ".experts" not in name  # Upstream checks their formats.
        and weights.lora_b is not None
        and weights.lora_b.any()
    ]
    if manager.lora_config.target_modules is None:
        unused = _without_encoders(manager, _without_tables(manager, unused))
    if not unused or get_pp_group().world_size > 1:  # Other stages have other layers.
        return
    if manager.lora_config.target_modules is None and len(unused) == len(adapter.loras):
        raise ValueError(
            f"The model has no layer for any of the adapter's weights, such as "
            f"{unused[0]}. Serve it with the model that it was trained on."
        )
    logger.warning(
        "The adapter's weights for %d modules are not applied, such as %s: the model "
        "lacks them, or --lora-target-modules leaves them out.",
        len(unused),
        unused[0],
    )


def _without_tables(manager: "LoRAModelManager", unused: list[str]) -> list[str]:
    """Those outside the embedding and the head. Raises if no option would help one."""
    stage = get_pp_group()
    is_run = {
        "embedding": stage.is_first_rank,
        "head": stage.is_last_rank and not manager.is_pooling_model,
    }
    lacks = lacking_options(manager.lora_config)  # The rules for rows report these.
    for name in filter(is_vocab_module, unused):
        if is_run[table := table_of(name)] and table not in lacks:
            raise ValueError(
                f"The adapter has weights for {name}, but this model's {table} takes "
                f"no LoRA. Merge the adapter into the model. {_TO_IGNORE}"
            )
    return [name for name in unused if not is_vocab_module(name)]


def _without_encoders(manager: "LoRAModelManager", unused: list[str]) -> list[str]:
    """Those outside a multimodal model's encoders. Raises if one is in use."""
    if not manager.supports_mm or manager.supports_tower_connector_lora:
        return unused
    mapping, layers = manager.mm_mapping, dict(manager.model.named_modules())
    prefixes = (*mapping.tower_model, *mapping.connector)
    missing = tuple(n for n, m in layers.items() if isinstance(m, StageMissingLayer))
    for name in unused:
        if name.startswith(prefixes) and not name.startswith(missing):
            remedy = "which cannot be adapted. Merge the adapter into the model."
            if manager.model.supports_tower_connector_lora:
                remedy = "which needs --enable-tower-connector-lora."
            raise ValueError(
                f"The adapter has weights for {name}, in an encoder, {remedy} "
                f"{_TO_IGNORE}"
            )
    return [name for name in unused if not name.startswith(prefixes)]
