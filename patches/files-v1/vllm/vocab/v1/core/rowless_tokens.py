# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hides the tokens that the model has no row for from a grammar library."""

import json

from tokenizers import Tokenizer
from transformers import TokenizersBackend


def without_rowless_tokens(
    tokenizer: TokenizersBackend, rows: int
) -> TokenizersBackend:
    """The tokenizer, or a copy without the ids from `rows` on.

    llguidance refuses such ids. Nor may it force one, as that cannot be sampled.
    """
    rowless = {token for token, i in tokenizer.get_vocab().items() if i >= rows}
    if not rowless:
        return tokenizer
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["added_tokens"] = [each for each in spec["added_tokens"] if each["id"] < rows]
    model = spec["model"]
    if isinstance(model["vocab"], list):  # Unigram's, in the order of the ids.
        del model["vocab"][rows:]
    else:
        model["vocab"] = {token: i for token, i in model["vocab"].items() if i < rows}
    if "merges" in model:
        model["merges"] = [
            pair
            for pair in model["merges"]
            if rowless.isdisjoint([*pair, "".join(pair)])
        ]
    return TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        eos_token=tokenizer.eos_token,
    )
