# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Names an adapter's weights by their content, alike on every replica."""

import functools
import os
import time
from typing import TYPE_CHECKING, NamedTuple

import torch
from blake3 import blake3

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
"""The names of an adapter's weights. The loader takes the first that exists."""

_COARSEST_CLOCK_NS = 2_000_000_000
"""Within this time, a file system may give two writes the same timestamp."""

_DIGEST_BYTES = 16


class SavedFile(NamedTuple):
    """One version of a file."""

    path: str
    inode: int
    size: int
    changed_ns: int


def saved_files(folder: str) -> list[SavedFile]:
    """The config and weights that the loader would read now; [] if one is missing."""
    paths = [os.path.join(folder, name) for name in _WEIGHT_FILES]
    try:
        weights = next(filter(os.path.isfile, paths))
        config = os.path.join(folder, "adapter_config.json")
        stats = {path: os.stat(path) for path in (config, weights)}
    except (StopIteration, OSError):
        return []
    return [SavedFile(p, s.st_ino, s.st_size, s.st_ctime_ns) for p, s in stats.items()]


def digest_of_files(files: list[SavedFile]) -> str:
    """A digest of the files' bytes. A file that has not changed is not read again."""
    digest = blake3()
    for file in files:
        is_settled = time.time_ns() - file.changed_ns > _COARSEST_CLOCK_NS
        digest.update(_remembered_digest(file) if is_settled else _digest(file))
    return digest.hexdigest(_DIGEST_BYTES)


def digest_of_tensors(model: "LoRAModel") -> str:
    """A digest of an adapter that came from no file, such as a trainer's."""
    digest = blake3()
    layers = model.loras | model.modules_to_save | getattr(model, "own_rows", {})
    for name, layer in sorted(layers.items()):
        digest.update(name.encode())
        for value in vars(layer).values():
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, torch.Tensor):
                    data = part.detach().cpu().contiguous().flatten()
                    digest.update(data.view(torch.uint8).numpy().data)
                else:
                    digest.update(repr(part).encode())
    return digest.hexdigest(_DIGEST_BYTES)


def digest_of_ranks(digests: set[str]) -> str:
    """One digest for all ranks: their own if they agree, however many they are."""
    if len(digests) == 1:
        return next(iter(digests))
    return blake3("".join(sorted(digests)).encode()).hexdigest(_DIGEST_BYTES)


def _digest(file: SavedFile) -> bytes:
    digest = blake3()
    with open(file.path, "rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.digest()


_remembered_digest = functools.lru_cache(maxsize=8192)(_digest)
