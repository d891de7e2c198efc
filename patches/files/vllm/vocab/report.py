# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What an engine would do with a checkpoint's vocabulary, by the engine's own rules."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from typing import Any

from .limit import select_masked_ids
from .padding import VocabLimit
from .rows import Padding, RowPolicy, choose_vocab_size, text_config_key
from .tensors import Shapes, require_settable_size, sizes_itself, vocab_tensor_rows
from .token_ids import Tokenizer
from .token_sets import end_of_tokens


@dataclass(frozen=True)
class Checkpoint:
    """What `vllm vocab` reads of a model."""

    hf_config: Any
    text_config: Any
    """The text model's config: `hf_config` itself, unless that has one nested."""
    shapes: Shapes
    tokenizer: Tokenizer | None
    eos_ids: Collection[int]
    fault: str | None = None
    """Why the engine would refuse the model, whatever its sizes."""


@dataclass
class Report:
    """The result of `vllm vocab`, whose `--json` has these keys. None is unknown."""

    config_vocab_size: int
    checkpoint_rows: dict[str, int]
    """The number of rows of each vocabulary tensor, by name."""
    tokenizer_size: int | None
    """One more than the tokenizer's highest id."""
    loads: bool | None = None
    refusal: str | None = None
    """The engine's error, if the model does not load."""
    vocab_size: int | None = None
    """The size that the model would be built with."""
    masked_token_ids: list[int] = field(default_factory=list)
    tokens_without_rows: dict[int, str] = field(default_factory=dict)
    stock_loads: bool | None = None
    config_edit: dict[str, Any] | None = None
    """What to set in config.json for stock and transformers, if that is of use."""
    notes: list[str] = field(default_factory=list)

    def more_facts(self) -> dict[str, str]:
        """The lines that a subclass adds to the text."""
        return {}


def make_report(checkpoint: Checkpoint, limit: VocabLimit) -> Report:
    """The report for an engine that generates text with this `vocab_limit`.

    Raises `ValueError` if the model has no vocabulary.
    """
    text_config, tokenizer = checkpoint.text_config, checkpoint.tokenizer
    if not isinstance(size := getattr(text_config, "vocab_size", None), int):
        raise ValueError("Its config has no vocab_size. Is it a language model?")
    rows = vocab_tensor_rows(checkpoint.shapes, size) or _far_rows(checkpoint)
    end = None if tokenizer is None else end_of_tokens(tokenizer)
    report = Report(size, rows, end)

    judged = rows
    if not rows:
        report.notes.append("No embedding was found, so the config's size stands.")
    elif {*rows.values()} != {size} and (
        sizes_itself(text_config)
        or getattr(text_config, "draft_vocab_size", None) not in (None, size)
    ):
        report.notes.append("This model sizes its tensors by rules of its own.")
        judged = {}
    try:
        _load(report, checkpoint, judged, limit)
    except ValueError as e:
        report.loads, report.refusal = False, str(e)
        report.vocab_size, report.masked_token_ids = None, []
    if judged:
        report.stock_loads = {*rows.values()} == {size}
        if checkpoint.fault and report.stock_loads:
            report.stock_loads = None
        report.config_edit = _config_edit(checkpoint, {*rows.values()})
    if tokenizer is not None:
        fewest = min(judged.values(), default=size)
        by_id = {i: token for token, i in tokenizer.get_vocab().items() if i >= fewest}
        report.tokens_without_rows = {i: str(by_id[i]) for i in sorted(by_id)}
    return report


def _load(
    report: Report, checkpoint: Checkpoint, rows: dict[str, int], limit: VocabLimit
) -> None:
    """Fill in the report as an engine's start would go, raising the same errors."""
    if checkpoint.fault:
        raise ValueError(checkpoint.fault)
    size, tokenizer = report.config_vocab_size, checkpoint.tokenizer
    padding = Padding.find(tokenizer, limit, checkpoint.eos_ids)
    if rows and vocab_tensor_rows(checkpoint.shapes, size):
        size = choose_vocab_size(size, rows, tokenizer, padding)
    if size != report.config_vocab_size:
        require_settable_size(checkpoint.text_config, size)

    logger, lines = logging.Logger(__name__, logging.WARNING), BufferingHandler(100)
    logger.addHandler(lines)
    masked = select_masked_ids(limit, size, tokenizer, checkpoint.eos_ids, logger)
    report.notes += [line.getMessage() for line in lines.buffer]

    policy = RowPolicy(size, padding, frozenset(masked))
    for name in rows:
        policy.check(name, checkpoint.shapes[name], 0, size, size)
    report.loads = True if rows else None
    report.vocab_size, report.masked_token_ids = size, masked


def _far_rows(checkpoint: Checkpoint) -> dict[str, int]:
    """The vocabulary tensors' rows, where they are too far from the config's size.

    Such a number of rows never replaces the size.
    """
    width = getattr(checkpoint.text_config, "hidden_size", None)
    counts = [rows for rows, *rest in checkpoint.shapes.values() if rest == [width]]
    return vocab_tensor_rows(checkpoint.shapes, max(counts)) if counts else {}


def _config_edit(checkpoint: Checkpoint, counts: set[int]) -> dict[str, Any] | None:
    """The edit of config.json that makes it fit the checkpoint's rows.

    None if no edit is needed, or if the tensors disagree so that none helps.
    """
    if len(counts) != 1:
        return None
    (rows,) = counts
    hf_config, text_config = checkpoint.hf_config, checkpoint.text_config
    edit: dict[str, Any] = {}
    if text_config.vocab_size != rows:
        edit["vocab_size"] = rows
    if (getattr(text_config, "pad_token_id", None) or 0) >= rows:
        edit["pad_token_id"] = None
    if edit and (key := text_config_key(hf_config, text_config)):
        repeats_size = vars(hf_config).get("vocab_size") == text_config.vocab_size
        edit = {key: edit} | ({"vocab_size": rows} if repeats_size else {})
    return edit or None
