"""Steps and greedy tokens of one engine, with or without n-gram speculation."""

import json
import sys
from pathlib import Path
from typing import Any

from bench_engine import engine_options
from installed import STOCK
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
PROMPT = '{"id": 1, "ok": true}\n{"id": 2, "ok": false}\n'
# A regex means the same to both sides. A schema's white space would not.
PATTERN = r'(\{"id": [0-9], "ok": (true|false)\}\n){4}'
IDLE_SAMPLERS = {
    "dry": {"multiplier": 0.8, "allowed_length": 99},
    "xtc": {"probability": 1, "threshold": 0.5},
    "top_n_sigma": {"n": 1},
    "typical": {"p": 0.9999},
    "no_repeat_ngram": {"size": 99},
}
"""Each runs at every step, and changes no greedy token."""


def generate(llm: LLM, **options: Any) -> dict[str, Any]:
    engine, results = llm.llm_engine, []
    params = SamplingParams(temperature=0, max_tokens=48, **options)
    engine.add_request("0", PROMPT, params)
    while engine.has_unfinished_requests():
        results += engine.step()
    output = results[-1].outputs[0]
    assert output.finish_reason != "error", output
    return {"steps": len(results), "tokens": list(output.token_ids)}


def main() -> None:
    speculation = dict(NGRAM) if sys.argv[2] == "ngram" else None
    llm = LLM(
        **engine_options(),
        speculative_config=speculation,
        max_num_seqs=2,
        max_num_batched_tokens=256,
        kernel_config={"enable_jit_warmup": False},
    )
    if STOCK:
        as_on_stock = StructuredOutputsParams(regex=PATTERN)
        report = {"regex": generate(llm, structured_outputs=as_on_stock)}
    elif sys.argv[3:] == ["samplers"]:
        report = {"none": generate(llm)} | {
            name: generate(llm, logits_processors=[{"name": name, "args": args}])
            for name, args in IDLE_SAMPLERS.items()
        }
    else:
        encode = llm.get_tokenizer().encode
        specs = {
            "regex": {"pattern": PATTERN},
            "allow_tokens": {"ids": sorted(set(encode(PROMPT)))},
            "ban_tokens": {"ids": encode(" false")},
        }
        report = {
            name: generate(llm, logits_processors=[{"name": name, "args": args}])
            for name, args in specs.items()
        }
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
