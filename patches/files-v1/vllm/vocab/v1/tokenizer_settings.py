# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads what a folder says of tokens, templates and EOS ids, as plain data.

It loads no tokenizer, so it is quick, and runs none of the folder's code.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.vocab.padding import merge_eos_ids

SETTINGS_FILES = (
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
"""What is read here, beside a tokenizer's own files."""

_TOKEN_FIELDS = ("content", "special", "normalized", "lstrip", "rstrip", "single_word")

Templates = dict[str, str]
"""Chat templates by name. The one that needs no name is "default"."""


@dataclass(frozen=True)
class TokenizerSettings:
    added: dict[int, dict[str, Any]]
    """The arguments of each `AddedToken`, by id."""
    ordinary: dict[str, int]
    """The other tokens' ids. Empty without a tokenizer.json."""
    roles: dict[str, str]
    """The text of `bos_token` and `eos_token`."""
    pad_token: str | None
    templates: Templates
    eos_ids: list[int]
    """Those in generation_config.json."""

    @classmethod
    def read(cls, folder: str) -> "TokenizerSettings":
        """The folder's settings. Raises whatever reading a broken file raises."""

        def read(name: str) -> dict[str, Any]:
            path = Path(folder, name)
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

        config = read("special_tokens_map.json") | read("tokenizer_config.json")
        whole = read("tokenizer.json")
        listed = {i: {"content": text} for text, i in read("added_tokens.json").items()}
        listed |= {token["id"]: token for token in whole.get("added_tokens", ())}
        listed |= {int(i): t for i, t in config.get("added_tokens_decoder", {}).items()}
        vocab = whole.get("model", {}).get("vocab", {})
        if isinstance(vocab, list):  # Unigram has pairs of text and score.
            vocab = {text: i for i, (text, _) in enumerate(vocab)}
        roles = {role: _text(config.get(role)) for role in ("bos_token", "eos_token")}
        inline = (config | read("chat_template.json")).get("chat_template")
        return cls(
            {
                i: {name: token[name] for name in _TOKEN_FIELDS if name in token}
                for i, token in sorted(listed.items())
            },
            {text: i for text, i in vocab.items() if i not in listed},
            {role: text for role, text in roles.items() if text},
            _text(config.get("pad_token")),
            _read_template_files(folder) or templates_by_name(inline),
            sorted(merge_eos_ids(read("generation_config.json").get("eos_token_id"))),
        )

    @property
    def ids(self) -> dict[str, int]:
        """The id of each token that the files list."""
        return self.ordinary | {token["content"]: i for i, token in self.added.items()}


def templates_by_name(chat_template: Any) -> Templates:
    """The templates in any of the forms that transformers has for them."""
    if isinstance(chat_template, list):
        return {each["name"]: each["template"] for each in chat_template}
    if isinstance(chat_template, dict):
        return dict(chat_template)
    return {"default": chat_template} if chat_template else {}


def _text(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _read_template_files(folder: str) -> Templates:
    named = Path(folder).glob("additional_chat_templates/*.jinja")
    paths = {path.stem: path for path in sorted(named)}
    paths["default"] = Path(folder, "chat_template.jinja")
    texts = {name: p.read_text("utf-8-sig") for name, p in paths.items() if p.exists()}
    return {name: text for name, text in texts.items() if text.strip()}
