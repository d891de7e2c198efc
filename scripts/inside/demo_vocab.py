"""One side of `make demo`. Runs in an engine environment and writes JSON."""

import json
import sys
import traceback
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import vllm
from installed import V1
from vllm import LLM, SamplingParams

MODEL = "EleutherAI/pythia-70m"
PROMPT = "The capital of France is"
OPTIONS: dict[str, Any] = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
}
if not V1:
    from vllm.model_executor.parallel_utils.parallel_state import (
        destroy_model_parallel as clean_up,
    )

    OPTIONS["swap_space"] = 1
else:
    from vllm.distributed import cleanup_dist_env_and_memory as clean_up

    OPTIONS["kv_cache_memory_bytes"] = 1 << 29


def edited_copy(original: Path, vocab_size: int) -> Path:
    copy = Path("edited").resolve()
    copy.mkdir()
    for file in original.iterdir():
        if file.name != "config.json":
            (copy / file.name).symlink_to(file)
    config = json.loads((original / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"vocab_size": vocab_size}))
    return copy


def complete(model: Path) -> tuple[bool, str]:
    """Whether it shows the fault, and what happened."""
    try:
        llm = LLM(str(model), **OPTIONS)
        (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=12))
        return not (text := result.outputs[0].text), repr(PROMPT + text)
    except AssertionError as error:
        line = traceback.extract_tb(error.__traceback__)[-1].line
        return True, f"AssertionError: {line}"
    finally:
        clean_up()


def count_padding(model: Path, tokens: int) -> tuple[bool, str]:
    llm = LLM(str(model), load_format="dummy", **OPTIONS)
    params = SamplingParams(n=128, max_tokens=128, seed=0, ignore_eos=True)
    try:
        (result,) = llm.generate(PROMPT, params)
    except TypeError as error:  # How 0.3.3 meets a padding id.
        return True, f"TypeError: {error}"
    ids = [i for output in result.outputs for i in output.token_ids]
    padding = sum(i >= tokens for i in ids)
    return padding > 0, f"{padding} padding ids in {len(ids):,} tokens"


def main() -> None:
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    tokens = len(AutoTokenizer.from_pretrained(model))
    report = {
        "version": vllm.__version__,
        "model": MODEL,
        "rows": json.loads((model / "config.json").read_text())["vocab_size"],
        "tokens": tokens,
        "edited": complete(edited_copy(model, tokens)),
        "dummy": count_padding(model, tokens),
    }
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
