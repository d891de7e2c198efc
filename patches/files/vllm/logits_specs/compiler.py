# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles constraints with the library that will enforce them.

The checker process loads this module, so it must import neither torch nor vLLM.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cachetools import LRUCache

from .spec import LogitsSpecError, shorten
from .token_table import TokenTable

MAX_COMPILED = 128

# Without it, llguidance allows only one tokenization of a fixed string, which
# leaves nothing when another processor bans that one.
_ANY_TOKENIZATION = '\n%llguidance {"no_forcing": true}\n'
# Given free whitespace, a weak model emits nothing else.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


@dataclass(frozen=True)
class Constraint:
    library: str
    """llguidance, lm_format_enforcer or outlines."""
    kind: str
    """regex, json_schema, grammar or choice. The text of a schema or choice is JSON."""
    text: str

    @property
    def key(self) -> bytes:
        return hashlib.sha256(
            f"{self.library} {self.kind} {self.text}".encode()
        ).digest()


class Compiler:
    """Holds one tokenizer's tables, and the most recently used constraints."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table
        self.compiled: LRUCache[bytes, Any] = LRUCache(MAX_COMPILED)

    def prepare(self, library: str) -> None:
        """Import `library` and build what its constraints share."""
        if library == "llguidance":
            self.guidance_tokenizer  # noqa: B018
        elif library == "outlines":
            self.outlines_vocabulary  # noqa: B018
        else:
            import lmformatenforcer  # noqa: F401

    def compile(self, constraint: Constraint) -> Any:
        """The library's own object, which sequences share and must not change."""
        key = constraint.key
        if key not in self.compiled:
            build = getattr(self, f"_{constraint.library}")
            try:
                self.compiled[key] = build(constraint.kind, constraint.text)
            except MemoryError:
                raise
            except Exception as e:
                cause = _locate(constraint) or str(e) or type(e).__name__
                raise LogitsSpecError(
                    f"cannot compile the {constraint.kind}: {shorten(cause)}"
                ) from None
        return self.compiled[key]

    @cached_property
    def guidance_tokenizer(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        wrapper = TokenizerWrapper(_GuidanceTokens(self.table))
        return LLTokenizer(wrapper, eos_token=self.table.eos_ids)

    def _llguidance(self, kind: str, text: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark

        if kind == "regex":
            if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it.
                raise ValueError(f"lone backslash at position {len(text) - 1}")
            text = f"start: /{regex_to_lark(text, 'd')}/"
        elif kind == "choice":
            literals = (json.dumps(c, ensure_ascii=False) for c in json.loads(text))
            text = "start: CHOICE\nCHOICE: " + " | ".join(literals)
            text = text.replace("\x7f", r"\u007f")
        elif kind == "json_schema":
            schema = json.loads(text, object_hook=_refuse_rounding)
            schema["x-guidance"] = _JSON_STYLE | schema.get("x-guidance", {})
            text = f"start: %json {json.dumps(schema)}"
        matcher = LLMatcher(
            self.guidance_tokenizer,
            text + _ANY_TOKENIZATION,
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        matcher.compute_bitmask()
        if matcher.is_error():
            error = matcher.get_error().replace("<non-verbose/>", "")
            if error.startswith("NoExtension"):
                error = "no text matches it"
            error = re.sub(r"\n.*no_forcing.*", "", error)
            if kind != "grammar":  # Leave out the grammar that it was wrapped in.
                error = error.split("\n   1 |")[0].removeprefix("at 1(8): ")
            raise ValueError(error)
        return matcher

    @cached_property
    def outlines_vocabulary(self) -> Any:
        from outlines_core import Vocabulary

        ids_of: dict[bytes, list[int]] = {}
        for i, text in enumerate(self.table.texts):
            if text:
                ids_of.setdefault(text, []).append(i)
        return Vocabulary(self.table.eos_ids[0], ids_of)

    def _outlines(self, kind: str, text: str) -> Any:
        from outlines_core import Index, json_schema

        if kind == "json_schema":
            text = json_schema.build_regex_from_schema(text)
        return Index(text, self.outlines_vocabulary)

    def _lm_format_enforcer(self, kind: str, text: str) -> Any:
        from lmformatenforcer import JsonSchemaParser, RegexParser

        if kind == "regex":
            return RegexParser(text)
        schema = json.loads(text)
        JsonSchemaParser(schema)  # It holds state, so sequences make their own.
        return schema


class _GuidanceTokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        self.eos_token_id = table.eos_ids[0]
        self.special_token_ids = table.eos_ids
        self.tokens = list(table.texts)
        for i in table.eos_ids:
            self.tokens[i] = f"<eos {i}>".encode()
        self._byte_ids = {t[0]: i for i, t in enumerate(table.texts) if len(t) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Any tokenization will do, as none is forced."""
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


def _refuse_rounding(part: dict[str, Any]) -> dict[str, Any]:
    """Numbers are float64 in llguidance, which would generate a neighbour."""
    listed = part.get("enum")
    for value in [part.get("const"), *(listed if isinstance(listed, list) else ())]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"{value} is beyond 2**53. Use a string or a regex")
    return part


def _locate(constraint: Constraint) -> str | None:
    """The position of a syntax error, where the library's message lacks it."""
    if constraint.kind == "json_schema":
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for

        schema = json.loads(constraint.text)
        try:
            validator_for(schema, default=Draft202012Validator).check_schema(schema)
        except SchemaError as e:
            return f"at {e.json_path}: {e.message}"
    elif constraint.kind == "regex" and constraint.library != "llguidance":
        try:
            re.compile(constraint.text)
        except re.error as e:
            return str(e)
    return None
