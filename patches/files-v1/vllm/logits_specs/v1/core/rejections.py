# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Names the spec for whose sake the core's grammar has rejected a token."""

from vllm.config import ModelConfig
from vllm.constraints.masks.bitmask import TokenMask
from vllm.constraints.masks.matcher import forced_token_error
from vllm.constraints.v1.core.exact_grammar import ExactGrammar
from vllm.constraints.v1.options import never_banned
from vllm.logits_specs import Registry
from vllm.logits_specs.registry import TOKEN_LISTS
from vllm.logits_specs.runtime.chain import ProcessorFailure, as_failure, no_token_left
from vllm.logits_specs.spec import ProcessorLabel, spec_name
from vllm.sampling_params import SamplingParams


def explain_rejection(
    grammar: ExactGrammar,
    params: SamplingParams,
    registry: Registry,
    config: ModelConfig,
) -> ProcessorFailure:
    """Why the last `accept_tokens` returned False. It leaves the grammar unusable.

    Unless a matcher has failed, either the worker found no token left, or an option
    overrode the mask. The matchers' keys are their positions in the request's list.
    """
    entries = params.logits_processors or []
    labels = [ProcessorLabel(at, spec_name(each)) for at, each in enumerate(entries)]
    if grammar.failure:
        return as_failure(labels[grammar.failed_key], grammar.failure)
    first = min(grammar.matchers)
    try:
        *accepted, token_id = grammar.rejected
        grammar.accept_tokens("", accepted)
        left = never_banned(params, config)
        for label, entry in zip(labels, entries, strict=True):
            if label.position in grammar.matchers:
                bits = grammar.matchers[label.position].next_token_bitmask()
            elif label.name in TOKEN_LISTS:
                listed = registry.build_for(entry)
                assert isinstance(listed, TokenMask)
                bits = listed.next_token_bitmask([])
            else:
                continue
            if not (left := left & int.from_bytes(bits, "little")):
                return no_token_left(label)
        position = grammar.first_to_reject(token_id) or first
        return as_failure(labels[position], forced_token_error(token_id))
    except BaseException as e:
        return as_failure(labels[first], e)
