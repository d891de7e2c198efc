# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads the tokenizer that was saved beside an adapter or a new checkpoint."""

import hashlib
import json
import tempfile
import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from vllm.logger import init_logger
from vllm.tokenizers.protocol import TokenizerLike
from vllm.tokenizers.registry import (
    TokenizerRegistry,
    get_tokenizer,
    resolve_tokenizer_args,
)
from vllm.vocab.token_sets import TokenIds, is_placeholder, ordinary_tokens
from vllm.vocab.v1.config.apply_limit import try_get_tokenizer

if TYPE_CHECKING:
    from vllm.config import ModelConfig

logger = init_logger(__name__)

_VOCABULARIES = (
    "tokenizer.json",
    "tekken.json",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "vocab.*",
)
_SETTINGS = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
_HELPERS = ("merges.txt", "config.json", "*.py")

TokenizerFiles = dict[str, bytes]
"""A tokenizer as data that another process can load: its files' contents, by name."""


@dataclass(frozen=True)
class SavedTokenizer:
    ids: TokenIds
    decoder: TokenizerLike | None = None
    """The tokenizer itself, if outputs should be decoded with it."""


class SavedTokenizers:
    """Loads saved tokenizers, and remembers them by their files' contents.

    Trainers save the same tokenizer again and again, so equal files load once.
    """

    def __init__(
        self, config: "ModelConfig", *, trust_remote_code: bool, decodes: bool
    ) -> None:
        """Only a process that `decodes` outputs keeps tokenizers in memory."""
        self._config = config
        self._trust_remote_code = trust_remote_code
        self._decodes = decodes
        self._known: LRUCache[object, SavedTokenizer | None] = LRUCache(16)
        self._lock = threading.Lock()

    @cached_property
    def engine_ids(self) -> TokenIds | None:
        """The ids of the tokenizer that the engine started with, if it has one."""
        if (tokenizer := try_get_tokenizer(self._config)) is None:
            return None
        return TokenIds.of(tokenizer, self._config.get_vocab_size())

    def read(self, folder: str) -> SavedTokenizer | None:
        """The folder's tokenizer as it is now, or None if it has none.

        Raises whatever loading a broken one raises.
        """
        vocabularies = _find(folder, _VOCABULARIES)
        files = vocabularies | _find(folder, _SETTINGS)
        if not (key := frozenset((path.name, _digest(path)) for path in files)):
            return None
        with self._lock:
            if key not in self._known:
                load = self._load if vocabularies else self._load_added_tokens
                self._known[key] = load(folder)
            return self._known[key]

    def unpack(self, files: TokenizerFiles) -> SavedTokenizer | None:
        """Like `read`, for the files that `pack` returned."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, Path(name).name).write_bytes(content)
            return self.read(folder)

    def describe(self, tokenizer: TokenizerLike) -> SavedTokenizer:
        """Like `read`, for a tokenizer that is already loaded."""
        ids = TokenIds.of(tokenizer, self._config.get_vocab_size())
        if not (self._decodes and self.needs_decoder(ids)):
            return SavedTokenizer(ids)
        own = try_get_tokenizer(self._config)
        assert own is not None
        if not ordinary_tokens(own) <= ordinary_tokens(tokenizer):
            logger.warning(
                "Outputs are not decoded with the tokenizer %r, as it does not extend "
                "the engine's. To use it, start the engine with it.",
                getattr(tokenizer, "name_or_path", ""),
            )
            return SavedTokenizer(ids)
        return SavedTokenizer(ids, tokenizer)

    def needs_decoder(self, ids: TokenIds) -> bool:
        """Whether these ids have tokens that the engine's tokenizer cannot decode."""
        if self._config.skip_tokenizer_init:
            return False
        return bool(self.engine_ids and self.engine_ids.tokenless - ids.tokenless)

    def _load(self, folder: str) -> SavedTokenizer | None:
        try:
            tokenizer = load_saved_tokenizer(
                folder, self._config, trust_remote_code=self._trust_remote_code
            )
        except Exception:  # Most often, it needs code that may not run.
            if listed := self._load_added_tokens(folder):
                return listed
            raise
        return None if is_placeholder(tokenizer) else self.describe(tokenizer)

    def _load_added_tokens(self, folder: str) -> SavedTokenizer | None:
        """The engine's ids plus the added tokens in the folder's settings.

        None if the settings list no added tokens.
        """
        settings = _read_json(Path(folder, "tokenizer_config.json"))
        added = {*map(int, settings.get("added_tokens_decoder", ()))}
        added.update(_read_json(Path(folder, "added_tokens.json")).values())
        if not added or (own := self.engine_ids) is None:
            return None
        ids = TokenIds(own.tokenless - added, max(own.end, max(added) + 1))
        if self._decodes and self.needs_decoder(ids):
            logger.warning(
                "The tokens that %s adds decode to empty text, as only their ids could "
                "be read. To decode them, start the engine with that tokenizer.",
                folder,
            )
        return SavedTokenizer(ids)


def load_saved_tokenizer(
    folder: str, config: "ModelConfig", *, trust_remote_code: bool
) -> TokenizerLike:
    """The folder's tokenizer, in the engine's mode. Raises whatever loading raises."""
    options: dict[str, Any] = {
        "tokenizer_mode": config.tokenizer_mode,
        "trust_remote_code": trust_remote_code,
    }
    if Path(folder, "config.json").exists():
        return get_tokenizer(folder, **options)
    # `get_tokenizer` would log errors, and wait seconds for that file.
    mode, _, _, options = resolve_tokenizer_args(folder, **options)
    return TokenizerRegistry.load_tokenizer(mode, folder, **options)


def digest_of_tokenizer(folder: str, others: tuple[str, ...] = ()) -> bytes:
    """One digest of its files, and of those that match `others`. Empty if none."""
    paths = sorted(_find(folder, _VOCABULARIES + _SETTINGS + others))
    listing = b"".join(path.name.encode() + _digest(path) for path in paths)
    return listing and hashlib.sha256(listing).digest()


def pack(tokenizer: str | TokenizerLike) -> TokenizerFiles:
    """The files of a tokenizer or of its folder. Empty if it cannot be saved."""
    if isinstance(tokenizer, str):
        paths = _find(tokenizer, _VOCABULARIES + _SETTINGS + _HELPERS)
        return {path.name: path.read_bytes() for path in sorted(paths)}
    if not hasattr(tokenizer, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return pack(folder)


def _find(folder: str, patterns: tuple[str, ...]) -> set[Path]:
    found = (path for pattern in patterns for path in Path(folder).glob(pattern))
    return {path for path in found if path.is_file()}


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _digest(path: Path) -> bytes:
    status = path.stat()
    return _digest_of_version(path, status.st_ino, status.st_ctime_ns, status.st_size)


@lru_cache(1024)
def _digest_of_version(path: Path, *version: int) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
