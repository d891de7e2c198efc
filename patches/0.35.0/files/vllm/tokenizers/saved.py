# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads the tokenizer that was saved beside an adapter or a new checkpoint."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from vllm.vocab.token_ids import TokenIds, is_placeholder

from .protocol import TokenizerLike
from .registry import TokenizerRegistry, get_tokenizer, resolve_tokenizer_args

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "*.model", "tekken.json", "*.tiktoken"),
    *("vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)


@dataclass(frozen=True)
class SavedTokenizer:
    ids: TokenIds
    tokenizer: TokenizerLike | None
    """None if it was not worth its memory."""


class SavedTokenizers:
    """Trainers save the same tokenizer again and again, so equal files load once."""

    def __init__(
        self,
        config: "ModelConfig",
        *,
        trust_remote_code: bool,
        worth_keeping: Callable[[TokenIds], bool],
    ) -> None:
        self._config = config
        self._trust_remote_code = trust_remote_code
        self._worth_keeping = worth_keeping
        self._known: LRUCache[object, SavedTokenizer | None] = LRUCache(16)
        self._lock = threading.Lock()

    def read(self, folder: str) -> SavedTokenizer | None:
        """The folder's tokenizer as it is now, or None if it has none.

        Raises whatever loading a broken one raises.
        """
        paths = {path for pattern in _FILES for path in Path(folder).glob(pattern)}
        key = frozenset((path.name, _digest(path)) for path in paths if path.is_file())
        if not key:
            return None
        with self._lock:
            if key not in self._known:
                self._known[key] = self._load(folder)
            return self._known[key]

    def _load(self, folder: str) -> SavedTokenizer | None:
        options: dict[str, Any] = {
            "tokenizer_mode": self._config.tokenizer_mode,
            "trust_remote_code": self._trust_remote_code,
        }
        tokenizer: TokenizerLike
        if Path(folder, "config.json").exists():
            tokenizer = get_tokenizer(folder, **options)
        else:  # `get_tokenizer` would log errors, and wait seconds for that file.
            mode, _, _, options = resolve_tokenizer_args(folder, **options)
            tokenizer = TokenizerRegistry.load_tokenizer(mode, folder, **options)
        if is_placeholder(tokenizer):
            return None
        ids = TokenIds.of(tokenizer, self._config.get_vocab_size())
        return SavedTokenizer(ids, tokenizer if self._worth_keeping(ids) else None)


def _digest(path: Path) -> bytes:
    status = path.stat()
    return _digest_of_version(path, status.st_ino, status.st_ctime_ns, status.st_size)


@lru_cache(1024)
def _digest_of_version(path: Path, *version: int) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
