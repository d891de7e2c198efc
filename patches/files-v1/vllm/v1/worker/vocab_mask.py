# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps one vocabulary mask on all ranks, and lets it follow the weights."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from vllm.config import ModelConfig
from vllm.config.vocab_limit import (
    configured_eos_ids,
    masks_by_tokenizer,
    needs_tokenizer,
    set_limit_ids,
)
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.saved import SavedTokenizers
from vllm.transformers_utils.repo_utils import get_non_weight_snapshot_path
from vllm.vocab.limit import mask_candidates
from vllm.vocab.rows import Padding, RowPolicy
from vllm.vocab.token_ids import TokenIds

logger = init_logger(__name__)

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Mask:
    limit_ids: frozenset[int]
    padding: Padding | None
    tokens: TokenIds | None = None
    """Those of the tokenizer that it follows; None for the engine's own."""
    folder: str | None = None
    """Where that tokenizer is, if it came from files."""


class VocabMask:
    """The first rank decides, since the others may not have the tokenizer's files.

    So all ranks must construct it and update it together.
    """

    def __init__(self, runner: Any) -> None:
        """Call it before the model is built. Raises if the ranks differ in size."""
        self._runner = runner
        config: ModelConfig = runner.model_config
        self._tokenizer_is_named = config.tokenizer != config.model
        self._is_told = self._tokenizer_is_named
        """Whether the user chose the tokenizer that the mask follows."""
        self._saved = SavedTokenizers(
            config, trust_remote_code=config.trust_remote_code, decodes=False
        )
        own = _Mask(frozenset(config.vocab_limit_ids or ()), config.vocab_padding)
        size, masked, self._mask = _from_first_rank(
            (config.get_vocab_size(), config.masked_token_ids, own)
        )
        if size != config.get_vocab_size():
            raise ValueError(
                f"This rank would load {config.get_vocab_size()} vocabulary rows, and "
                f"the first rank {size}. Give every node the same model files, the "
                "tokenizer's included, and the same options."
            )
        self._masked_at_start = frozenset(masked or ())
        self._end_at_start = (self._mask.padding or Padding()).start or 0
        if (masked, self._mask) != (config.masked_token_ids, own):
            logger.info("Taking the first rank's mask of %d ids.", len(masked or ()))
            config.masked_token_ids = masked
            self._write_config(self._mask)

    @classmethod
    def of(cls, runner: object) -> "VocabMask | None":
        """None for a model runner that masks nothing, as a plugin's may."""
        return cls(runner) if hasattr(runner, "masked_token_ids") else None

    def state(self) -> dict[str, Any]:
        """What the front end needs to know of it, as plain data."""
        config, mask = self._runner.model_config, self._mask
        return {
            "masked_token_ids": config.masked_token_ids or [],
            "vocab_limit_ids": list(mask.limit_ids),
            "tokens": mask.tokens and mask.tokens.to_data(),
            "folder": mask.folder,
        }

    def update(self, tokenizer: str | dict[str, Any] | TokenizerLike) -> None:
        """Follow this tokenizer. Raises `ValueError` if it cannot be read."""
        decided: _Mask | str | None = None
        if _is_first_rank():
            try:
                decided = self._decide(tokenizer) or "It has no tokenizer files."
            except Exception as e:
                decided = repr(e)
        if not isinstance(decided := _from_first_rank(decided), _Mask):
            raise ValueError(
                f"update_vocab_mask cannot read the tokenizer {tokenizer!r:.200}, so "
                f"the mask is unchanged. Pass a tokenizer or its folder. {decided}"
            )
        self._install(decided)
        self._is_told = True

    @contextmanager
    def following(self, weights_path: str | None) -> Iterator[None]:
        """Follow the tokenizer of the folder that is reloaded, unless that fails."""
        before = self._mask
        decided = self._for_reload(weights_path) if _is_first_rank() else None
        self._install(_from_first_rank(decided) or before)
        try:
            yield
        except BaseException:
            self._install(before)
            raise
        if decided is not None:
            self._is_told = self._tokenizer_is_named

    def _for_reload(self, weights_path: str | None) -> _Mask | None:
        """The mask for this reload, or None to keep the present one."""
        config: ModelConfig = self._runner.model_config
        if config.runner_type != "generate" or not needs_tokenizer(config):
            return None
        if weights_path is None and self._is_told:
            return None
        source = str(weights_path or config.model)
        try:
            if weights_path is not None:
                source = get_non_weight_snapshot_path(source, token=config.hf_token)
            return self._decide(source, keep_own_tokens=self._tokenizer_is_named)
        except Exception as e:
            logger.warning(
                "The vocabulary mask is unchanged, as the tokenizer in %s cannot be "
                "read. If it has new tokens, call update_vocab_mask. Cause: %r",
                source,
                e,
            )
            return None

    def _decide(
        self,
        tokenizer: str | dict[str, Any] | TokenizerLike,
        keep_own_tokens: bool = False,
    ) -> _Mask | None:
        """The mask for this tokenizer, or None if it is a folder without one."""
        config: ModelConfig = self._runner.model_config
        size, limit, folder = config.get_vocab_size(), config.vocab_limit, None
        if isinstance(tokenizer, str):
            if (saved := self._saved.read(tokenizer)) is None:
                return None
            tokens, folder = saved.ids, tokenizer
        elif isinstance(tokenizer, dict):
            tokens = TokenIds.from_data(tokenizer)
        else:
            tokens = TokenIds.of(tokenizer, size)
        if tokens == self._mask.tokens:
            return dataclasses.replace(self._mask, folder=folder)

        eos, limit_ids = configured_eos_ids(config), self._mask.limit_ids
        if masks_by_tokenizer(self._runner.vllm_config):
            known, candidates = self._masked_at_start, tokens.tokenless
            if keep_own_tokens:
                candidates &= known
            masked = mask_candidates(limit, size, candidates, eos, logger, known)
            limit_ids = frozenset(masked)
        # Prompts keep the engine's tokenizer, so its tokens still need their rows.
        end = max(tokens.end, self._end_at_start)
        return _Mask(limit_ids, Padding.above(end, limit, eos), tokens, folder)

    def _install(self, mask: _Mask) -> None:
        """Make it the runner's mask, and the embedding layers' rule for updates."""
        if mask == self._mask:
            return
        config = self._write_config(mask)
        size, masked = config.get_vocab_size(), config.masked_token_ids or ()
        policy = RowPolicy(size, mask.padding or Padding(), frozenset(masked))
        for layer in self._runner.get_model().modules():
            if getattr(layer, "row_policy", RowPolicy()).size == size:
                layer.row_policy = policy

    def _write_config(self, mask: _Mask) -> ModelConfig:
        """Give the mask to the runner. Returns its config, which may be a new one."""
        runner = self._runner
        config: ModelConfig = runner.model_config
        # A replaced config has lost which of its masked ids are not the user's.
        config.vocab_limit_ids = set(self._mask.limit_ids)
        set_limit_ids(config, mask.limit_ids)
        config.vocab_padding = mask.padding
        self._mask = dataclasses.replace(
            mask, limit_ids=frozenset(config.vocab_limit_ids)
        )
        masked = config.masked_token_ids
        runner.masked_token_ids = (
            torch.tensor(masked, device=runner.device) if masked else None
        )
        return config


class VocabMaskWorkerMixin:
    """A worker's methods for `collective_rpc`, and for worker extensions."""

    vocab_mask: VocabMask | None = None
    model_config: ModelConfig

    def get_masked_token_ids(self) -> list[int]:
        """The ids that this rank never samples for the base model, in order."""
        return sorted(set(self.model_config.masked_token_ids or ()))

    def get_vocab_mask_state(self) -> dict[str, Any] | None:
        """`VocabMask.state`, or None if this kind of worker has no mask."""
        return self.vocab_mask.state() if self.vocab_mask else None

    def update_vocab_mask(
        self, tokenizer: str | dict[str, Any] | TokenizerLike
    ) -> None:
        """Follow a tokenizer, given as itself, its folder, or `TokenIds.to_data()`."""
        if self.vocab_mask is None:
            raise NotImplementedError(f"{type(self).__name__} has no vocabulary mask.")
        self.vocab_mask.update(tokenizer)

    @contextmanager
    def vocab_mask_following(
        self, weights: object, weights_path: str | None
    ) -> Iterator[None]:
        """Wraps `reload_weights`, whose arguments it takes."""
        if self.vocab_mask is None or weights is not None:
            yield
        else:
            with self.vocab_mask.following(weights_path):
                yield


def _is_first_rank() -> bool:
    groups = get_tp_group(), get_pcp_group(), get_pp_group()
    return all(group.is_first_rank for group in groups)


def _from_first_rank(value: _T) -> _T:
    """The first rank's value, on every rank of this engine."""
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        value = cast(_T, group.broadcast_object(value))
    return value
