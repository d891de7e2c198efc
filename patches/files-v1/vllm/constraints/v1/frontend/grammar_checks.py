# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Validates `structured_outputs` once, after a trial has shown that it ends.

`SamplingParams.verify` would do so in native code, on the event loop, for every prompt.
"""

import copy
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from cachetools import LRUCache

from vllm import envs
from vllm.config import VllmConfig
from vllm.constraints.errors import shorten
from vllm.constraints.fingerprints import fingerprint
from vllm.constraints.trials.children import Answer
from vllm.constraints.trials.lanes import QUICK_SECONDS, TooCostly, Trials
from vllm.constraints.trials.upstream_grammars import GrammarCompiler
from vllm.constraints.v1.frontend.grammar_jobs import Backend, backends_to_try, job_for
from vllm.constraints.waiting import Check, Overloaded, run_check, run_check_async
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.limits.settings import GRAMMAR_SECONDS, Limit
from vllm.sampling_params import (
    SamplingParams,
    StructuredOutputsParams,
    check_json_nesting,
)
from vllm.tokenizers import TokenizerLike

_MAX_REMEMBERED_BYTES = 64 << 20


class _Checked(StructuredOutputsParams):
    """Validated `structured_outputs`, shared by equal requests. Never change it."""


def is_checked(params: SamplingParams) -> bool:
    """Whether the request's `structured_outputs` needs no further validation."""
    return _is_checked(params.structured_outputs)


def _is_checked(given: object) -> bool:
    # A copy that `replace` has made keeps the class, but loses the backend.
    return isinstance(given, _Checked) and given._backend is not None


class GrammarChecks:
    """Tries and validates `structured_outputs`, and remembers the results.

    Its methods raise `VLLMValidationError`, or `RetryableRequestError` when busy.
    """

    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        model_name = str(config.model_config.served_model_name)
        self._trials = Trials(self._make_compiler, model_name, "structured_outputs")
        self._threads = ThreadPoolExecutor(16, thread_name_prefix="grammar_checks")
        self._known: LRUCache[bytes, _Checked] = LRUCache(
            _MAX_REMEMBERED_BYTES, getsizeof=_size_in_cache
        )
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """Start the trial process in the background, so that no request waits for it.

        Call it after the engine core has started, as a fork would copy its pipes.
        """
        if (
            self._tokenizer is None
            or self._config.model_config.runner_type != "generate"
        ):
            return
        configured = self._config.structured_outputs_config.backend
        any_object = StructuredOutputsParams(json_object=True)
        if backends := backends_to_try(any_object, configured, self._tokenizer):
            self._trials.warm_up(backends[0])

    def check(self, given: StructuredOutputsParams) -> StructuredOutputsParams:
        """A validated copy of `given` that names its backend.

        Returns `given` itself where `verify` will refuse it whatever it says.
        """
        return self._look_up(given) or run_check(self._check(given))

    async def check_async(
        self, given: StructuredOutputsParams
    ) -> StructuredOutputsParams:
        """`check` without blocking the event loop. Cancelling it stops the trial."""
        return self._look_up(given) or await run_check_async(
            self._check(given), self._threads, RetryableRequestError
        )

    def _look_up(
        self, given: StructuredOutputsParams
    ) -> StructuredOutputsParams | None:
        is_unserved = self._tokenizer is None or self._config.model_config.is_diffusion
        if is_unserved or _is_checked(given):
            return given
        key = fingerprint(vars(given))
        with self._lock:
            known = self._known.get(key) if key else None
        if known:
            self._trials.count_query(is_hit=True)
        return known

    def _check(self, given: StructuredOutputsParams) -> Check[StructuredOutputsParams]:
        assert self._tokenizer is not None
        check_schema_nesting(given)
        key, checked = fingerprint(vars(given)), _Checked.__new__(_Checked)
        vars(checked).update(copy.deepcopy(vars(given)))
        configured = self._config.structured_outputs_config.backend
        seconds, answer = 0.0, None
        for backend in backends_to_try(given, configured, self._tokenizer):
            if answer := (yield from self._try(given, backend)):
                seconds += answer.seconds
                if answer.error is None:
                    break

        # Validation knows more of outlines than a trial does, and its limit is short.
        if answer is None or seconds <= QUICK_SECONDS or backend == "outlines":
            SamplingParams(structured_outputs=checked)._validate_structured_outputs(
                self._config.model_config,
                self._config.structured_outputs_config,
                self._tokenizer,
            )
        elif answer.error is not None:
            raise VLLMValidationError(
                f"Invalid structured outputs: {shorten(answer.error)}",
                parameter="structured_outputs",
            )
        else:  # Validating it here would take as long again, and could not be stopped.
            checked._backend, checked._backend_was_auto = backend, configured == "auto"
        if isinstance(checked.json, dict):  # Text is quicker to send for each sequence.
            checked.json = json.dumps(checked.json)
        if key:
            with self._lock:
                self._known[key] = checked
        return checked

    def _try(
        self, given: StructuredOutputsParams, backend: Backend
    ) -> Check[Answer | None]:
        """A check that gives the trial's answer; None if the backend cannot begin."""
        if (job := job_for(given, backend)) is None:
            return None
        limit = GRAMMAR_SECONDS
        # Past this the core would give up, but it could not stop its thread.
        if envs.VLLM_REGEX_COMPILATION_TIMEOUT_S > 0 and backend == "outlines":
            limit = Limit("VLLM_REGEX_COMPILATION_TIMEOUT_S", 5)
        with as_request_errors():
            return (yield from self._trials.answer_to(job, limit))

    def _make_compiler(self) -> GrammarCompiler:
        assert self._tokenizer is not None
        vocab = self._tokenizer.get_vocab()
        pieces: list[str] = [""] * (max(vocab.values()) + 1)
        for piece, i in vocab.items():
            pieces[i] = piece
        config = self._config.structured_outputs_config
        return GrammarCompiler(
            pieces, not config.disable_any_whitespace, GRAMMAR_SECONDS.value / 3
        )


def check_schema_nesting(given: StructuredOutputsParams) -> None:
    """Refuse a schema that nests too deeply. Call it before anything walks one."""
    check_json_nesting(given.json)
    check_json_nesting(given.structural_tag, structural_tag=True)


def _size_in_cache(checked: _Checked) -> int:
    """An entry's rough bytes; at least 16 KiB, to bound the number of entries."""
    values = [*vars(checked).values(), *(checked.choice or ())]
    size = sum(len(value) + 56 for value in values if isinstance(value, str))
    return min(max(size, 16 << 10), _MAX_REMEMBERED_BYTES)


@contextmanager
def as_request_errors() -> Iterator[None]:
    """Turn the exceptions of a trial into a 400 or a 503."""
    try:
        yield
    except TooCostly as e:
        raise VLLMValidationError(
            f"structured_outputs: {e}.", parameter="structured_outputs"
        ) from None
    except Overloaded as e:
        raise RetryableRequestError(f"structured_outputs: {e}.") from None
