# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rules of `vocab_limit`: which ids of the output head can be sampled."""

from collections.abc import Collection, Iterable, Mapping
from logging import Logger

from .token_ids import Tokenizer, format_ids, ids_without_token

MAX_PADDING_ROWS = 2048
"""More ids than this without a token may be image or audio codes, not padding."""

VocabLimit = str | int


def parse_vocab_limit(value: object) -> VocabLimit:
    """The option's value, given in Python or as a flag. Raises `ValueError`."""
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) is int and value > 0:
        return value
    if isinstance(value, str) and value in ("auto", "tokenizer", "off"):
        return value
    raise ValueError(
        "vocab_limit must be 'auto', 'tokenizer', 'off' or a positive number of "
        f"ids, got {value!r}."
    )


def merge_eos_ids(*configured: int | Iterable[int] | None) -> set[int]:
    """All ids of these `eos_token_id` settings, each an id, a list or unset."""
    ids: set[int] = set()
    for value in configured:
        ids.update([value] if isinstance(value, int) else value or ())
    return ids


def select_masked_ids(
    limit: VocabLimit,
    size: int,
    tokenizer: Tokenizer | None,
    eos: Collection[int],
    logger: Logger,
) -> list[int]:
    """The ids below `size` that `limit` masks. Logs one line unless none qualify.

    Raises `ValueError` if `limit` needs a tokenizer and there is none.
    """
    if isinstance(limit, int):
        candidates: Iterable[int] = range(limit, size)
    elif limit == "off" or (limit == "auto" and tokenizer is None):
        return []
    elif tokenizer is None:
        raise ValueError(
            "vocab_limit='tokenizer' needs a tokenizer, but none was loaded (is "
            "skip_tokenizer_init set?). Give vocab_limit the number of ids instead."
        )
    else:
        candidates = ids_without_token(tokenizer, size)

    masked = [i for i in candidates if i not in eos]
    if limit == "auto" and len(masked) > MAX_PADDING_ROWS:
        logger.warning(
            "vocab_limit=auto masks nothing: %d of %d ids have no token, so they may "
            "be image or audio codes. Set vocab_limit to 'tokenizer' to mask them, "
            "or to 'off' to silence this.",
            len(masked),
            size,
        )
        return []
    if masked:
        logger.info(
            "vocab_limit=%s masks %d of %d ids, which are never sampled: %s",
            limit,
            len(masked),
            size,
            format_ids(masked),
        )
    return masked


def find_request_conflict(
    limit: VocabLimit,
    masked: Collection[int],
    allowed_token_ids: Collection[int] | None,
    logit_bias: Mapping[int, float] | None,
) -> tuple[str, str] | None:
    """The parameter that asks for what the mask forbids, and a message; or None."""
    remedy = "Choose other ids, or start the engine with another vocab_limit."
    if allowed_token_ids and all(i in masked for i in allowed_token_ids):
        return "allowed_token_ids", (
            "allowed_token_ids leaves nothing to sample: vocab_limit="
            f"{limit} masks all of {format_ids(set(allowed_token_ids))}. {remedy}"
        )
    if raised := [i for i, b in (logit_bias or {}).items() if b > 0 and i in masked]:
        return "logit_bias", (
            f"logit_bias raises token id {format_ids(raised)}, which "
            f"vocab_limit={limit} masks. {remedy}"
        )
    return None
