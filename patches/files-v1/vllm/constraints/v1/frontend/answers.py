# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Validates the finished answers of schemas that `exact` could not take.

Upstream's backends ignore some keywords, so their answers may be invalid.
"""

import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.constraints.admission import ConstraintAdmission
from vllm.constraints.compile.libraries.validator import AnswerJob
from vllm.constraints.trials.lanes import TooCostly
from vllm.constraints.v1.frontend.grammar_checks import Checked
from vllm.constraints.v1.frontend.unmarked_calls import (
    UNUSUAL_BEGINNING,
    in_the_usual_form,
)
from vllm.constraints.v1.reasoners import Reasoners, SequenceReasoning, will_reason
from vllm.constraints.v1.standard_fields import schema_of
from vllm.constraints.waiting import Check, Overloaded, run_check, run_check_async
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.grammars.constraint import Kind
from vllm.limits.settings import GRAMMAR_SECONDS
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest


class _Question(NamedTuple):
    """A request, or a chunk of streaming input, whose answers are to be validated."""

    request: EngineCoreRequest
    kind: Kind
    schema: str
    """Or the structural tag."""
    refusal: str
    """Why `exact` has refused the schema, if it has."""
    has_unmarked_calls: bool = False


class AnswerChecks:
    """One front end's validation of answers."""

    def __init__(self, config: VllmConfig, trials: ConstraintAdmission) -> None:
        self._options, self._trials = config.structured_outputs_config, trials
        self._reasoners = Reasoners(config)
        self._watched: dict[str | None, Answers] = {}

    def of(
        self, request: EngineCoreRequest, earlier: "Answers | None" = None
    ) -> "Answers | None":
        """What must see each of the request's outputs, or None if nothing need.

        For a chunk of streaming input, `earlier` is the result for the one before.
        Raises `VLLMValidationError` if it has another constraint than the first.
        """
        question = _question(request)
        if not (question or request.resumable):
            return None
        answers = earlier or Answers(self, request)
        given = _constraint(request)
        if given and given._backend_was_auto and given != answers.constraint:
            raise VLLMValidationError(
                "structured_outputs: streaming input keeps the constraint of its first "
                "chunk. Start a new request for another.",
                parameter="structured_outputs",
            )
        answers.questions.append(question)
        return answers

    def watch(self, request: EngineCoreRequest) -> None:
        """Have `mark_invalid` see to this request, if it needs that."""
        self._watched.pop(request.external_req_id, None)
        if answers := self.of(request):
            self._watched[request.external_req_id] = answers

    def mark_invalid(self, outputs: Iterable[object], running: Collection[str]) -> None:
        """Make each invalid answer finish with "error", and the cause as its reason."""
        for output in outputs if self._watched else ():
            if isinstance(output, RequestOutput) and output.request_id in self._watched:
                for completion, check in self._watched[output.request_id].due(output):
                    try:
                        run_check(check)
                    except (VLLMValidationError, RetryableRequestError) as e:
                        completion.finish_reason = "error"
                        completion.stop_reason = e.args[0]
        if len(self._watched) > len(running):
            self._watched = {k: v for k, v in self._watched.items() if k in running}

    def validate(self, question: _Question, ids: list[int]) -> Check[None]:
        """A check that raises `VLLMValidationError` or `RetryableRequestError`.

        `ids` end with the token that has stopped the output.
        """
        if (start := self._answer_start(question.request, ids)) is None:
            return
        tokenizer = self._reasoners.tokenizer_for(question.request.params)
        # Under `ignore_eos`, free text follows the first EOS.
        answer = list(takewhile(lambda i: i != tokenizer.eos_token_id, ids[start:]))
        decode = partial(
            tokenizer.decode, skip_special_tokens=question.kind != "structural_tag"
        )
        texts = [decode(answer)]
        if start + len(answer) == len(ids):  # The stop token may be a part of it.
            texts.insert(0, decode(answer[:-1]))
        if question.has_unmarked_calls and (missed := in_the_usual_form(texts[-1])):
            texts = [missed]
        elif not question.refusal:
            return
        job = AnswerJob(question.schema, tuple(dict.fromkeys(texts)), question.kind)
        try:
            verdict = yield from self._trials.answer_to(job, GRAMMAR_SECONDS, None)
            fault = verdict.result.decode() or verdict.error
        except TooCostly:
            fault = f"validating it takes over {GRAMMAR_SECONDS} s"
        except Overloaded as e:
            raise RetryableRequestError(f"Cannot validate the answer: {e}.") from None
        if fault:
            raise VLLMValidationError(
                f"structured_outputs: the answer is invalid, as {fault}. The schema "
                f"was not enforced in full: {question.refusal or UNUSUAL_BEGINNING}."
            )

    def _answer_start(self, request: EngineCoreRequest, ids: list[int]) -> int | None:
        """The index of the first token after any reasoning; None if that never ends."""
        if not self._options.reasoning_parser or self._options.enable_in_reasoning:
            return 0
        kwargs = request.reasoning_parser_kwargs or {}
        reasoner = self._reasoners.new(kwargs, request.params)
        prompt = request.prompt_token_ids or []
        if not will_reason(reasoner, prompt, request.reasoning_ended):
            return 0
        return SequenceReasoning(reasoner, prompt).answer_start(ids)


class Answers:
    """Collects one request's answers, and validates those that end by a token."""

    def __init__(self, checks: AnswerChecks, request: EngineCoreRequest) -> None:
        self.questions: deque[_Question | None] = deque()
        """The request's, or under streaming input that of each unanswered chunk."""
        self.constraint = _constraint(request)
        self._checks, self._has_chunks = checks, request.resumable
        self._is_delta = request.params.output_kind == RequestOutputKind.DELTA
        self._ids: defaultdict[int, list[int]] = defaultdict(list)
        self._chunk_start = 0
        self._cut_off: dict[str, int] = {}
        """The schema of an answer that the last chunk left open, and its start."""

    async def raise_if_invalid(self, output: RequestOutput) -> None:
        """Raise `VLLMValidationError` if the output finishes an invalid answer."""
        for _, check in self.due(output):
            await run_check_async(check, RetryableRequestError)

    def due(self, output: RequestOutput) -> list[tuple[CompletionOutput, Check[None]]]:
        """The answers that this output ends, each with its validation."""
        found = []
        for each in output.outputs:
            ids = self._ids[each.index] if self._is_delta else []
            if self._is_delta or each.finished():
                ids += each.token_ids
            if not (each.finished() and self.questions):
                continue
            question, cut_off = self.questions[0], {}
            if question:
                start = self._cut_off.get(question.schema, self._chunk_start)
                if each.finish_reason != "stop":
                    cut_off[question.schema] = start
                elif not isinstance(each.stop_reason, str):
                    found.append((each, self._checks.validate(question, ids[start:])))
            if self._has_chunks:
                self.questions.popleft()
                self._chunk_start, self._cut_off = len(ids), cut_off
        return found


def _constraint(request: EngineCoreRequest) -> StructuredOutputsParams | None:
    params = request.sampling_params
    return params.structured_outputs if params else None


def _question(request: EngineCoreRequest) -> _Question | None:
    """None unless the request has a schema that may not be enforced in full."""
    given = _constraint(request)
    if not (isinstance(given, Checked) and (given.refusal or given.has_unmarked_calls)):
        return None
    if given.structural_tag is not None:
        tag = given.exact_tag or given.structural_tag
        return _Question(
            request, "structural_tag", tag, given.refusal, given.has_unmarked_calls
        )
    if (schema := schema_of(given)) is None:
        return None
    return _Question(request, "json_schema", json.dumps(schema), given.refusal)
