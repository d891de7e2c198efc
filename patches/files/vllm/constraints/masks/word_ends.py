# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bans tokens that lead nowhere, for tokenizers whose spaces only end a word.

In those, a space is only ever the end of a word's last token, and none can come after
any other token. So such a token is banned where a space must follow.
"""

from typing import TYPE_CHECKING

import numpy as np

from vllm.vocab.token_table import TokenTable

if TYPE_CHECKING:
    from llguidance import LLMatcher


def without_unfinished_words(
    matcher: "LLMatcher", bits: bytes, table: TokenTable
) -> bytes:
    """The matcher's bitmask, less the tokens after which none could follow."""
    allowed = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
    follower = None  # What followed the last token will mostly follow this one.
    for token_id in np.flatnonzero(allowed[: len(table.texts)]).tolist():
        if not table.texts[token_id]:
            continue
        if follower is not None and matcher.validate_tokens([token_id, follower]) == 2:
            continue
        ahead = matcher.deep_copy()
        ahead.consume_token(token_id)
        followers = int.from_bytes(ahead.compute_bitmask(), "little")
        if ahead.is_error():
            allowed[token_id] = 0
        else:
            follower = (followers & -followers).bit_length() - 1
    return np.packbits(allowed, bitorder="little").tobytes()
