# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ends a request whose streaming input has outgrown the model's context."""

from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import Request, StreamingUpdate


class LongSessions:
    """Checks that streaming input still fits the context after each chunk.

    Admission sees each chunk alone. Only the scheduler knows their sum.
    """

    def __init__(self) -> None:
        self._unreported: list[tuple[int, EngineCoreOutput]] = []

    def admit(self, session: Request, chunk: StreamingUpdate, context: int) -> bool:
        """Whether a token fits after the chunk. If not, the caller ends the request."""
        # The chunk takes the place of the last sampled token.
        total = session.num_tokens - 1 + len(chunk.prompt_token_ids or ())
        if total < context:
            return True
        message = (
            f"With this chunk the input has {total} tokens, which leaves no room in "
            f"the model's context of {context}. Start a new request with less."
        )
        output = EngineCoreOutput(
            session.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            error=RequestError("validation_error", message),
        )
        self._unreported.append((session.client_index, output))
        return False

    def report(self, outputs: dict[int, list[EngineCoreOutput]]) -> None:
        """Add the errors to a step's outputs, which are keyed by client."""
        for client, output in self._unreported:
            outputs.setdefault(client, []).append(output)
        self._unreported.clear()
