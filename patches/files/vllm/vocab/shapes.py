# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads the shapes of a checkpoint's vocabulary tensors without loading weights."""

import fnmatch
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from zipfile import is_zipfile

import torch
from huggingface_hub import (
    HfFileSystem,
    constants,
    hf_hub_download,
    parse_safetensors_file_metadata,
    snapshot_download,
    try_to_load_from_cache,
)
from safetensors import safe_open
from safetensors.torch import load_file

from .tensors import Shapes, is_vocab_tensor

# In the loader's order of preference: (files, their index).
_MISTRAL = ("consolidated*.safetensors", "consolidated.safetensors.index.json")
_SAFETENSORS = ("*.safetensors", "model.safetensors.index.json")
_BIN = ("*model*.bin", "pytorch_model.bin.index.json")
_PT = ("*model*.pt", "")
_LAYOUTS = {
    "auto": (_MISTRAL, _SAFETENSORS, _BIN, _PT),
    "hf": (_SAFETENSORS, _BIN, _PT),
    "mistral": (_MISTRAL,),
    "npcache": (_BIN,),
    "pt": (_PT,),
    "safetensors": (_SAFETENSORS,),
    "fastsafetensors": (_SAFETENSORS,),
    "instanttensor": (_SAFETENSORS,),
    "runai_streamer": (_SAFETENSORS,),
}
_skip_data = getattr(torch.serialization, "skip_data", None)  # From PyTorch 2.5 on.


def read_vocab_shapes(
    model: str,
    load_format: str,
    list_hub_files: Callable[[], list[str]],
    *,
    revision: str | None,
    cache_dir: str | None,
    token: str | bool | None,
    will_load: bool = True,
) -> Shapes:
    """The shapes of the embedding and the head. Empty for a format that hides them.

    `model` is a folder or a Hub id. The keyword arguments are for the Hub. A `.bin`
    shard has no header, so it is downloaded if the caller `will_load` it anyway.
    """
    source, shards = _find_shards(
        model, load_format, list_hub_files, revision, cache_dir, token, will_load
    )
    return {
        name: shape
        for shard in shards
        for name, shape in source.shapes(shard).items()
        if _is_wanted(name)
    }


def find_vocab_files(
    model: str, list_hub_files: Callable[[], list[str]], revision: str | None
) -> list[Path]:
    """The files that hold the embedding and the head, after any download."""
    source, shards = _find_shards(
        model, "auto", list_hub_files, revision, None, None, True
    )
    return [source.path(shard) for shard in shards]


def _find_shards(
    model: str,
    load_format: str,
    list_hub_files: Callable[[], list[str]],
    revision: str | None,
    cache_dir: str | None,
    token: str | bool | None,
    will_load: bool,
) -> tuple["_Folder", list[str]]:
    """The model's files, and the names of those to read. Later ones take precedence."""
    if load_format not in _LAYOUTS:
        return _Folder(model), []
    if constants.HF_HUB_OFFLINE and not os.path.isdir(model):
        model = snapshot_download(
            model, revision=revision, cache_dir=cache_dir, ignore_patterns="*"
        )
    if os.path.isdir(model):
        source, files = _Folder(model), os.listdir(model)
    else:
        source = _Hub(model, revision, cache_dir, token, will_load)
        files = list_hub_files()
    files = [name for name in files if "/" not in name]
    for pattern, index in _LAYOUTS[load_format]:
        if index in files:
            shard_of = json.loads(source.path(index).read_bytes())["weight_map"]
            shards = {shard_of[name] for name in shard_of if _is_wanted(name)}
        elif not (shards := set(fnmatch.filter(files, pattern))):
            continue
        # Where an old copy lies beside it, the file with the standard name counts.
        return source, sorted(shards, key=lambda s: (f"{s}.index.json" == index, s))
    return source, []


def read_file_shapes(path: Path) -> Shapes:
    """The shapes of all tensors in a safetensors or `.bin` file."""
    if path.suffix != ".safetensors":
        return _shapes_in(load_without_data(path))
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_slice(name).get_shape() for name in names}


def read_file_tensors(path: Path) -> dict[str, torch.Tensor]:
    """All tensors in a safetensors or `.bin` file, mapped into memory if it allows."""
    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(str(path), "cpu", weights_only=True, mmap=is_zipfile(path))


def load_without_data(file: str | Path | BinaryIO) -> dict[str, object]:
    """A `.bin` file's tensors, on the meta device."""
    if _skip_data:
        with _skip_data():
            return torch.load(file, "meta", weights_only=True)
    assert isinstance(file, str | Path)
    return torch.load(str(file), "meta", weights_only=True, mmap=is_zipfile(file))


def _is_wanted(name: str) -> bool:
    """Whether the tensor's shape is needed: it belongs to the embedding or the head.

    A quantized head has other tensors than `weight`, which show that it exists.
    """
    return is_vocab_tensor(name) or name.startswith("lm_head.")


def _shapes_in(state: dict[str, object]) -> Shapes:
    return {k: v.shape for k, v in state.items() if isinstance(v, torch.Tensor)}


@dataclass
class _Folder:
    model: str

    def path(self, name: str) -> Path:
        return Path(self.model, name)

    def shapes(self, name: str) -> Shapes:
        return read_file_shapes(self.path(name))


@dataclass
class _Hub(_Folder):
    revision: str | None
    cache_dir: str | None
    token: str | bool | None
    will_load: bool

    def path(self, name: str) -> Path:
        return Path(
            hf_hub_download(
                self.model,
                name,
                revision=self.revision,
                cache_dir=self.cache_dir,
                token=self.token,
            )
        )

    def shapes(self, name: str) -> Shapes:
        cached = try_to_load_from_cache(
            self.model, name, cache_dir=self.cache_dir, revision=self.revision
        )
        if isinstance(cached, str):
            return read_file_shapes(Path(cached))
        if name.endswith(".safetensors"):
            header = parse_safetensors_file_metadata(
                self.model, name, revision=self.revision, token=self.token
            )
            return {key: info.shape for key, info in header.tensors.items()}
        if self.will_load or not _skip_data:
            return super().shapes(name)
        with HfFileSystem(token=self.token).open(
            f"{self.model}/{name}", revision=self.revision, block_size=1 << 16
        ) as file:
            return _shapes_in(load_without_data(file))
