"""The engine's part of `make bench`. Runs in an engine environment and writes JSON."""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

MODEL = "EleutherAI/pythia-70m"
BATCH, TOKENS, REPEATS = 16, 32, 5


def tokens_per_second(llm: LLM, params: SamplingParams) -> float:
    """The best of several runs, which is the least disturbed one."""
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        llm.generate(["Once upon a time"] * BATCH, params, use_tqdm=False)
        seconds.append(time.perf_counter() - start)
    return BATCH * TOKENS / min(seconds)


def main() -> None:
    llm = LLM(
        MODEL,
        dtype="float32",
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 29,
        max_model_len=256,
    )
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    report = {"plain": tokens_per_second(llm, params)}
    if "processors" in sys.argv:
        params.logits_processors = [
            {"name": "regex", "args": {"pattern": "[a-z ]{999}"}}
        ]
        report["regex"] = tokens_per_second(llm, params)
        start = time.perf_counter()
        schema = {"type": "array", "minItems": 10**8}
        params.logits_processors = [{"name": "json_schema", "args": {"schema": schema}}]
        try:
            llm.generate("A", params)
        except ValueError:
            report["refusal"] = time.perf_counter() - start
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
