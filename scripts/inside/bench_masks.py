"""Times the core's work on the masks of a step, with `exact` and with xgrammar.

Each sequence follows a valid instance of its own schema. The report has pairs of
processor seconds per step, ours first: for grammars that are new, and for the same ones
again. Compiling is not timed, as the step does not wait for it.
"""

import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean
from types import SimpleNamespace
from typing import Any, NamedTuple

from bench_schemas import MODEL
from vllm.config import ModelConfig, VllmConfig
from vllm.constraints.compile.cache import CompiledCache
from vllm.constraints.compile.compiler import compiler_for
from vllm.constraints.compile.translation import Translation
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.v1.core.exact_backend import ExactBackend
from vllm.constraints.v1.standard_fields import (
    constraint_of,
    has_only_xgrammars_keywords,
)
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import (
    StructuredOutputGrammar,
    StructuredOutputOptions,
)

NUM_SEQUENCES, NUM_ROUNDS = 256, 7

Begin = Callable[[], StructuredOutputGrammar]


class Case(NamedTuple):
    ids: list[int]
    translation: Translation
    begin_theirs: Begin


class Core:
    """The part of an engine's core that makes masks."""

    def __init__(self) -> None:
        self.config = VllmConfig(model_config=ModelConfig(MODEL))
        self.config.scheduler_config.max_num_seqs = NUM_SEQUENCES
        self.manager, self.num_steps = StructuredOutputManager(self.config), 0
        size = self.config.model_config.get_vocab_size()
        self.exact = ExactBackend(
            self.config, self.manager.tokenizer, size, lambda: self.num_steps
        )
        self.compiler = compiler_for(self.exact.vocabulary)

    def cases(self, corpus: list[dict[str, Any]]) -> Iterator[Case]:
        """Those whose schema both sides serve, and whose instance both allow."""
        tokenizer = self.manager.tokenizer
        compile_theirs = self.manager._get_backend("xgrammar").compile_grammar
        for entry in corpus:
            valid = [test["data"] for test in entry["tests"] if test["valid"]]
            if not valid or not has_only_xgrammars_keywords(entry["schema"]):
                continue
            text = json.dumps(valid[0], ensure_ascii=False)
            ids = tokenizer.encode(text, add_special_tokens=False)
            ids.append(tokenizer.eos_token_id)
            given = StructuredOutputsParams(json=json.dumps(entry["schema"]))
            theirs = partial(compile_theirs, StructuredOutputOptions.JSON, given.json)
            try:
                source = constraint_of(given, self.config.structured_outputs_config)
                translation = Translation(self.compiler.try_out(source))
                sides = (self.compile_ours(translation), theirs)
                if all(begin().validate_tokens(ids) == ids for begin in sides):
                    yield Case(ids, translation, theirs)
            except (LogitsSpecError, RuntimeError):
                continue

    def compile_ours(self, translation: Translation) -> Begin:
        compiled = self.exact.compile({0: translation})
        return lambda: self.exact.new_grammar(compiled, MaskBudget(), ())

    def seconds_per_step(self, begins: list[Begin], cases: list[Case]) -> float:
        """Over the instances' mean length. A sequence that ends begins again."""
        requests = {str(i): _request(str(i)) for i in range(len(cases))}
        num_steps, seconds = round(mean(len(case.ids) for case in cases)), 0.0
        for step in range(num_steps):
            sampled = []
            for request, begin, (ids, *_) in zip(
                requests.values(), begins, cases, strict=True
            ):
                if step % len(ids) == 0:
                    request.structured_output_request.grammar = begin()
                sampled.append((request, [ids[step % len(ids)]]))
            self.num_steps += 1
            start = time.process_time()
            masks = self.manager.grammar_bitmask(requests, list(requests), {})
            accepted = [self.manager.accept_tokens(*each) for each in sampled]
            seconds += time.process_time() - start
            rows = zip(masks, sampled, strict=True)
            assert all(accepted)
            assert all(row[i >> 5] >> (i & 31) & 1 for row, (_, (i,)) in rows)
        return seconds / num_steps


def _request(request_id: str) -> Any:
    """What the manager reads of a request."""
    return SimpleNamespace(
        request_id=request_id,
        use_structured_output=True,
        structured_output_request=SimpleNamespace(reasoning_ended=True),
    )


def main() -> None:
    # A lexer is measured through an error, which a backtrace makes 8 times as slow.
    os.environ["RUST_LIB_BACKTRACE"] = "0"
    core, corpus = Core(), json.loads(Path(sys.argv[2]).read_text())
    cases = list(islice(core.cases(corpus), NUM_SEQUENCES))
    theirs = [case.begin_theirs for case in cases]
    report: dict[str, list[list[float]]] = {"first_use": [], "warm": []}
    gc.freeze()  # As an engine does, once it has started.
    for _ in range(NUM_ROUNDS if cases else 0):
        core.compiler.cache = CompiledCache()
        ours = [core.compile_ours(case.translation) for case in cases]
        for pairs in report.values():
            pairs.append([core.seconds_per_step(s, cases) for s in (ours, theirs)])
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
