# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The rules of `vocab_limit`: which ids of the output head can be sampled."""

import os
from collections.abc import Collection
from logging import Logger

from .id_ranges import format_ids
from .padding import VocabLimit, looks_like_padding
from .token_ids import Tokenizer
from .token_sets import ids_without_token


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
