# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles for upstream's xgrammar and guidance backends, only to see the cost.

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
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal

from vllm.limits.settings import GRAMMAR_SECONDS

from . import Library

_STRIDE = 64
"""The sample of the vocabulary has one token in this many."""


@dataclass(frozen=True)
class GrammarJob:
    library = "upstream"
    backend: Literal["xgrammar", "guidance", "xgrammar_parser"]
    kind: str
    """The field of `structured_outputs`, for messages."""
    syntax: str
    """json_schema, regex, ebnf, lark, structural_tag, or guidance (llguidance's)."""
    text: str
    any_whitespace: bool = True

    @cached_property
    def key(self) -> bytes:
        whole = f"{self.backend} {self.syntax} {self.any_whitespace} {self.text}"
        return hashlib.sha256(whole.encode(errors="surrogatepass")).digest()


class Upstream(Library):
    def prepare(self) -> None:
        import llguidance  # noqa: F401

        _ = self._xgrammar_compilers

    def try_out(self, job: GrammarJob) -> bytes:
        if job.backend == "guidance":  # Its cost does not depend on the vocabulary.
            from llguidance import LLMatcher, grammar_from

            text = job.text
            if job.syntax != "guidance":
                text = grammar_from("grammar", text)
            if error := LLMatcher.validate_grammar(text):
                raise ValueError(error)
        elif job.backend == "xgrammar_parser":
            from xgrammar.grammar import Grammar

            _call_xgrammar(getattr(Grammar, f"from_{job.syntax}"), job)
        else:
            self._compile_with_xgrammar(job)
        return b""

    def _compile_with_xgrammar(self, job: GrammarJob) -> None:
        method = "compile_grammar" if job.syntax == "ebnf" else f"compile_{job.syntax}"
        on_sample, on_all = (getattr(c, method) for c in self._xgrammar_compilers)
        is_schema = job.syntax == "json_schema"
        options = {"any_whitespace": job.any_whitespace} if is_schema else {}
        start = time.process_time()
        try:
            _call_xgrammar(partial(on_sample, **options), job)
            if (time.process_time() - start) * _STRIDE < GRAMMAR_SECONDS.value / 3:
                return
        except (RuntimeError, ValueError):
            pass  # It may name a token that the sample lacks.
        _call_xgrammar(partial(on_all, **options), job)

    @cached_property
    def _xgrammar_compilers(self) -> tuple[Any, Any]:
        """One for the sample, and one for the whole vocabulary."""
        _import_xgrammar_lightly()
        from xgrammar.compiler import GrammarCompiler
        from xgrammar.tokenizer_info import TokenizerInfo

        texts = list(self.table.texts)
        for name, token_id in self.table.named_ids.items():
            texts[token_id] = name.encode()
        # Single bytes reach every state, and long tokens cost an ambiguous one most.
        sample = {*texts[::_STRIDE], *(text for text in texts if len(text) == 1)}
        sample.update(sorted(texts, key=len)[-8:])
        few = TokenizerInfo([b"", *sorted(sample)], stop_token_ids=[0])
        whole = TokenizerInfo(texts, stop_token_ids=self.table.eos_ids)
        return (
            GrammarCompiler(few, max_threads=1, cache_limit_bytes=64 << 20),
            GrammarCompiler(whole, max_threads=8, cache_limit_bytes=256 << 20),
        )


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


LIBRARY = Upstream
