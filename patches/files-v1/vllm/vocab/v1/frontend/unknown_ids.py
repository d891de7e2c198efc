# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Helps a tokenizer treat an id without a token as fast tokenizers do.

`decode` leaves it out and `convert_ids_to_tokens` gives None for it, where other
backends raise or print their unknown token.
"""

from collections.abc import Callable
from typing import Any

from vllm.vocab.token_ids import Tokenizer, has_token

__all__ = ["convert_known_ids", "decode_known_ids", "drop_unknown_ids", "has_token"]


def drop_unknown_ids(tokenizer: Tokenizer, ids: Any) -> Any:
    """`ids` without those that have no token, as lists.

    Like `decode`, it takes an id, a sequence, an array or a tensor, or a batch.
    """
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, int):
        return ids if has_token(tokenizer, ids) else []
    if ids and not isinstance(ids[0], int):
        return [drop_unknown_ids(tokenizer, item) for item in ids]
    return [i for i in ids if has_token(tokenizer, i)]


def decode_known_ids(
    tokenizer: Tokenizer, decode: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """What `decode(...)`, the backend's own, gives without the ids that have no token.

    By name, transformers takes them as `token_ids`, and vLLM's protocol as `ids`.
    """
    if args:
        args = (drop_unknown_ids(tokenizer, args[0]), *args[1:])
    for name in kwargs.keys() & {"token_ids", "ids"}:
        kwargs[name] = drop_unknown_ids(tokenizer, kwargs[name])
    return decode(*args, **kwargs)


def convert_known_ids(
    tokenizer: Tokenizer,
    convert: Callable[..., Any],
    ids: Any,
    *args: object,
    **kwargs: object,
) -> Any:
    """What `convert(ids, ...)` gives, with None for each id that has no token.

    `convert` is the backend's own `convert_ids_to_tokens`; it gets only known ids.
    """
    if isinstance(ids, int):
        is_known = has_token(tokenizer, ids, convert)
        return convert(ids, *args, **kwargs) if is_known else None
    known = [has_token(tokenizer, int(i), convert) for i in ids]
    if all(known):
        return convert(ids, *args, **kwargs)
    return [
        token
        for i, is_known in zip(ids, known, strict=True)
        for token in (convert([i], *args, **kwargs) if is_known else [None])
    ]
