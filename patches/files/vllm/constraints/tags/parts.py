# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rewrites a tag's parts, into a form for other processes."""

import base64
import hashlib
import json
import re
import time
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from vllm.grammars import memos
from vllm.grammars.language.nodes import Rules
from vllm.grammars.language.writer import followed_by
from vllm.grammars.places import Places
from vllm.grammars.tags.parts import Case, Part, Piece
from vllm.grammars.tags.styles import Way

from ..compile.libraries.llguidance import LLGuidance
from ..compile.translation import Rewritten, Translation

_QUICK_SECONDS = 0.01
"""A piece that llguidance compiles faster may wait for the step that needs it."""


class PartsJob:
    """A trial of these parts. Its result is a JSON list of what `rewrite` gives."""

    library, kind = "tags", "structural_tag"

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(b"".join(map(key_of, self.parts))).digest()


def key_of(part: Part) -> bytes:
    """A short stand-in for the part, for caches."""
    return part.constraint.key + hashlib.sha256(ascii(part[1:]).encode()).digest()


class RewrittenPart(NamedTuple):
    """It goes to other processes as a JSON list."""

    pieces: list[Any]
    """The fields of each `Piece`. Its grammar is a `Translation`'s data, in base 64."""
    cases: list[Any] | None
    """For XML, the fields of each `Case`."""
    is_slow: bool
    """Whether a piece takes too long to compile in a step."""
    seconds: float
    refusal: str | None
    """Why its spare schema serves, if it is best-effort and cannot be enforced."""

    def unpack(self) -> tuple[list[Piece], list[Case] | None]:
        """The pieces, with a `Translation` as each one's grammar, and any cases."""
        pieces = [Piece(Translation(base64.b64decode(g)), k) for g, k in self.pieces]
        return pieces, self.cases and [_case(*each) for each in self.cases]


def _case(named: Any, required: Any, others: Any, needs: Any, *counts: Any) -> Case:
    return Case(
        {key: [Way(*way) for way in ways] for key, ways in named.items()},
        required,
        [(piece, [Way(*way) for way in ways]) for piece, ways in others],
        [(key, other) for key, other in needs],
        *counts,
    )


class WithTail(NamedTuple):
    """Stands for a piece and the text after it, wherever that is compiled."""

    piece: Piece
    tail: bytes
    head: str = ""
    """Text before the piece, if that `may_have_a_head`."""
    library: str = "llguidance"
    kind: str = "structural_tag"

    @property
    def key(self) -> bytes:
        key: bytes = self.piece.grammar.key
        return key + repr((self.head, self.tail)).encode()

    def unpack(self) -> Rewritten:
        """The rewritten grammar of them all."""
        found: Rewritten = self.piece.grammar.unpack()
        text = found.text
        if self.tail:
            text = followed_by(text, self.tail.decode(), self.piece.kind == "regex")
        if self.head:
            head = "".join(f"\\x{{{ord(each):x}}}" for each in self.head)
            inner = f"\n{text}".replace("\nstart:", "\nentered:")
            text = f"start: /{head}/ entered{inner}"
        return found._replace(text=text)


def may_have_a_head(piece: Piece) -> bool:
    """Whether text can be put before the piece's grammar, without changing it."""
    found: Rewritten = piece.grammar.unpack()
    text = f"\n{found.text}"
    is_plain = "\nstart:" in text and "%ignore" not in text and not found.places
    return is_plain and len(re.findall(r"\bstart\b|\bentered\b", text)) == 1


def rewrite(part: Part, library: LLGuidance) -> RewrittenPart:
    """The part's pieces, each compiled once. Raises `ValueError` with the cause."""
    start, refusal = time.thread_time(), None
    try:
        found = _Rewriter(library).rewrite(part)
    except Exception as e:  # A careless schema may have anything in it.
        if part.spare is None or isinstance(e, MemoryError):
            raise
        last = None if part.spare == "{}" else "{}"
        spare = Part(replace(part.constraint, text=part.spare), part.style, last)
        found, refusal = rewrite(spare, library)[:3], str(e)
    return RewrittenPart(*found, time.thread_time() - start, refusal)


class _Rewriter:
    """The readers are imported late, as an engine that gets translations needs none."""

    def __init__(self, library: LLGuidance) -> None:
        self._library = library
        self._numbers: dict[Piece, int] = {}
        self._is_slow = self._has_any_layout = False

    def rewrite(self, part: Part) -> tuple[list[Piece], list[Case] | None, bool]:
        from vllm.grammars.dialects import within_the_stack
        from vllm.grammars.schema.grammar import SchemaReader, is_for_llguidance
        from vllm.grammars.tags.arguments import read_arguments

        constraint, cases = part.constraint, None
        schema = (
            json.loads(constraint.text) if constraint.kind == "json_schema" else None
        )
        if schema is None or (is_for_llguidance(schema) and not part.style):
            kind = "regex" if constraint.kind in ("regex", "choice") else "grammar"
            self._add(self._library.rewrite(constraint), kind)
            return list(self._numbers), None, self._is_slow
        self._has_any_layout = constraint.has_any_layout
        with memos.bounded(), within_the_stack():
            alphabet = self._library.alphabet
            reader = SchemaReader(schema, constraint, alphabet, part.is_best_effort)
            if part.style:
                cases = read_arguments(reader, part.style, self._add_rules)
            else:
                kind = "object" if schema.get("type") == "object" else "json"
                self._add_rules(*reader.read(), kind)
        return list(self._numbers), cases, self._is_slow

    def _add_rules(self, rules: Rules, places: Places | None, kind: str) -> int:
        from vllm.grammars.dialects import written

        is_json = kind != "regex"
        text = written(rules, self._library.alphabet, is_json)
        return self._add(
            Rewritten(text, places, is_json and self._has_any_layout), kind
        )

    def _add(self, rewritten: Rewritten, kind: str) -> int:
        data = rewritten.pack(b"")
        data = hashlib.sha256(data).digest() + data
        if (piece := Piece(base64.b64encode(data).decode(), kind)) not in self._numbers:
            self._numbers[piece] = len(self._numbers)
            start = time.thread_time()
            self._library.compile(rewritten.text, kind)
            self._is_slow |= time.thread_time() - start > _QUICK_SECONDS
        return self._numbers[piece]
