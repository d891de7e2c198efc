"""Writes one extraction's steps and seconds: with jumps, or on the stock CPU build."""

import json
import sys
import time
from pathlib import Path

from extraction import SENTENCES, params, prompt, start_engine
from orders import ORDER, check_order


def main() -> None:
    llm = start_engine(
        jumps=True,
        max_num_seqs=2,
        max_num_batched_tokens=256,
        kernel_config={"enable_jit_warmup": False},
    )
    core = llm.llm_engine.engine_core.engine_core
    llm.generate("Warm up", params(ORDER, max_tokens=3))
    first_step, start = core.num_executed_steps, time.perf_counter()
    (result,) = llm.generate(prompt(f"As JSON: {SENTENCES[0]}"), params(ORDER))
    report = {
        "seconds": time.perf_counter() - start,
        "steps": core.num_executed_steps - first_step,
        "sentence": SENTENCES[0],
        "text": result.outputs[0].text,
    }
    check_order(report["text"])
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
