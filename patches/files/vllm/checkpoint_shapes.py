# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads the shapes of a checkpoint's vocabulary tensors without loading weights."""

import fnmatch
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from vllm.vocab_rows import is_vocab_tensor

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

Shapes = dict[str, Sequence[int]]


def read_vocab_shapes(
    model: str,
    load_format: str,
    list_hub_files: Callable[[], list[str]],
    **hub_options: Any,
) -> Shapes:
    """Shapes by tensor name. Empty for a format without readable shapes.

    `hub_options` are `revision`, `cache_dir` and `token`.
    """
    if load_format not in _LAYOUTS:
        return {}
    source = _Folder(model) if os.path.isdir(model) else _Hub(model, hub_options)
    files = os.listdir(model) if os.path.isdir(model) else list_hub_files()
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


def load_without_data(path: str | Path) -> dict[str, Any]:
    """A `.bin` file's tensors, on the meta device."""
    if not hasattr(torch.serialization, "skip_data"):  # Before PyTorch 2.5.
        mmap = zipfile.is_zipfile(path)
        return torch.load(str(path), "meta", weights_only=True, mmap=mmap)
    with torch.serialization.skip_data():
        return torch.load(path, "meta", weights_only=True)


class _Folder:
    def __init__(self, model: str) -> None:
        self.model = model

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


class _Hub(_Folder):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        super().__init__(model)
        self.options = options

    def path(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.model, name, **self.options))

    def shapes(self, name: str) -> Shapes:
        """A `.bin` shard has no header, so it is downloaded now instead of later."""
        from huggingface_hub import parse_safetensors_file_metadata as read_header
        from huggingface_hub import try_to_load_from_cache

        revision, token = self.options["revision"], self.options["token"]
        cached = try_to_load_from_cache(
            self.model, name, cache_dir=self.options["cache_dir"], revision=revision
        )
        if isinstance(cached, str) or not name.endswith(".safetensors"):
            return super().shapes(name)
        header = read_header(self.model, name, revision=revision, token=token)
        return {key: info.shape for key, info in header.tensors.items()}
