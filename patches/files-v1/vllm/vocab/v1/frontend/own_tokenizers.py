# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds what an adapter's tokenizer has that the base model's lacks.

Trainers save a copy of the base's tokenizer beside most adapters. So only a difference
counts: one from the engine's tokenizer, and from the model's own if that is another.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vllm.config import ReasoningConfig, VllmConfig
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers import (
    TokenizerLike,
    cached_get_tokenizer,
    cached_tokenizer_from_config,
)
from vllm.tokenizers.hf import HfTokenizer
from vllm.vocab.padding import merge_eos_ids
from vllm.vocab.token_sets import is_placeholder, ordinary_tokens
from vllm.vocab.v1.config.tokenizer_recipe import (
    ReasoningIds,
    TokenizerRecipe,
    pack_changes,
)
from vllm.vocab.v1.saved_tokenizers import digest_of_tokenizer
from vllm.vocab.v1.tokenizer_settings import (
    Templates,
    TokenizerSettings,
    templates_by_name,
)


@dataclass(frozen=True)
class OwnTokenizer:
    tokenizer: TokenizerLike
    recipe: TokenizerRecipe | None
    """None if only the templates differ."""
    templates: Templates
    """Empty if they are the base's."""
    adds_tokens: bool


class OwnTokenizers:
    """Compares adapters' folders with one engine, which must have a tokenizer."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._config = vllm_config.model_config
        self._reasoning = vllm_config.reasoning_config
        self._engines: Any = cached_tokenizer_from_config(self._config)

    def read(self, folder: str) -> tuple[OwnTokenizer | None, list[str]]:
        """The folder's tokenizer if it differs, and what of it cannot be served.

        Raises `ValueError` if none of it can, or whatever a broken file raises.
        """
        saved = TokenizerSettings.read(folder)
        ids = saved.ids
        new = self._new_tokens(ids)
        rows = self._config.get_vocab_size()
        rowless = [text for text, i in new.items() if i >= rows]
        templates = saved.templates if self._is_new_template(saved.templates) else {}
        ids = self._engines.get_vocab() | ids
        roles = {
            role: text
            for role, text in saved.roles.items()
            if ids.get(text, rows) < rows
            and all(getattr(base, role, None) != text for base in self._bases())
        }
        more_eos = [i for i in saved.eos_ids if i < rows and i not in self._eos_ids]
        if not (new or templates or roles or more_eos):
            return None, []
        self._check_fit(saved, bool(new))

        left_out = []
        if rowless:
            left_out.append(f"the model has no row for its token {rowless[0]!r}")
            written = "".join(templates.values())
            if saved.roles.get("eos_token") in rowless or any(
                text in written for text in rowless
            ):
                templates = {}
                left_out.append("its chat template needs such a token")
        templates = self._with_tools(templates)
        eos = ids[roles["eos_token"]] if "eos_token" in roles else None
        ends = [eos, self._engines.eos_token_id, *more_eos]
        eos_ids = tuple(dict.fromkeys(i for i in ends if i is not None))
        adds_tokens = len(new) > len(rowless)
        if not (adds_tokens or roles or more_eos):
            own = OwnTokenizer(self._engines, None, templates, False)
            return own if templates else None, left_out
        added = self._added(saved, rows) if adds_tokens else {}
        recipe = TokenizerRecipe(eos_ids, pack_changes(added, roles))
        tokenizer = None
        if not any(text in saved.ordinary for text in new):
            with suppress(ValueError):  # It has renamed tokens, or left a gap.
                tokenizer = recipe.build(self._config)
        if tokenizer is None:
            digest = digest_of_tokenizer(folder)
            recipe = TokenizerRecipe(eos_ids, digest=digest, folder=folder)
            tokenizer = recipe.build(self._config)
        recipe = replace(recipe, reasoning_ids=self._reasoning_ids(tokenizer))
        return OwnTokenizer(tokenizer, recipe, templates, adds_tokens), left_out

    def _bases(self) -> Iterator[Any]:
        """The engine's tokenizer, and then the model's own, if that is another."""
        yield self._engines
        if self._models is not None:
            yield self._models

    @cached_property
    def _models(self) -> TokenizerLike | None:
        config = self._config
        if config.tokenizer == config.model and isinstance(self._engines, HfTokenizer):
            return None
        try:
            tokenizer = cached_get_tokenizer(
                config.model,
                tokenizer_mode="hf",
                revision=config.revision,
                trust_remote_code=config.trust_remote_code,
            )
        except Exception:  # It need not have one.
            return None
        return None if is_placeholder(tokenizer) else tokenizer

    @cached_property
    def _eos_ids(self) -> set[int]:
        listed = self._config.try_get_generation_config().get("eos_token_id")
        return merge_eos_ids(self._engines.eos_token_id, listed)

    def _new_tokens(self, ids: dict[str, int]) -> dict[str, int]:
        for base in self._bases():
            vocab = base.get_vocab()
            if not (
                ids := {text: i for text, i in ids.items() if vocab.get(text) != i}
            ):
                break
        return ids

    def _is_new_template(self, templates: Templates) -> bool:
        def stripped(each: Templates) -> Templates:
            return {name: text.strip() for name, text in each.items()}

        for base in self._bases() if templates else ():
            if not isinstance(base, HfTokenizer):
                continue
            own = stripped(templates)
            if own == stripped(templates_by_name(base.chat_template)):
                return False
            # A multimodal model's is its processor's.
            used = resolve_chat_template(base, None, None, model_config=self._config)
            if own == stripped(templates_by_name(used)):
                return False
        return bool(templates)

    def _with_tools(self, templates: Templates) -> Templates:
        """These, and the base's for requests with tools if they would drop those."""
        if not templates or any("tools" in text for text in templates.values()):
            return templates
        bases = resolve_chat_template(
            self._engines, None, [], model_config=self._config
        )
        return (
            {"tool_use": bases} | templates if bases and "tools" in bases else templates
        )

    def _reasoning_ids(self, tokenizer: TokenizerLike) -> ReasoningIds | None:
        """The markers of a thinking budget, if the engine's tokenizer has others."""
        if (engines := self._reasoning) is None or not engines.enabled:
            return None
        own = ReasoningConfig(
            reasoning_parser=engines.reasoning_parser,
            reasoning_start_str=engines.reasoning_start_str,
            reasoning_end_str=engines.reasoning_end_str,
        )
        own.initialize_token_ids(self._config, tokenizer)
        ids = ReasoningIds.of(own)
        return ids if own.enabled and ids != ReasoningIds.of(engines) else None

    def _check_fit(self, saved: TokenizerSettings, has_new_tokens: bool) -> None:
        if not isinstance(self._engines, HfTokenizer):
            raise ValueError("the engine's is not one of transformers")
        can_tell = has_new_tokens and saved.ordinary
        if can_tell and not ordinary_tokens(self._engines) <= saved.ids.items():
            raise ValueError("it does not extend the engine's")

    def _added(self, saved: TokenizerSettings, rows: int) -> dict[int, dict[str, Any]]:
        """The added tokens that the engine's tokenizer lacks, and that have a row."""
        known = {i: t.content for i, t in self._engines.added_tokens_decoder.items()}
        # Scripts pad with "!", which must not become a special token for that.
        if pad := saved.pad_token:
            known.setdefault(self._engines.get_vocab().get(pad), pad)
        return {
            i: token
            for i, token in saved.added.items()
            if i < rows and known.get(i) != token["content"]
        }
