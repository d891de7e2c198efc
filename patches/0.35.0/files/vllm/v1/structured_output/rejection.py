# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a grammar say why it rejected a sampled token."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from vllm.outputs import RequestError
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

if TYPE_CHECKING:
    from vllm.v1.request import Request


class ExplainingGrammar(StructuredOutputGrammar):
    """A grammar that ends its request with a cause, by rejecting the next token."""

    @abstractmethod
    def explain_rejection(self) -> RequestError:
        """Why the last `accept_tokens` returned False. The grammar's last call."""


def explain_rejection(request: "Request") -> RequestError | None:
    """Why the request's grammar rejected its last tokens, if the grammar knows."""
    assert request.structured_output_request is not None
    grammar = request.structured_output_request.grammar
    if isinstance(grammar, ExplainingGrammar):
        return grammar.explain_rejection()
    return None
