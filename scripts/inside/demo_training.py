"""Has TRL's `SFTTrainer` teach a model a chat template with new tokens, with LoRA.

The arguments are the report's path, a folder and the number of steps. The folder gets
`adapter`, and `model` unless it has one. The report has the answer that peft gives.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Who are you?"}]
ANSWER = [{"role": "assistant", "content": "An adapter with new tokens."}]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|done|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def save_untied(folder: str) -> None:
    """Save the model with a head of its own: TRL cannot add tokens to a tied one."""
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def train(base: str, folder: str, steps: int) -> None:
    """Save an adapter. The trainer itself decides which rows to add and to train."""
    source = AutoTokenizer.from_pretrained(base, chat_template=TEMPLATE)
    source.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    source.add_special_tokens({"eos_token": "<|done|>"})
    set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        source.save_pretrained(scratch)
        config = SFTConfig(
            scratch,
            chat_template_path=scratch,
            learning_rate=3e-3,
            max_steps=steps,
            per_device_train_batch_size=1,
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to="none",
        )
        data = Dataset.from_list([{"prompt": QUESTION, "completion": ANSWER}])
        trainer = SFTTrainer(base, config, None, data, peft_config=LoraConfig())
        trainer.train()
        trainer.save_model(folder)


def ask_peft(base: str, folder: str) -> dict[str, Any]:
    """The ids of the prompt and of the greedy answer, and the answer's text."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer))
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    (ids,) = PeftModel.from_pretrained(model, folder).generate(
        **prompt, max_new_tokens=32, eos_token_id=tokenizer.eos_token_id
    )
    answer = ids[prompt["input_ids"].shape[1] :].tolist()
    return {
        "prompt_ids": prompt["input_ids"][0].tolist(),
        "answer_ids": answer,
        "answer": tokenizer.decode(answer, skip_special_tokens=True),
    }


def main() -> None:
    base, adapter = (str(Path(sys.argv[2], name)) for name in ("model", "adapter"))
    if not Path(base).exists():
        save_untied(base)
    train(base, adapter, int(sys.argv[3]))
    report = {"model": MODEL, "question": QUESTION} | ask_peft(base, adapter)
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
