"""An extraction of six short fields, as the demo and the benchmarks ask for it."""

from itertools import product
from typing import Any

from bench_engine import engine_options
from installed import STOCK
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    f"{name} paid for {count} books, sent by {method} mail as a gift."
    for name, count, method in product(
        ["Ada", "Omar", "Mei", "Ivan"], [3, 5], ["express", "standard"]
    )
]


def start_engine(jumps: bool, **options: Any) -> LLM:
    """An engine with the default backend and whitespace. Stock never jumps."""
    if not STOCK:
        options["jump_forward"] = jumps
    return LLM(**engine_options(MODEL) | options)


def prompt(request: str) -> str:
    return f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n"


def params(schema: dict[str, Any], max_tokens: int = 150) -> SamplingParams:
    """A greedy request with the schema in the standard field."""
    given = StructuredOutputsParams(json=schema)
    return SamplingParams(
        temperature=0, max_tokens=max_tokens, structured_outputs=given
    )
