# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which ids a tokenizer has a token for. They are a set: there can be holes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

_LISTED = "_vllm_listed_ids"


def _listed_ids(tokenizer: Any) -> frozenset[int]:
    if (ids := getattr(tokenizer, _LISTED, None)) is None:
        try:
            ids = frozenset(tokenizer.get_vocab().values())
        except (AttributeError, NotImplementedError):  # A minimal custom tokenizer.
            ids = frozenset(range(len(tokenizer)))
        setattr(tokenizer, _LISTED, ids)
    return ids


def has_token(tokenizer: Any, token_id: int) -> bool:
    if token_id in _listed_ids(tokenizer):
        return True
    # `get_vocab()` omits ids for some tokenizers (Mistral, the first Qwen).
    convert = type(tokenizer).convert_ids_to_tokens
    try:
        (token,) = getattr(convert, "__wrapped__", convert)(tokenizer, [token_id])
    except Exception:  # Each backend has its own way to refuse an id.
        return False
    stand_ins = (None, getattr(tokenizer, "unk_token", None), "<|unk|>")
    return token_id >= 0 and token not in stand_ins


def ids_without_token(tokenizer: Any, size: int) -> list[int]:
    listed = _listed_ids(tokenizer)
    return [i for i in range(size) if i not in listed and not has_token(tokenizer, i)]


def end_of_tokens(tokenizer: Any) -> int:
    """One more than the highest id that has a token."""
    highest = max(_listed_ids(tokenizer))
    return max(highest, getattr(tokenizer, "max_token_id", highest)) + 1


def format_ids(ids: Iterable[int], most: int = 8) -> str:
    """Ids as ranges, such as `990-1009, 1020`."""
    runs: list[list[int]] = []
    for i in sorted(ids):
        if runs and runs[-1][1] == i - 1:
            runs[-1][1] = i
        else:
            runs.append([i, i])
    shown = [str(a) if a == b else f"{a}-{b}" for a, b in runs[:most]]
    return ", ".join(shown + ["..."] * (len(runs) > most))


def skips_unknown_ids(cls: _Class) -> _Class:
    """Make a tokenizer class treat an id without a token as fast tokenizers do.

    `decode` leaves it out and `convert_ids_to_tokens` gives None for it, where
    other backends raise or print their unknown token.
    """
    tokenizer_class: Any = cls
    decode: Callable[..., str] = tokenizer_class.decode
    convert: Callable[..., Any] = tokenizer_class.convert_ids_to_tokens

    def known_only(self: Any, ids: Any) -> Any:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(ids, int):
            return ids if has_token(self, ids) else []
        if ids and not isinstance(ids[0], int):
            return [known_only(self, item) for item in ids]
        return [i for i in ids if has_token(self, i)]

    @functools.wraps(decode)
    def decode_known(self: Any, *args: Any, **kwargs: Any) -> str:
        if args:
            args = (known_only(self, args[0]), *args[1:])
        for name in kwargs.keys() & {"ids", "token_ids"}:
            kwargs[name] = known_only(self, kwargs[name])
        return decode(self, *args, **kwargs)

    @functools.wraps(convert)
    def convert_known(self: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(ids, int):
            return convert(self, ids, *args, **kwargs) if has_token(self, ids) else None
        known = [has_token(self, int(i)) for i in ids]
        if all(known):
            return convert(self, ids, *args, **kwargs)
        return [
            token
            for i, is_known in zip(ids, known, strict=True)
            for token in (convert(self, [i], *args, **kwargs) if is_known else [None])
        ]

    tokenizer_class.decode = decode_known
    tokenizer_class.convert_ids_to_tokens = convert_known
    return cls
