"""A schema in `structured_outputs`, as a default server enforces it, without an engine.

The front end's own code chooses the backend, and the core's makes the grammars.
"""

import dataclasses
import json
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from vllm.config import ModelConfig, VllmConfig
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.request import get_structured_output_key


class Served(NamedTuple):
    backend: str
    new_grammar: Callable[[], Any]
    """Gives one sequence's `StructuredOutputGrammar`."""
    lets_out: Callable[[list[int]], bool] = lambda ids: True
    """Whether a finished answer, with its EOS, reaches the client."""
    with_any_keys: Callable[[], "Served"] | None = None
    """Gives the same without the rule for undeclared keys, if `exact` applies that."""


class StockServer:
    """Upstream's choice of a backend, which depends on the schema."""

    def __init__(self, model: str, **options: Any) -> None:
        self.config = VllmConfig(model_config=ModelConfig(model, **options))
        self.manager = StructuredOutputManager(self.config)
        self.tokenizer = self.manager.tokenizer

    def serve(self, schema: Any) -> Served:
        """The schema's backend and grammars. Raises if it is refused."""
        return self.serve_params(_params(schema))

    def serve_params(self, params: SamplingParams) -> Served:
        """`serve` for any constraint in a request's `structured_outputs`."""
        params._validate_structured_outputs(
            self.config.model_config,
            self.config.structured_outputs_config,
            self.tokenizer,
        )
        return self._by_upstream(params.structured_outputs)

    def _by_upstream(self, given: StructuredOutputsParams) -> Served:
        backend = self.manager._get_backend(given._backend)
        key = get_structured_output_key(given)
        return Served(given._backend, partial(backend.compile_grammar, *key))


class PatchedServer(StockServer):
    """`exact`, or else upstream's choice and then the validation of the answer."""

    def __init__(self, model: str, **options: Any) -> None:
        from vllm.constraints.v1.core.exact_backend import ExactBackend
        from vllm.constraints.v1.frontend.exact_checks import ExactChecks

        super().__init__(model, **options)
        size = self.config.model_config.get_vocab_size()
        self._checks = ExactChecks(self.config, self.tokenizer)
        self._exact = ExactBackend(self.config, self.tokenizer, size, count().__next__)

    def serve_params(self, params: SamplingParams) -> Served:
        from vllm.constraints.compile.translation import TagTranslation, Translation
        from vllm.constraints.v1.standard_fields import constraint_of

        params = self._checks.admit(params)
        if (given := params.structured_outputs)._backend != "exact":
            lets_out = partial(self._is_valid, params)
            return self._by_upstream(given)._replace(lets_out=lets_out)
        constraint = constraint_of(given, self.config.structured_outputs_config)
        if given.structural_tag is not None:
            return self._by_exact(TagTranslation(constraint, given._translation))
        served = self._by_exact(Translation(given._translation))
        if not constraint.declared_keys_only:
            return served
        return self._with_opened(served, constraint)

    def with_declared_keys(self, schema: Any) -> Served:
        """The schema on `exact`, with the rule for undeclared keys, as in a tag."""
        from vllm.constraints.v1.standard_fields import constraint_of

        given = _params(schema).structured_outputs
        constraint = constraint_of(given, self.config.structured_outputs_config)
        closed = dataclasses.replace(constraint, declared_keys_only=True)
        return self._with_opened(self._by_exact(closed), closed)

    def _with_opened(self, served: Served, constraint: Any) -> Served:
        opened = dataclasses.replace(constraint, declared_keys_only=False)
        return served._replace(with_any_keys=partial(self._by_exact, opened))

    def _by_exact(self, source: Any) -> Served:
        from vllm.constraints.masks.mask_budget import MaskBudget

        compiled = self._exact.compile({0: source})
        return Served(
            "exact", lambda: self._exact.new_grammar(compiled, MaskBudget(), ())
        )

    def _is_valid(self, params: SamplingParams, ids: list[int]) -> bool:
        from vllm.constraints.waiting import run_check
        from vllm.exceptions import VLLMValidationError

        request = EngineCoreRequest("", [], None, params, None, 0, None, None, None)
        try:
            if answers := self._checks.answers.of(request):
                run_check(self._checks.answers.validate(answers.questions[0], ids))
        except VLLMValidationError:
            return False
        return True


def _params(schema: Any) -> SamplingParams:
    given = StructuredOutputsParams(json=json.dumps(schema))
    return SamplingParams(structured_outputs=given)
