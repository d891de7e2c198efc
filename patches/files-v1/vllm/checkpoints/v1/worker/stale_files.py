# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps an old copy of the weights from silently replacing the current one."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

from vllm.logger import init_logger

logger = init_logger(__name__)

_STANDARD_NAMES = ("model.safetensors", "pytorch_model.bin")

_Reader = Callable[[str], torch.Tensor]


def drop_stale_files(files: list[str], folder: str) -> list[str]:
    """`files`, less those that only repeat tensors of the standard checkpoint.

    Raises `ValueError` for any other disagreement between two files, since the loader
    would keep whichever tensor it reads last.
    """
    current = _standard_files(files, folder)
    # Files that are split for tensor parallelism share their names by design.
    others = sorted(f for f in files if f not in current and "-TP-" not in Path(f).name)
    if not others or len(files) < 2:
        return files

    file_of = {name: file for file in current for name in _open(file)[0]}
    current_names, stale = set(file_of), set()
    for file in others:
        names, read = _open(file)
        if names and names <= current_names:
            logger.warning(
                "Ignoring %s: %s has the same tensors.", file, file_of[min(names)]
            )
            stale.add(file)
            continue
        for name in sorted(names):
            first = file_of.setdefault(name, file)
            if first != file and not _same(read(name), _open(first)[1](name)):
                raise ValueError(
                    f"{first} and {file} have different values for {name}. Remove "
                    "the old file, or add an index that lists the right ones."
                )
    return [file for file in files if file not in stale]


def _standard_files(files: list[str], folder: str) -> set[str]:
    """The files that transformers would load."""
    for name in _STANDARD_NAMES:
        index = Path(folder, f"{name}.index.json")
        if files and files[0].endswith(Path(name).suffix) and index.is_file():
            listed = set(json.loads(index.read_bytes())["weight_map"].values())
            if found := {f for f in files if os.path.relpath(f, folder) in listed}:
                return found
    return {f for f in files if Path(f).name in _STANDARD_NAMES}


def _open(file: str) -> tuple[set[str], _Reader]:
    """A file's tensor names, and a function that reads a tensor by name."""
    if file.endswith(".safetensors"):
        opened = safe_open(file, "pt")
        return set(opened.keys()), opened.get_tensor
    with torch.serialization.skip_data():
        names = set(torch.load(file, "meta", weights_only=True))
    return names, lambda name: torch.load(file, "cpu", weights_only=True)[name]


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))
