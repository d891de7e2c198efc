"""One side of `make demo`: a chat request to the adapter of `demo_training.py`.

The arguments are the report's path, that script's folder, and the messages as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

from installed import STOCK
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

OPTIONS: dict[str, Any] = {
    "enable_lora": True,
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 1 << 28,
}
if not STOCK:
    OPTIONS |= {"lora_extra_vocab_size": 64, "max_lora_whole_embeddings": 1}


def main() -> None:
    folder, messages = Path(sys.argv[2]), json.loads(sys.argv[3])
    llm = LLM(str(folder / "model"), **OPTIONS)
    adapter = LoRARequest("chat", 1, str(folder / "adapter"))
    try:
        llm.llm_engine.add_lora(adapter)
    except Exception as error:
        report = {"refusal": f"{type(error).__name__}: {error}"}
    else:
        params = SamplingParams(temperature=0, max_tokens=32)
        (result,) = llm.chat(messages, params, lora_request=adapter)
        report = {"answer": result.outputs[0].text}
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
