# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the engine core knows of a grammar that follows our own matchers."""

from collections.abc import Mapping

from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar


class MatcherGrammar(StructuredOutputGrammar):
    """One sequence's grammar: a token is allowed if all of `matchers` allow it."""

    matchers: Mapping[int, Matcher]
    budget: MaskBudget
    """The request's budget for the time that the matchers take."""
