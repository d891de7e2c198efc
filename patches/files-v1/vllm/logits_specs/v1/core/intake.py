# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The engine core's part for a new request that has `logits_processors`."""

from collections.abc import Sequence
from functools import partial

from vllm.logits_specs.registry import SAMPLERS, TOKEN_LISTS
from vllm.logits_specs.runtime.chain import no_token_left
from vllm.logits_specs.spec import ProcessorLabel, spec_name
from vllm.logits_specs.v1.failures import report
from vllm.logits_specs.v1.frontend.transport import SpecReceiver
from vllm.outputs import RequestError
from vllm.v1.request import Request


class SpecIntake:
    """Unpacks the `logits_processors` of requests that reach the engine core.

    Only the thread that takes requests in may call it.
    """

    def __init__(self) -> None:
        self._receiver = SpecReceiver()

    def take_in(self, request: Request) -> None:
        """Give the request its processors as they were admitted."""
        params = request.sampling_params
        assert params is not None and params.logits_processors
        sent, client_index = params.logits_processors, request.client_index
        params.logits_processors = self._receiver.unpack(sent, client_index)
        names = map(spec_name, params.logits_processors)
        request.num_samplers = sum(name in SAMPLERS for name in names)
        if request.use_structured_output:
            _explain_by_token_list(request, params.logits_processors)


def _explain_by_token_list(request: Request, processors: Sequence[object]) -> None:
    """Blame the request's token list if its sound grammar rejects a sampled token.

    That happens where a token list has left no token to sample.
    """
    own, req_id = request.structured_output_request, request.request_id
    explain_failure = request.explain_rejection

    def explain(label: ProcessorLabel) -> RequestError:
        if own and explain_failure and getattr(own.grammar, "failure", None):
            return explain_failure()
        return report(req_id, no_token_left(label))

    for position, entry in enumerate(processors):
        if (name := spec_name(entry)) in TOKEN_LISTS:
            request.explain_rejection = partial(explain, ProcessorLabel(position, name))
