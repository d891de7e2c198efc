# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which rows are padding, and what a mask on them rules out."""

import math
from collections.abc import Collection, Iterable, Mapping

from .id_ranges import format_ids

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


def merge_eos_ids(*configured: int | Iterable[int] | None) -> set[int]:
    """All ids of these `eos_token_id` settings, each an id, a list or unset."""
    ids: set[int] = set()
    for value in configured:
        ids.update([value] if isinstance(value, int) else value or ())
    return ids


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
