# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps a constraint on for each chunk of streaming input that asks for it."""

from vllm.v1.request import Request
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar


def renew_grammar(session: Request) -> None:
    """Begin a new answer if the last has ended. Call it once a chunk is added."""
    own, params = session.structured_output_request, session.sampling_params
    if not (
        own and own.params._backend_was_auto and params and params.structured_outputs
    ):
        return
    grammar = own.grammar
    if isinstance(grammar, StructuredOutputGrammar) and grammar.is_terminated():
        grammar.reset()
        own.reasoning_ended = None
