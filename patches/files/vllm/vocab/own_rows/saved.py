# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What an adapter's file holds for the embedding and the head, as peft reads it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from vllm.vocab.tensors import VocabRowsError, is_head, is_vocab_tensor

Table = Literal["embedding", "head"]
TokenIndices = list[int] | dict[str, list[int]] | None
"""peft's `trainable_token_indices`: for the embedding, or for each named module."""

_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)"
    r"(?P<wrappers>(?:\.(?:token_adapter|base_layer|modules_to_save|original_module))*)"
    r"\.(?P<part>weight|bias|trainable_tokens_delta|lora_embedding_[AB]"
    r"|lora_[AB]\.weight)"
)


class Named(NamedTuple):
    name: str
    tensor: torch.Tensor

    def __str__(self) -> str:
        return f"{self.name} has shape {tuple(self.tensor.shape)}"


@dataclass
class SavedTable:
    """An adapter's tensors for the embedding, or for the head."""

    module: str
    weight: Named | None = None
    """All rows. peft also saves them unchanged, as after a resize."""
    bias: Named | None = None
    is_trained: bool = False
    """Whether `weight` is in `modules_to_save`."""
    token_rows: Named | None = None
    """The rows of `token_ids`, which replace those in `weight` or in the model."""
    token_ids: list[int] = field(default_factory=list)
    factor: Named | None = None
    """LoRA's factor that has an entry for each id. Upstream's layers apply it."""

    def sizes(self) -> dict[str, int]:
        """How many rows each tensor takes the table to have, by its description."""
        sizes = {}
        if self.weight:
            sizes[str(self.weight)] = len(self.weight.tensor)
        if self.factor:
            by_column = self.factor.name.endswith("lora_embedding_A")
            sizes[str(self.factor)] = self.factor.tensor.shape[by_column]
        return sizes


def is_saved_rows(name: str) -> bool:
    """Whether an adapter's tensor holds rows of the embedding or the head."""
    match = _parse(name)
    return match is not None and not match["part"].startswith("lora_")


def read_tables(
    tensors: Mapping[str, torch.Tensor],
    modules_to_save: list[str] | None,
    token_indices: TokenIndices,
) -> dict[Table, SavedTable]:
    """The adapter's tables. Raises `VocabRowsError` if its config contradicts them."""
    tables: dict[Table, SavedTable] = {}
    matches = filter(None, map(_parse, tensors))
    for match in sorted(matches, key=_precedence):
        module, part = match["module"], match["part"]
        table = tables.setdefault(table_of(module), SavedTable(module))
        named = Named(match.string, tensors[match.string])
        if table.module != module:
            raise VocabRowsError(
                f"{named}, but the adapter also has {table.module}. Only one "
                f"{table_of(module)} can be adapted, so merge it into the model."
            )
        if named.tensor.ndim != (1 if part == "bias" else 2):
            raise VocabRowsError(f"{named}, which peft never saves. Save it again.")
        if part == "weight":
            table.weight = named
            table.is_trained = module.endswith(tuple(modules_to_save or ()))
        elif part == "bias":
            table.bias = named
        elif part == "trainable_tokens_delta":
            table.token_rows = named
        elif part in ("lora_embedding_A", "lora_B.weight"):
            table.factor = named
    for table in tables.values():
        if table.token_rows:
            table.token_ids = _token_ids(table, token_indices, tables.get("embedding"))
    return tables


def read_folder_tables(
    folder: str, tensors: Mapping[str, torch.Tensor]
) -> dict[Table, SavedTable]:
    """`read_tables`, by the folder's config. Raises `OSError` or `ValueError`."""
    config = json.loads(Path(folder, "adapter_config.json").read_bytes())
    if config.get("peft_type") == "TRAINABLE_TOKENS":
        raise VocabRowsError(
            "It was made with TrainableTokensConfig, and has no LoRA. Train it with "
            "LoraConfig(trainable_token_indices=...), or merge it into the model."
        )
    indices = config.get("trainable_token_indices")
    return read_tables(tensors, config.get("modules_to_save"), indices)


def tie(tables: dict[Table, SavedTable], is_one_tensor: bool) -> None:
    """Give each table what it shares with the other, if the model's config ties them.

    A copy in `modules_to_save` is not shared: if peft ties it, it saves it twice. If
    the checkpoint has two different tensors all the same, only trained tokens are.
    """
    embedding, head = tables.get("embedding"), tables.get("head")
    if embedding:
        head = tables.setdefault("head", SavedTable(embedding.module))
        if not head.token_rows:
            head.token_rows, head.token_ids = embedding.token_rows, embedding.token_ids
        if is_one_tensor and not (head.weight or embedding.is_trained):
            head.weight = embedding.weight
    if is_one_tensor and head and not head.is_trained:
        embedding = tables.setdefault("embedding", SavedTable(head.module))
        embedding.weight = embedding.weight or head.weight


def table_of(module: str) -> Table:
    """Which table the module with this name is."""
    return "head" if is_head(f"{module}.weight") else "embedding"


def _parse(name: str) -> re.Match[str] | None:
    match = _NAME.fullmatch(name)
    if match is None or "mtp" in match["module"].split("."):  # Models skip a draft's.
        return None
    return match if is_vocab_tensor(f"{match['module']}.weight") else None


def _precedence(match: re.Match[str]) -> tuple[bool, bool]:
    """Sorts last the one that a forward pass uses, of up to three copies of a table."""
    wrappers = match["wrappers"]
    return "original_module" not in wrappers, "modules_to_save" in wrappers


def _token_ids(
    table: SavedTable, indices: TokenIndices, embedding: SavedTable | None
) -> list[int]:
    """The id of each of the table's `token_rows`. A tied head has the embedding's."""
    assert table.token_rows
    if isinstance(indices, dict):
        modules = [each.module for each in (table, embedding) if each]
        named = (
            ids for m in modules for key, ids in indices.items() if m.endswith(key)
        )
        indices = next(named, None)
    if (
        not isinstance(indices, list)
        or len(indices) != len(table.token_rows.tensor)
        or not all(isinstance(i, int) and i >= 0 for i in indices)
    ):
        raise VocabRowsError(
            f"{table.token_rows}, but trainable_token_indices in adapter_config.json "
            "does not give an id for each row. Use the config that was saved with it."
        )
    return indices
