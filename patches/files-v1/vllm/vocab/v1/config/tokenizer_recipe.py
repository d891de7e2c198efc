# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An adapter's tokenizer as data, from which each process can make it."""

import copy
import json
import threading
import zlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from tokenizers import AddedToken

from vllm.tokenizers import TokenizerLike, cached_tokenizer_from_config
from vllm.tokenizers.hf import HfTokenizer
from vllm.vocab.v1.saved_tokenizers import digest_of_tokenizer, load_saved_tokenizer

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ReasoningConfig

_built: WeakValueDictionary[object, TokenizerLike] = WeakValueDictionary()
_lock = threading.Lock()


class ReasoningIds(NamedTuple):
    """What a thinking budget reads of a `ReasoningConfig`."""

    reasoning_start_token_ids: tuple[int, ...]
    reasoning_end_token_ids: tuple[int, ...]
    natural_reasoning_end_token_ids: tuple[int, ...]

    @classmethod
    def of(cls, config: "ReasoningConfig") -> "ReasoningIds":
        return cls(*(tuple(getattr(config, name) or ()) for name in cls._fields))


@dataclass(frozen=True)
class TokenizerRecipe:
    """How an adapter's tokenizer differs from the engine's. Its requests carry it.

    Nearly always that is all a process needs, so the folder may change or go.
    """

    eos_ids: tuple[int, ...]
    """The tokenizer's own first, and then the others that end its requests."""
    changes: bytes = b""
    """What `pack_changes` returned."""
    digest: bytes = b""
    """That of the files in `folder`, if `changes` cannot express the tokenizer."""
    folder: str = field(default="", compare=False)
    reasoning_ids: ReasoningIds | None = None
    """None if they are the engine's."""

    def build(self, config: "ModelConfig") -> TokenizerLike:
        """The tokenizer, to read only. Raises `ValueError` if it cannot be made."""
        engines = cached_tokenizer_from_config(config)
        key = engines, self.changes, self.digest
        if (known := _built.get(key)) is not None:
            return known
        with _lock:
            if (made := _built.get(key)) is None:
                made = _built[key] = (
                    self._load(config, engines) if self.digest else self._apply(engines)
                )
        return made

    def _apply(self, engines: Any) -> TokenizerLike:
        if not self.changes:
            return engines
        added, roles = json.loads(zlib.decompress(self.changes))
        made = _extended(engines, [AddedToken(**t) for t in added.values()], roles)
        vocab = made.get_vocab()
        if any(vocab.get(token["content"]) != int(i) for i, token in added.items()):
            raise ValueError("its tokens do not follow the engine's")
        return made

    def _load(self, config: "ModelConfig", engines: Any) -> TokenizerLike:
        if digest_of_tokenizer(self.folder) != self.digest:
            raise ValueError(
                f"the adapter's tokenizer is no longer in {self.folder}. Keep it there "
                "for as long as the adapter is served"
            )
        made: Any = load_saved_tokenizer(self.folder, config, trust_remote_code=False)
        # Training scripts set `add_eos_token`, which would end every prompt.
        if made.is_fast and engines.is_fast and _appends_eos(made):
            processor = engines.backend_tokenizer.post_processor
            made.backend_tokenizer.post_processor = processor
        return made


def pack_changes(added: dict[int, dict[str, Any]], roles: dict[str, str]) -> bytes:
    """A recipe's `changes`, from parts of a `TokenizerSettings`."""
    text = json.dumps([added, roles])
    return zlib.compress(text.encode()) if added or roles else b""


def _extended(tokenizer: Any, added: list[AddedToken], roles: dict[str, str]) -> Any:
    """A copy with these tokens, in the wrappers that vLLM has put around the original.

    Those cache its vocabulary, so the change is made beneath them.
    """
    wrap, (inner, *_), *_ = tokenizer.__reduce__()
    if isinstance(inner, HfTokenizer):
        return wrap(_extended(inner, added, roles))
    made = copy.deepcopy(tokenizer)
    made.add_tokens(added)
    for role, text in roles.items():
        setattr(made, role, text)
    return made


def _appends_eos(tokenizer: TokenizerLike) -> bool:
    return tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]
