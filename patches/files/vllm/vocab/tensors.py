# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the embedding and the head among a checkpoint's tensors."""

from collections.abc import Mapping, Sequence

import regex as re

_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|embeddings?"
    r"|embed)\.weight$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$|^output\.weight$")
_OTHER_PART = re.compile(r"vision|visual|audio|speech|image|talker|codec|\.\d+\.")

# With one of these in its config, a model sizes its tensors by its own rules.
_OWN_SIZE_FIELDS = (
    "additional_vocab_size",
    "embedding_size",
    "padded_vocab_size",
    "speechlm_output_vocab_size",
    "unpadded_vocab_size",
)

Shapes = Mapping[str, Sequence[int]]
"""Tensors' shapes, by name."""


class VocabRowsError(ValueError):
    """A tensor's rows cannot be reconciled with the vocabulary."""


def is_vocab_tensor(name: str) -> bool:
    """Whether the name is that of a language model's input embedding or head."""
    named = _EMBEDDING.search(name) or is_head(name)
    return bool(named) and not _OTHER_PART.search(name)


def is_head(name: str) -> bool:
    """Whether a vocabulary tensor's name is that of the head."""
    return bool(_HEAD.search(name))


def sizes_itself(hf_config: object) -> bool:
    """Whether the model sizes its tensors by another field than `vocab_size`."""
    return any(getattr(hf_config, name, None) for name in _OWN_SIZE_FIELDS)


def require_settable_size(text_config: object, rows: int) -> None:
    """Raise `VocabRowsError` if the config computes its `vocab_size` by itself."""
    attribute = getattr(type(text_config), "vocab_size", None)
    if isinstance(attribute, property) and attribute.fset is None:
        raise VocabRowsError(
            f"The model needs vocab_size={rows}, but {type(text_config).__name__} "
            f"derives {attribute.__get__(text_config)} from other settings. Correct "
            "those in config.json."
        )


def vocab_tensor_rows(shapes: Shapes, size: int) -> dict[str, int]:
    """Rows of the input embedding and the head; empty unless they are beyond doubt."""
    found = {
        name: shape
        for name, shape in shapes.items()
        # A tensor far from the configured size is some other table.
        if len(shape) == 2
        and is_vocab_tensor(name)
        and size / 2 <= shape[0] <= size * 2
    }
    embeddings = {tuple(s) for name, s in found.items() if _EMBEDDING.search(name)}
    if len(embeddings) != 1:
        return {}
    ((_, width),) = embeddings
    # A head of another width is packed, and its first dimension may be too.
    return {name: shape[0] for name, shape in found.items() if shape[1] == width}
