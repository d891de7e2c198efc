# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a draft model speculate for a target that has other padding."""

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.vocab.id_ranges import format_ids
from vllm.vocab.rows import Padding
from vllm.vocab.tensors import VocabRowsError, sizes_itself
from vllm.vocab.token_sets import is_placeholder, ordinary_tokens
from vllm.vocab.v1.config.apply_limit import try_get_tokenizer
from vllm.vocab.v1.config.resize import set_vocab_size

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig
    from vllm.tokenizers import TokenizerLike

logger = init_logger(__name__)


def resize_draft(spec: "SpeculativeConfig") -> None:
    """Give a draft model the target's size, unless their tokenizers differ.

    Loading then drops its extra padding, or adds rows that it never proposes.
    Raises `VocabRowsError` if the rows that differ may be more than padding.
    """
    draft, target = spec.draft_model_config, spec.target_model_config
    has_own_vocab = spec.speculator_config.draft_has_own_vocab
    if draft is None or target is None or not has_own_vocab:
        return
    rows, size = draft.get_vocab_size(), target.get_vocab_size()
    if rows == size or not _shares_tokens(draft, target):
        return
    padding = target.vocab_padding or Padding()
    if padding.start is None or not padding.covers(rows, size):
        between = format_ids(range(min(rows, size), max(rows, size)))
        raise VocabRowsError(
            "The target and the draft model need the same vocabulary size, padding "
            f"aside. They have {size} and {rows} rows, and ids {between} are not known "
            "to be padding. Choose a draft with a row for each of the target's tokens, "
            "or give vocab_limit the id at which padding begins."
        )
    if sizes_itself(draft.hf_text_config):
        return
    set_vocab_size(draft, size)
    draft.vocab_padding = padding
    draft.masked_token_ids = list(range(padding.start, size))
    logger.info(
        "The draft model has %d rows and the target %d. They differ only in padding, "
        "so the draft gets the target's size.",
        rows,
        size,
    )


def _shares_tokens(draft: "ModelConfig", target: "ModelConfig") -> bool:
    """False if the draft has a tokenizer of its own, with other ordinary tokens."""
    from vllm.tokenizers import get_tokenizer

    try:
        own: TokenizerLike = get_tokenizer(
            draft.model,
            revision=draft.revision,
            tokenizer_mode=draft.tokenizer_mode,
            trust_remote_code=draft.trust_remote_code,
        )
    except Exception:  # A draft needs none: the engine uses the target's.
        return True
    if is_placeholder(own) or (theirs := try_get_tokenizer(target)) is None:
        return True
    return ordinary_tokens(own) == ordinary_tokens(theirs)
