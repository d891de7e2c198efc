# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles upstream's `structured_outputs` in the trial process, only to see the cost.

A compiled grammar takes far longer to send than to make, so the engine core compiles
it again. To keep that cheap, the trial uses a sample of the vocabulary, and the whole
of it only where the sample suggests that the limit may be near.
"""

import hashlib
import importlib.util
import json
import sys
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

_STRIDE = 64
"""The sample has one token in so many."""


@dataclass(frozen=True)
class GrammarJob:
    library: Literal["xgrammar", "guidance", "outlines"]
    kind: str
    """The field of `structured_outputs`, for messages."""
    syntax: str
    """json, regex, ebnf, lark or structural_tag. Guidance has only its own."""
    text: str

    @cached_property
    def key(self) -> bytes:
        whole = f"{self.library} {self.syntax} {self.text}"
        return hashlib.sha256(whole.encode(errors="surrogatepass")).digest()


@dataclass
class GrammarCompiler:
    pieces: list[Any]
    """The tokens by id, as the tokenizer spells them."""
    any_whitespace: bool
    safe_seconds: float
    """A grammar that is estimated at less is not tried on the whole vocabulary."""

    def prepare(self, library: str) -> None:
        """Import the library, and build its tables."""
        if library == "guidance":
            import llguidance  # noqa: F401
        else:
            _ = self._xgrammar_compilers if library == "xgrammar" else self._outlines

    def compile_anew(self, job: GrammarJob) -> None:
        """Raises what the library raises."""
        if job.library == "guidance":  # Its cost does not depend on the vocabulary.
            from llguidance import LLMatcher

            if error := LLMatcher.validate_grammar(job.text):
                raise ValueError(error)
        elif job.library == "xgrammar":
            self._sample_first(partial(self._xgrammar, job), *self._xgrammar_compilers)
        else:
            from outlines_core import Index, json_schema

            regex = job.text
            if job.syntax == "json":
                regex = json_schema.build_regex_from_schema(job.text)
            self._sample_first(partial(Index, regex), *self._outlines)

    def _sample_first(
        self, compile_for: Callable[[Any], object], sample: object, whole: object
    ) -> None:
        start = time.process_time()
        try:
            compile_for(sample)
            if (time.process_time() - start) * _STRIDE < self.safe_seconds:
                return
        except (RuntimeError, ValueError):
            pass  # It may name a token that the sample lacks.
        compile_for(whole)

    def _xgrammar(self, job: GrammarJob, compiler: Any) -> None:
        from xgrammar.structural_tag import StructuralTagItem

        try:
            if job.syntax == "json":
                compiler.compile_json_schema(
                    job.text, any_whitespace=self.any_whitespace
                )
            elif job.syntax != "structural_tag":
                method = "grammar" if job.syntax == "ebnf" else job.syntax
                getattr(compiler, f"compile_{method}")(job.text)
            elif "structures" in (tag := json.loads(job.text)):
                items = [
                    StructuralTagItem(**each | {"schema": json.dumps(each["schema"])})
                    for each in tag["structures"]
                ]
                compiler.compile_structural_tag(items, tag["triggers"])
            else:
                compiler.compile_structural_tag(job.text)
        except Exception as e:
            if "bad_alloc" in str(e):
                raise MemoryError from None
            raise

    @cached_property
    def _tables(self) -> tuple[Any, Any]:
        """xgrammar's view of the sample, and of all tokens."""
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
    def _outlines(self) -> tuple[Any, ...]:
        from outlines_core import Vocabulary

        vocabularies = []
        for table in self._tables:
            ids = {text: [i] for i, text in enumerate(table.decoded_vocab) if text}
            vocabularies.append(Vocabulary(table.vocab_size, ids))
        return tuple(vocabularies)


def _import_xgrammar_lightly() -> None:
    """Load its compiler without its matcher, which needs torch and transformers."""
    transformers: Any = types.ModuleType("transformers")
    transformers.PreTrainedTokenizerBase = transformers.PreTrainedTokenizerFast = object
    sys.modules["transformers"] = transformers
    found = importlib.util.find_spec("xgrammar")
    assert found is not None
    sys.modules["xgrammar"] = importlib.util.module_from_spec(found)
    importlib.import_module("xgrammar.load_binding")
