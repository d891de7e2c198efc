# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads the shapes of a checkpoint's vocabulary tensors without loading weights."""

import fnmatch
import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from .rows import Shapes, is_vocab_tensor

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


def read_vocab_shapes(
    model: str,
    load_format: str,
    list_hub_files: Callable[[], list[str]],
    *,
    revision: str | None,
    cache_dir: str | None,
    token: str | bool | None,
) -> Shapes:
    """The shapes of the embedding and the head. Empty for a format that hides them.

    `model` is a folder or a Hub id. The keyword arguments are for the Hub.
    """
    if load_format not in _LAYOUTS:
        return {}
    if os.path.isdir(model):
        source, files = _Folder(model), os.listdir(model)
    else:
        source, files = _Hub(model, revision, cache_dir, token), list_hub_files()
    files = [name for name in files if "/" not in name]
    for pattern, index in _LAYOUTS[load_format]:
        if index in files:
            shard_of = json.loads(source.path(index).read_bytes())["weight_map"]
            shards = {shard_of[name] for name in shard_of if is_vocab_tensor(name)}
        elif not (shards := set(fnmatch.filter(files, pattern))):
            continue
        # Where an old copy lies beside it, the file with the standard name counts.
        return {
            name: shape
            for shard in sorted(shards, key=lambda s: (f"{s}.index.json" == index, s))
            for name, shape in source.shapes(shard).items()
            if is_vocab_tensor(name)
        }
    return {}


def load_without_data(path: str | Path) -> dict[str, object]:
    """A `.bin` file's tensors, on the meta device."""
    if not hasattr(torch.serialization, "skip_data"):  # Before PyTorch 2.5.
        mmap = zipfile.is_zipfile(path)
        return torch.load(str(path), "meta", weights_only=True, mmap=mmap)
    with torch.serialization.skip_data():
        return torch.load(path, "meta", weights_only=True)


@dataclass
class _Folder:
    model: str

    def path(self, name: str) -> Path:
        return Path(self.model, name)

    def shapes(self, name: str) -> Shapes:
        path = self.path(name)
        if name.endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                keys = filter(is_vocab_tensor, file.keys())
                return {key: file.get_slice(key).get_shape() for key in keys}
        state = load_without_data(path)
        return {k: v.shape for k, v in state.items() if isinstance(v, torch.Tensor)}


@dataclass
class _Hub(_Folder):
    revision: str | None
    cache_dir: str | None
    token: str | bool | None

    def path(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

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
        """A `.bin` shard has no header, so it is downloaded now instead of later."""
        from huggingface_hub import parse_safetensors_file_metadata as read_header
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(
            self.model, name, cache_dir=self.cache_dir, revision=self.revision
        )
        if isinstance(cached, str) or not name.endswith(".safetensors"):
            return super().shapes(name)
        header = read_header(self.model, name, revision=self.revision, token=self.token)
        return {key: info.shape for key, info in header.tensors.items()}
