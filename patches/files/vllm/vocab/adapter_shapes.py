# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rules for a LoRA adapter whose tensors have a row for each token."""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from .shapes import read_file_shapes, read_file_tensors
from .tensors import Shapes, VocabRowsError, is_vocab_tensor

_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_MERGE = (
    "merge it into the resized base model (peft's merge_and_unload), and serve that "
    "with the adapter's tokenizer"
)


def read_adapter_shapes(folder: str) -> Shapes:
    """The shapes of the adapter's tensors. Empty if they cannot be read."""
    try:
        return read_file_shapes(weights_file(folder))
    except Exception:  # Loading the adapter reports that.
        return {}


def read_changed_ids(folder: str, ids: Collection[int]) -> frozenset[int]:
    """Those of `ids` whose row of the embedding or the head the adapter changes."""
    changed: set[int] = set()
    try:
        for table in _read_tables(weights_file(folder)):
            is_changed = (table != 0).any(1).tolist()
            changed.update(i for i in ids if i < len(is_changed) and is_changed[i])
    except Exception:  # Loading the adapter reports that.
        return frozenset()
    return frozenset(changed)


def check_adapter_shapes(
    shapes: Shapes, rows: int, fewest_rows: int, adapts_head: bool
) -> None:
    """Raise `VocabRowsError` for the first tensor that this model cannot serve.

    An adapter of the embedding needs only `fewest_rows`: it may lack padding, as after
    `resize_token_embeddings(len(tokenizer))`. An adapter of the head is checked only if
    the engine `adapts_head`.
    """
    for name, shape in shapes.items():
        found = f"{name} has shape {tuple(shape)}"
        if _ends_in(name, ".lora_embedding_A"):
            _check_rows(found, shape[1], fewest_rows, rows)
        elif _ends_in(name, ".lora_B.weight") and adapts_head:
            _check_rows(found, shape[0], 0, rows)
        elif _ends_in(name, ".token_adapter.trainable_tokens_delta"):
            raise VocabRowsError(
                f"{found}: it replaces some of the model's {rows} rows "
                f"(trainable_token_indices), which an adapter cannot do. To serve it, "
                f"{_MERGE}."
            )
        elif _ends_in(name, ".weight"):
            raise VocabRowsError(
                f"{found}: it replaces all of the model's {rows} rows, which an "
                f"adapter cannot do. If it was trained (modules_to_save), {_MERGE}. If "
                "not, save the adapter with save_embedding_layers=False."
            )


def weights_file(folder: str) -> Path:
    """The file that the loader reads. Raises `ValueError` if there is none."""
    for name in _FILES:
        if (path := Path(folder, name)).is_file():
            return path
    raise ValueError(f"{folder} has no {_FILES[0]}. Name the folder that peft saved.")


def _read_tables(path: Path) -> Iterator[torch.Tensor]:
    """The adapter's factors that have a row for each id. Training starts them at 0."""
    for name, tensor in read_file_tensors(path).items():
        if _ends_in(name, ".lora_embedding_A"):
            yield tensor.T
        elif _ends_in(name, ".lora_B.weight"):
            yield tensor


def _ends_in(name: str, suffix: str) -> bool:
    """Whether the name is that of the embedding or the head, and then the suffix."""
    module = name.removesuffix(suffix)
    is_draft = "mtp" in module.split(".")  # Models skip these tensors.
    return module != name and not is_draft and is_vocab_tensor(f"{module}.weight")


def _check_rows(found: str, count: int, fewest: int, most: int) -> None:
    if count > most:
        raise VocabRowsError(
            f"{found}: it is for {count} ids, but the model has {most} rows, and an "
            f"adapter cannot add any. To serve it, {_MERGE}."
        )
    if count < fewest:
        raise VocabRowsError(
            f"{found}: it is for {count} ids, but the model has {most} rows, and uses "
            f"{fewest} of them. Serve it with the model that it was trained on."
        )
