"""Judges each schema of a corpus by its instances, with this vLLM's own masks."""

import gc
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from installed import STOCK

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 60
"""For one schema. Stock has no limit of its own."""

TryToken = Callable[[int], bool]
"""Whether the next mask allows the token. If so, the sequence moves past it."""
Begin = Callable[[], TryToken]


def our_compiler() -> Callable[[Any], Begin]:
    from vllm.constraints.compile.compiler import compiler_for
    from vllm.limits.settings import SPEC_SECONDS
    from vllm.logits_specs import LogitsSpec, Registry, Vocabulary

    registry = Registry(Vocabulary(len(TOKENIZER), lambda: TOKENIZER))
    compiler_for(registry.vocabulary).prepare("llguidance")

    def compile_schema(schema: Any) -> Begin:
        spec, start = LogitsSpec("json_schema", {"schema": schema}), time.process_time()
        registry.build(spec).next_token_bitmask([])
        if time.process_time() - start > SPEC_SECONDS.value:
            raise ValueError("too costly to compile")

        def begin() -> TryToken:
            processor = registry.build(spec)
            output: list[int] = []

            def try_token(token_id: int) -> bool:
                bits = processor.next_token_bitmask(output)
                output.append(token_id)
                return bool(bits[token_id // 8] >> token_id % 8 & 1)

            return try_token

        return begin

    return compile_schema


def stock_compiler() -> Callable[[Any], Begin]:
    """`structured_outputs` with the default backend, which falls back by schema."""
    from vllm.config import ModelConfig, VllmConfig
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.request import get_structured_output_key
    from vllm.v1.structured_output.utils import allocate_token_bitmask

    config = VllmConfig(model_config=ModelConfig(MODEL))
    manager = StructuredOutputManager(config)
    bits = allocate_token_bitmask(1, config.model_config.get_vocab_size())
    for name in ("xgrammar", "guidance"):
        manager._get_backend(name)

    def compile_schema(schema: Any) -> Begin:
        params = SamplingParams(
            structured_outputs=StructuredOutputsParams(json=json.dumps(schema))
        )
        params._validate_structured_outputs(
            config.model_config, config.structured_outputs_config, manager.tokenizer
        )
        backend = manager._get_backend(params.structured_outputs._backend)
        key = get_structured_output_key(params.structured_outputs)

        def begin() -> TryToken:
            grammar = backend.compile_grammar(*key)

            def try_token(token_id: int) -> bool:
                grammar.fill_bitmask(bits, 0)
                if not int(bits[0, token_id // 32]) >> token_id % 32 & 1:
                    return False
                if not grammar.accept_tokens("", [token_id]):
                    raise RuntimeError("it rejects a token that its mask allows")
                return True

            return try_token

        backend.compile_grammar(*key).fill_bitmask(bits, 0)
        return begin

    return compile_schema


def judge(entry: dict[str, Any]) -> dict[str, Any]:
    """The schema's worst outcome, and the seconds to its first mask."""
    start = time.perf_counter()
    try:
        begin = COMPILE(entry["schema"])
    except Exception as e:
        return {"outcome": "refused", "cause": str(e)[:300]}
    result = {"outcome": "passed", "seconds": time.perf_counter() - start}
    for test in entry["tests"]:
        text = json.dumps(test["data"], ensure_ascii=False)
        ids = [
            *TOKENIZER.encode(text, add_special_tokens=False),
            TOKENIZER.eos_token_id,
        ]
        try:
            is_allowed = all(map(begin(), ids))
        except Exception as e:
            return result | {"outcome": "failed", "cause": str(e)[:300]}
        if is_allowed and not test["valid"]:
            return result | {"outcome": "widened", "cause": text[:300]}
        if test["valid"] and not is_allowed:
            result |= {"outcome": "blocked", "cause": text[:300]}
    return result


def judge_all(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """In a child, which is replaced when a schema hangs it or crashes it."""
    results: list[dict[str, Any]] = []
    while len(results) < len(entries):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for entry in entries[len(results) :]:
                try:
                    results.append(
                        pool.apply_async(judge, [entry]).get(PATIENCE_SECONDS)
                    )
                except multiprocessing.TimeoutError:
                    results.append(
                        {"outcome": "refused", "cause": "it does not answer"}
                    )
                    break
    return results


if __name__ == "__main__":
    TOKENIZER = AutoTokenizer.from_pretrained(MODEL)
    COMPILE = stock_compiler() if STOCK else our_compiler()
    corpus = json.loads(Path(sys.argv[2]).read_text())
    gc.freeze()  # As an engine does, once it has started.
    Path(sys.argv[1]).write_text(json.dumps(judge_all(corpus)))
