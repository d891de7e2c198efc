# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps one vocabulary mask on all ranks, and lets it follow the weights."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import torch

from vllm.config import ModelConfig
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.tokenizers import TokenizerLike
from vllm.transformers_utils.repo_utils import get_non_weight_snapshot_path
from vllm.vocab.limit import log_unmasked, mask_candidates
from vllm.vocab.padding_watch import PaddingWatch
from vllm.vocab.rows import Padding, RowPolicy
from vllm.vocab.token_sets import TokenIds
from vllm.vocab.v1.config.apply_limit import (
    extra_ids,
    masks_by_tokenizer,
    needs_tokenizer,
    set_limit_ids,
)
from vllm.vocab.v1.config.padding_mask import configured_eos_ids
from vllm.vocab.v1.saved_tokenizers import SavedTokenizers, TokenizerFiles, pack

logger = init_logger(__name__)

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Mask:
    """The mask and the padding that follow from one tokenizer."""

    limit_ids: frozenset[int]
    padding: Padding | None
    tokens: TokenIds | None = None
    """The ids of the tokenizer that the mask follows; None for the engine's own."""
    files: TokenizerFiles = dataclasses.field(default_factory=dict)
    """That tokenizer's files, if front ends need it to decode. Its folder may soon be
    gone.
    """

    @cached_property
    def digest(self) -> str | None:
        """A digest of `files`, by which a front end knows if it has them already."""
        content = b"".join(self.files.values())
        return hashlib.sha256(content).hexdigest() if content else None


class VocabMask:
    """One rank's copy of the vocabulary mask.

    The first rank decides the mask, since the others may not have the tokenizer's
    files. So all ranks must construct it and update it together.
    """

    def __init__(self, runner: Any) -> None:
        """Take the first rank's mask. Call it before the model is built.

        Raises if the ranks' vocabulary sizes differ.
        """
        self._runner = runner
        config: ModelConfig = runner.model_config
        self._tokenizer_is_named = config.tokenizer != config.model
        self._is_told = self._tokenizer_is_named
        """Whether the user chose the tokenizer that the mask follows."""
        self._is_stated = config.vocab_limit not in ("auto", "off")
        """Whether the user has said which ids are padding, whatever their weights."""
        self._watch: PaddingWatch | None = None
        self._trained = frozenset[int]()
        """The ids that are not masked because an update has changed their rows."""
        self._has_logged = False
        self.weights_are_asleep = False
        """While true, the weights' memory is unmapped, and must not be read."""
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
        self._applied_ids = self._mask.limit_ids
        """Which of the config's masked ids are not the user's."""
        self._masked_at_start = frozenset(masked or ())
        self._end_at_start = (self._mask.padding or Padding()).start or 0
        if (masked, self._mask) != (config.masked_token_ids, own):
            logger.info("Taking the first rank's mask of %d ids.", len(masked or ()))
            config.masked_token_ids = masked
            self._write_config(self._mask, self._mask.padding)

    @classmethod
    def of(cls, runner: object) -> "VocabMask | None":
        """The runner's mask; None if the runner masks nothing, as a plugin's may."""
        return cls(runner) if hasattr(runner, "masked_token_ids") else None

    def watch_weights(self) -> None:
        """Copy the padding rows, to notice later changes, and install the mask.

        Call it when the model has weights that belong to the mask's tokenizer.
        """
        self._watch, self._trained = None, frozenset()
        ids = self._mask.limit_ids.difference(extra_ids(self._runner.model_config))
        if ids and not self._is_stated:
            shards = [
                (layer, range(held.org_vocab_start_index, held.org_vocab_end_index))
                for layer in self._runner.get_model().modules()
                if (held := getattr(layer, "shard_indices", None))
                and layer.org_vocab_size > max(ids)
            ]
            self._watch = PaddingWatch(ids, shards)
        self._install(self._mask)

    def compare_weights(self) -> bool:
        """Unmask the rows that differ on any rank. False if that has to wait."""
        if self._watch is None:
            return True
        own = None if self.weights_are_asleep else self._watch.changed_ids()
        if None in (found := _from_all_ranks(own)):
            return False
        trained = frozenset[int]().union(*filter(None, found))
        if trained != self._trained:
            if trained and not self._has_logged and _is_first_rank():
                self._has_logged = True
                remedy = "call update_vocab_mask(tokenizer)"
                log_unmasked(logger, "a weight update", trained, remedy)
            self._trained = trained
            self._install(self._mask)
        return True

    def state(self, compare: bool, known_digest: str | None) -> dict[str, Any]:
        """What a front end needs to know of the mask, as plain data."""
        is_settled = not compare or self.compare_weights()
        config, mask = self._runner.model_config, self._mask
        sends_files = mask.digest != known_digest and _is_first_rank()
        return {
            "masked_token_ids": config.masked_token_ids or [],
            "vocab_limit_ids": list(self._applied_ids),
            "tokens": mask.tokens and mask.tokens.to_data(),
            "digest": mask.digest,
            "files": mask.files if sends_files else {},
            "is_stated": self._is_stated,
            "is_watched": self._watch is not None,
            "is_settled": is_settled,
        }

    def update(self, tokenizer: str | dict[str, Any] | TokenizerLike) -> None:
        """Mask by this tokenizer. Raises `ValueError` if it cannot be read."""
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
        self._is_told = self._is_stated = True
        self._mask = decided
        self.watch_weights()

    @contextmanager
    def following(self, weights_path: str | None) -> Iterator[None]:
        """Wrap a reload of weights, so that the mask follows their tokenizer.

        If the reload fails, the old mask is restored.
        """
        before, trained = self._mask, self._trained
        decided = self._for_reload(weights_path) if _is_first_rank() else None
        if decided := _from_first_rank(decided):
            self._trained = frozenset()
        self._install(decided or before, bool(decided) or weights_path is None)
        try:
            yield
        except BaseException:
            self._trained = trained
            self._install(before)
            raise
        if decided:
            self._is_told = self._tokenizer_is_named
            self.watch_weights()
        else:
            self._install(before)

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
        size, limit = config.get_vocab_size(), config.vocab_limit
        if isinstance(tokenizer, str):
            if (saved := self._saved.read(tokenizer)) is None:
                return None
            tokens = saved.ids
        elif isinstance(tokenizer, dict):
            tokens = TokenIds.from_data(tokenizer)
        else:
            tokens = TokenIds.of(tokenizer, size)
        if isinstance(tokenizer, dict):
            files = tokenizer.get("files", {})
        else:
            files = pack(tokenizer) if self._saved.needs_decoder(tokens) else {}
        if tokens == self._mask.tokens:
            return dataclasses.replace(self._mask, files=files)

        eos, limit_ids = configured_eos_ids(config), self._mask.limit_ids
        if masks_by_tokenizer(self._runner.vllm_config):
            known, extra = self._masked_at_start, extra_ids(config)
            candidates = tokens.tokenless.difference(extra)
            if keep_own_tokens:
                candidates &= known
            masked = mask_candidates(limit, extra.start, candidates, eos, logger, known)
            limit_ids = frozenset(masked)
        # Prompts keep the engine's tokenizer, so its tokens still need their rows.
        end = max(tokens.end, self._end_at_start)
        return _Mask(limit_ids, Padding.above(end, limit, eos), tokens, files)

    def _install(self, mask: _Mask, fits_next_weights: bool = False) -> None:
        """Give `mask` to the runner, and to the embedding layers' rule for updates."""
        padding = mask.padding
        generates = self._runner.model_config.runner_type == "generate"
        if padding and generates and not (fits_next_weights or self._is_stated):
            padding = dataclasses.replace(padding, may_have_grown=True)
        config = self._write_config(mask, padding)
        extra, masked = extra_ids(config), frozenset(config.masked_token_ids or ())
        policy = RowPolicy(extra.start, padding or Padding(), masked, len(extra))
        for layer in self._runner.get_model().modules():
            if getattr(layer, "row_policy", RowPolicy()).size == policy.size:
                layer.row_policy = policy

    def _write_config(self, mask: _Mask, padding: Padding | None) -> ModelConfig:
        """Give the mask to the runner. Returns its config, which may be a new one."""
        runner = self._runner
        config: ModelConfig = runner.model_config
        # A replaced config has lost which of its masked ids are not the user's.
        config.vocab_limit_ids = set(self._applied_ids)
        if mask.limit_ids or config.masked_token_ids:
            set_limit_ids(config, mask.limit_ids - self._trained)
        config.vocab_padding = padding
        self._mask, self._applied_ids = mask, frozenset(config.vocab_limit_ids)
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

    def get_vocab_mask_state(
        self, compare: bool, known_digest: str | None
    ) -> dict[str, Any] | None:
        """`VocabMask.state`, or None if this kind of worker has no mask.

        With `compare`, which looks for changed padding rows, all ranks must call it.
        """
        return self.vocab_mask.state(compare, known_digest) if self.vocab_mask else None

    def compare_vocab_weights(self) -> bool:
        """`VocabMask.compare_weights`. All ranks must call it."""
        return self.vocab_mask is None or self.vocab_mask.compare_weights()

    def watch_vocab_weights(self) -> None:
        """Start watching the padding rows. Call it once the model is loaded."""
        if self.vocab_mask:
            self.vocab_mask.watch_weights()

    def set_weights_asleep(self, are_asleep: bool) -> None:
        """Note whether the weights are unmapped: before they go, and once back."""
        if self.vocab_mask:
            self.vocab_mask.weights_are_asleep = are_asleep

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
        """Wrap `reload_weights`, with its arguments, so that the mask follows."""
        if self.vocab_mask is None or weights is not None:
            yield
        else:
            with self.vocab_mask.following(weights_path):
                yield


def creates_vocab_mask(load_model: Callable[..., None]) -> Callable[..., None]:
    """Decorates a worker's `load_model`, to give the worker its `vocab_mask`."""

    @wraps(load_model)
    def with_a_mask(worker: Any, **options: Any) -> None:
        worker.vocab_mask = VocabMask.of(worker.model_runner)
        load_model(worker, **options)
        worker.watch_vocab_weights()

    return with_a_mask


def _is_first_rank() -> bool:
    groups = get_tp_group(), get_pcp_group(), get_pp_group()
    return all(group.is_first_rank for group in groups)


def _from_all_ranks(value: _T) -> list[_T]:
    """Each rank's value, on every rank of this engine."""
    values = [value]
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            parts: list[list[_T]] = [[]] * group.world_size
            torch.distributed.all_gather_object(parts, values, group.cpu_group)
            values = [each for part in parts for each in part]
    return values


def _from_first_rank(value: _T) -> _T:
    """The first rank's value, on every rank of this engine."""
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        value = cast(_T, group.broadcast_object(value))
    return value
