# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles `structured_outputs` in the trial process, only to see the cost.

A compiled grammar takes far longer to send than to make, so the engine core compiles
it again. To keep that cheap, xgrammar's trial uses a sample of the vocabulary, and the
whole of it only where the sample suggests that the limit may be near.
"""

import hashlib
import importlib.util
import json
import sys
import time
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Literal

_STRIDE = 64
"""The sample of the vocabulary has one token in this many."""


@dataclass(frozen=True)
class GrammarJob:
    library: Literal["xgrammar", "guidance", "outlines", "xgrammar_parser"]
    """`xgrammar_parser` only parses, so it needs no vocabulary."""
    kind: str
    """The field of `structured_outputs`, for messages."""
    syntax: str
    """json_schema, regex, ebnf, lark, structural_tag, or guidance (llguidance's)."""
    text: str

    @cached_property
    def key(self) -> bytes:
        whole = f"{self.library} {self.syntax} {self.text}"
        return hashlib.sha256(whole.encode(errors="surrogatepass")).digest()


@dataclass
class GrammarCompiler:
    pieces: list[Any] = field(default_factory=list)
    """The tokens by id, as the tokenizer spells them."""
    any_whitespace: bool = True
    safe_seconds: float = 0.0
    """A grammar whose estimated time is lower is not tried on the whole vocabulary."""

    def prepare(self, library: str) -> None:
        """Import the library, and build its tables."""
        if library == "guidance":
            import llguidance  # noqa: F401
        elif library == "xgrammar_parser":
            _import_xgrammar_lightly()
        else:
            _ = self._xgrammar_compilers if library == "xgrammar" else self._outlines

    def compile_anew(self, job: GrammarJob) -> None:
        """Compile the job and drop the result. Raises what the library raises."""
        if job.library == "guidance":  # Its cost does not depend on the vocabulary.
            from llguidance import LLMatcher, grammar_from

            text = job.text
            if job.syntax != "guidance":
                text = grammar_from("grammar", text)
            if error := LLMatcher.validate_grammar(text):
                raise ValueError(error)
        elif job.library == "outlines":  # A sample would save little of its cost.
            from outlines_core import Index, json_schema

            regex = job.text
            if job.syntax == "json_schema":
                regex = json_schema.build_regex_from_schema(job.text)
            Index(regex, self._outlines)
        elif job.library == "xgrammar_parser":
            from xgrammar.grammar import Grammar

            _call_xgrammar(getattr(Grammar, f"from_{job.syntax}"), job)
        else:
            self._compile_with_xgrammar(job)

    def _compile_with_xgrammar(self, job: GrammarJob) -> None:
        method = "compile_grammar" if job.syntax == "ebnf" else f"compile_{job.syntax}"
        on_sample, on_all = (getattr(c, method) for c in self._xgrammar_compilers)
        is_schema = job.syntax == "json_schema"
        options = {"any_whitespace": self.any_whitespace} if is_schema else {}
        start = time.process_time()
        try:
            _call_xgrammar(partial(on_sample, **options), job)
            if (time.process_time() - start) * _STRIDE < self.safe_seconds:
                return
        except (RuntimeError, ValueError):
            pass  # It may name a token that the sample lacks.
        _call_xgrammar(partial(on_all, **options), job)

    @cached_property
    def _tables(self) -> tuple[Any, Any]:
        """A `TokenizerInfo` for the sample, and one for the whole vocabulary."""
        _import_xgrammar_lightly()
        from xgrammar.tokenizer_info import TokenizerInfo, VocabType

        pieces = self.pieces
        kind = VocabType.BYTE_LEVEL if "Ġ" in pieces else VocabType.BYTE_FALLBACK
        whole = TokenizerInfo(pieces, kind, stop_token_ids=[0])
        texts = whole.decoded_vocab
        # Single bytes reach every state, and long tokens cost an ambiguous one most.
        sample = {*texts[::_STRIDE], *(text for text in texts if len(text) == 1)}
        sample.update(sorted(texts, key=len)[-8:])
        return TokenizerInfo(sorted(sample), VocabType.RAW, stop_token_ids=[0]), whole

    @cached_property
    def _xgrammar_compilers(self) -> tuple[Any, Any]:
        sample, whole = self._tables
        from xgrammar.compiler import GrammarCompiler as Compiler

        return (
            Compiler(sample, max_threads=1, cache_limit_bytes=64 << 20),
            Compiler(whole, max_threads=8, cache_limit_bytes=256 << 20),
        )

    @cached_property
    def _outlines(self) -> Any:
        from outlines_core import Vocabulary

        texts = self._tables[1].decoded_vocab
        return Vocabulary(len(texts), {t: [i] for i, t in enumerate(texts) if t})


def _call_xgrammar(read: Callable[..., object], job: GrammarJob) -> None:
    """Call xgrammar's `read` with the arguments that the job's syntax needs."""
    from xgrammar.structural_tag import StructuralTagItem

    arguments: list[object] = [job.text]
    if job.syntax == "structural_tag" and "structures" in (tag := json.loads(job.text)):
        items = [
            StructuralTagItem(**each | {"schema": json.dumps(each["schema"])})
            for each in tag["structures"]
        ]
        arguments = [items, tag["triggers"]]
    try:
        read(*arguments)
    except Exception as e:
        if "bad_alloc" in str(e):
            raise MemoryError from None
        raise


@cache
def _import_xgrammar_lightly() -> None:
    """Import xgrammar's compiler but not its matcher (needs torch and transformers)."""
    transformers: Any = types.ModuleType("transformers")
    transformers.PreTrainedTokenizerBase = transformers.PreTrainedTokenizerFast = object
    sys.modules["transformers"] = transformers
    found = importlib.util.find_spec("xgrammar")
    assert found is not None
    sys.modules["xgrammar"] = importlib.util.module_from_spec(found)
    importlib.import_module("xgrammar.load_binding")
