# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps a constraint on for each chunk of streaming input that asks for it."""

from vllm.v1.request import Request
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar


def renew_grammar(session: Request) -> None:
    """Begin a new answer if the last has ended. Call it once a chunk is added."""
    own, params = session.structured_output_request, session.sampling_params
    if not (own and own.params._backend_was_auto and params):
        return
    grammar = own.grammar
    is_wanted = params.structured_outputs is not None
    if isinstance(grammar, StructuredOutputGrammar):
        if is_wanted and grammar.is_terminated():
            grammar.reset()
            own.reasoning_ended = None
