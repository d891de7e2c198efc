# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Validates the finished answers of schemas that `exact` could not take.

Upstream's backends ignore some keywords, so their answers may be invalid.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable

from vllm.config import VllmConfig
from vllm.constraints.admission import ConstraintAdmission
from vllm.constraints.compile.libraries.validator import AnswerJob
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.trials.lanes import TooCostly
from vllm.constraints.v1.reasoners import Reasoners, SequenceReasoning, will_reason
from vllm.constraints.v1.standard_fields import schema_of
from vllm.constraints.waiting import Check, Overloaded, run_check, run_check_async
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.limits.settings import GRAMMAR_SECONDS
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequest


class AnswerChecks:
    """One front end's validation of answers, if its engine falls back at all."""

    def __init__(
        self, config: VllmConfig, trials: ConstraintAdmission, is_used: bool
    ) -> None:
        self.options, self.trials = config.structured_outputs_config, trials
        self.reasoners = Reasoners(config)
        self._is_used = is_used
        self._watched: dict[str | None, Answers] = {}

    def of(self, request: EngineCoreRequest) -> "Answers | None":
        """What must see each of the request's outputs, or None if nothing need."""
        params = request.sampling_params
        if not (self._is_used and params and (given := params.structured_outputs)):
            return None
        if given._backend == "exact" or params.ignore_eos:
            return None
        schema = schema_of(given)
        if schema is None:
            return None
        return Answers(self, request, json.dumps(schema), getattr(given, "refusal", ""))

    def watch(self, request: EngineCoreRequest) -> None:
        """Have `mark_invalid` see to this request, if it needs that."""
        self._watched.pop(request.external_req_id, None)
        if answers := self.of(request):
            self._watched[request.external_req_id] = answers

    def mark_invalid(self, outputs: Iterable[object], running: Collection[str]) -> None:
        """Make each invalid answer finish with "error", and the cause as its reason."""
        for output in outputs if self._watched else ():
            if isinstance(output, RequestOutput) and output.request_id in self._watched:
                answers = self._watched[output.request_id]
                for completion, ids in answers.finished_in(output):
                    try:
                        run_check(answers.validate(ids))
                    except (VLLMValidationError, RetryableRequestError) as e:
                        completion.finish_reason = "error"
                        completion.stop_reason = e.args[0]
        if len(self._watched) > len(running):
            self._watched = {k: v for k, v in self._watched.items() if k in running}


class Answers:
    """Collects one request's answers, and validates those that end by an EOS."""

    def __init__(
        self, checks: AnswerChecks, request: EngineCoreRequest, schema: str, cause: str
    ) -> None:
        self._checks, self._request, self._schema = checks, request, schema
        self._cause = cause
        """Why `exact` has refused the schema."""
        self._is_delta = request.params.output_kind == RequestOutputKind.DELTA
        self._ids: defaultdict[int, list[int]] = defaultdict(list)

    async def raise_if_invalid(self, output: RequestOutput) -> None:
        """Raise `VLLMValidationError` if the output finishes an invalid answer."""
        for _, ids in self.finished_in(output):
            await run_check_async(self.validate(ids), RetryableRequestError)

    def finished_in(
        self, output: RequestOutput
    ) -> list[tuple[CompletionOutput, list[int]]]:
        """The answers that this output ends, each with all its ids."""
        finished = []
        for each in output.outputs:
            ids = self._ids[each.index] if self._is_delta else []
            if self._is_delta or each.finished():
                ids += each.token_ids
            if each.finish_reason == "stop" and not isinstance(each.stop_reason, str):
                finished.append((each, ids))
        return finished

    def validate(self, ids: list[int]) -> Check[None]:
        """A check that raises `VLLMValidationError` or `RetryableRequestError`."""
        if (start := self._answer_start(ids)) is None:
            return
        trials = self._checks.trials
        try:
            texts = trials.vocabulary.table.texts
            if texts[ids[-1]]:  # The request's own stop token has cut it off.
                return
            job = AnswerJob(self._schema, b"".join(texts[i] for i in ids[start:]))
            answer = yield from trials.answer_to(job, GRAMMAR_SECONDS, None)
            fault = answer.result.decode() or answer.error
        except TooCostly:
            fault = f"validating it takes over {GRAMMAR_SECONDS} s"
        except LogitsSpecError:  # The tokenizer cannot be read.
            return
        except Overloaded as e:
            raise RetryableRequestError(f"Cannot validate the answer: {e}.") from None
        if fault:
            raise VLLMValidationError(
                f"structured_outputs: the answer is invalid, as {fault}. The schema "
                f"was not enforced in full: {self._cause}."
            )

    def _answer_start(self, ids: list[int]) -> int | None:
        """The index of the first token after any reasoning; None if that never ends."""
        options, request = self._checks.options, self._request
        if not options.reasoning_parser or options.enable_in_reasoning:
            return 0
        reasoner = self._checks.reasoners.new(request.reasoning_parser_kwargs or {})
        prompt = request.prompt_token_ids or []
        if not will_reason(reasoner, prompt, request.reasoning_ended):
            return 0
        return SequenceReasoning(reasoner, prompt).answer_start(ids)
