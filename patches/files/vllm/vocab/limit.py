# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rules of `vocab_limit`: which ids of the output head can be sampled."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from logging import Logger

from .token_ids import Tokenizer, format_ids, ids_without_token

FEW_ROWS = 128
"""Up to this many rows without a token are padding, whatever the model's size."""
MAX_PADDING_ROWS = 2048
"""More rows than this without a token are never taken for padding."""

VocabLimit = str | int


def looks_like_padding(tokens: int, rows: int) -> bool:
    """Whether the rows beyond this many tokens look like padding, not trained codes.

    Padding makes a size rounder: 50,277 tokens get 50,304 rows. Whisper's timestamps
    give an odd 51,865, and 1,024 codes leave 32,000 tokens just as round as they were.
    """
    spare = rows - tokens
    if spare <= FEW_ROWS:
        return True
    # Their largest factors among the powers of two that sizes are rounded to.
    of_tokens, of_rows = math.gcd(tokens, 1024), math.gcd(rows, 1024)
    return spare <= MAX_PADDING_ROWS and of_rows >= 32 and of_rows > of_tokens


def default_vocab_limit() -> VocabLimit:
    """The value of `VLLM_VOCAB_LIMIT`, or else `auto`. Raises `ValueError`."""
    value = os.environ.get("VLLM_VOCAB_LIMIT", "").strip()
    return parse_vocab_limit(value or "auto", "VLLM_VOCAB_LIMIT")


def parse_vocab_limit(value: object, name: str = "vocab_limit") -> VocabLimit:
    """The option's value, given in Python or as a flag. Raises `ValueError`."""
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) is int and value > 0:
        return value
    if isinstance(value, str) and value in ("auto", "tokenizer", "off"):
        return value
    raise ValueError(
        f"{name} must be 'auto', 'tokenizer', 'off' or a positive number of "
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
        return mask_candidates(limit, size, range(limit, size), eos, logger)
    if limit == "off":
        return []
    if tokenizer is not None:
        tokenless = ids_without_token(tokenizer, size)
        return mask_candidates(limit, size, tokenless, eos, logger)
    remedy = "Name one with the tokenizer option, or give vocab_limit a number of ids."
    if limit == "tokenizer":
        raise ValueError(
            f"vocab_limit='tokenizer' needs a tokenizer, but none was found. {remedy}"
        )
    logger.warning(
        "vocab_limit=auto masks nothing, as no tokenizer was found. %s", remedy
    )
    return []


def mask_candidates(
    limit: VocabLimit,
    size: int,
    candidates: Collection[int],
    eos: Collection[int],
    logger: Logger,
    known_padding: frozenset[int] = frozenset(),
) -> list[int]:
    """The candidates less the EOS ids; or none, if `auto` is unsure of them.

    `known_padding` was masked before the tokenizer grew, and is not doubted again.
    """
    masked = [i for i in candidates if i not in eos]
    if limit == "auto" and not (
        looks_like_padding(size - len(candidates), size)
        or known_padding.issuperset(masked)
    ):
        logger.warning(
            "vocab_limit=auto masks nothing: %d of %d ids have no token (%s), but they "
            "do not look like padding, and may be timestamps or image or audio codes. "
            "Set vocab_limit to 'tokenizer' to mask them, or to 'off' to silence this.",
            len(masked),
            size,
            format_ids(masked),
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


def log_unmasked(
    logger: Logger, source: str, ids: Collection[int], remedy: str
) -> None:
    """Say in one line that the weights of `source` have unmasked these ids."""
    logger.warning(
        "vocab_limit=auto no longer masks %d ids (%s): %s changed their rows and "
        "brought no tokenizer, so they may be new tokens. To keep the mask, set "
        "VLLM_VOCAB_LIMIT=tokenizer, or %s.",
        len(ids),
        format_ids(ids),
        source,
        remedy,
    )


def merge_masks(
    limit: VocabLimit, size: int, given: Iterable[int], limited: Iterable[int]
) -> list[int]:
    """The user's `masked_token_ids` and those of `limit`, in order.

    Raises `ValueError` if that is every id.
    """
    if len(masked := set(given)) >= size:
        raise ValueError(
            f"masked_token_ids has all {size} ids, which leaves no token to sample. "
            "Remove some."
        )
    masked.update(limited)
    if len(masked) >= size:
        raise ValueError(
            f"vocab_limit={limit} and masked_token_ids together leave no token to "
            "sample. Relax one of them."
        )
    return sorted(masked)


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
