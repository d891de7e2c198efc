# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What validation and upstream's backends would compile for a request."""

from typing import Literal

import regex

from vllm.constraints.compile.libraries.upstream import GrammarJob
from vllm.constraints.v1.standard_fields import has_only_xgrammars_keywords, schema_of
from vllm.exceptions import VLLMValidationError
from vllm.grammars.constraint import Constraint
from vllm.sampling_params import StructuredOutputsParams
from vllm.tokenizers import TokenizerLike
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.structured_output.backend_guidance import (
    GuidanceBackend,
    has_guidance_unsupported_json_features,
    serialize_guidance_grammar,
)
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import choice_as_grammar, grammar_is_likely_lark

Backend = Literal["xgrammar", "guidance", "outlines", "xgrammar_parser"]


def backends_to_try(
    given: StructuredOutputsParams, configured: str, tokenizer: TokenizerLike
) -> list[Backend]:
    """The backends that could serve the request, in the order to try them.

    The order is that of `SamplingParams._validate_structured_outputs`, which keeps the
    first that takes the request. Keep the two in step.
    """
    if configured.startswith("guidance"):
        return ["guidance"]
    if configured == "outlines":
        return ["outlines"]
    if configured == "lm-format-enforcer":  # Only 0.34.0 has it, and it has no trial.
        return []
    schema = schema_of(given)
    first: list[Backend] = ["xgrammar"] if has_only_xgrammars_keywords(schema) else []
    if configured != "auto":
        return first
    if is_mistral_tokenizer(tokenizer):
        if not tokenizer.is_tekken:
            return [*first, "outlines"]
        if given.grammar and grammar_is_likely_lark(given.grammar):
            return ["guidance"]
    if has_guidance_unsupported_json_features(schema):
        return [*first, "outlines"]
    is_possible = GuidanceBackend.is_tokenizer_supported(tokenizer)
    return [*first, "guidance"] if is_possible else first


def job_for(
    given: StructuredOutputsParams, backend: Backend, any_whitespace: bool = True
) -> GrammarJob | Constraint | None:
    """The trial's job for compiling the request's constraint with this backend.

    None if the request fails before the backend's library is reached.
    """
    try:
        option, text = get_structured_output_key(given)
        kind = syntax = option.name.lower()
        if given.grammar:
            syntax = "lark" if grammar_is_likely_lark(text) else "ebnf"
        elif backend == "guidance":
            syntax, text = "guidance", serialize_guidance_grammar(option, text)
        elif kind in ("json", "json_object"):
            syntax, text = "json_schema", text or '{"type": "object"}'
        elif given.choice and backend != "outlines":
            syntax, text = "ebnf", choice_as_grammar(given.choice)
        elif given.choice:
            syntax, text = "regex", "|".join(map(regex.escape, given.choice))
    except (ValueError, LookupError, TypeError, VLLMValidationError):
        return None
    if "\0" in (given.regex or ""):
        return None
    if backend != "outlines":
        return GrammarJob(backend, kind, syntax, text, any_whitespace)
    if kind not in ("json", "regex", "choice"):
        return None
    return Constraint(backend, "json_schema" if kind == "json" else "regex", text)
