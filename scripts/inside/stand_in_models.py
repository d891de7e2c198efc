"""Folders that stand in for the models that upstream's tests name most.

Those tests read only a config and a tokenizer, and a folder in the working directory
hides the model of that name. Each has GPT-2's tokenizer, and padding rows.
"""

import json
import sys
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

MODELS = {
    "facebook/opt-125m": ("opt", "OPTForCausalLM"),
    "Qwen/Qwen3-0.6B": ("qwen3", "Qwen3ForCausalLM"),
    "meta-llama/Llama-3.2-1B": ("llama", "LlamaForCausalLM"),
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", "LlamaForCausalLM"),
    "openai-community/gpt2": ("gpt2", "GPT2LMHeadModel"),
    "gpt2": ("gpt2", "GPT2LMHeadModel"),
}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    for name, (kind, architecture) in MODELS.items():
        folder = Path(sys.argv[2], name)
        config = AutoConfig.for_model(
            kind, architectures=[architecture], vocab_size=50272, dtype="bfloat16"
        )
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    Path(sys.argv[1]).write_text(json.dumps(list(MODELS)))


if __name__ == "__main__":
    main()
