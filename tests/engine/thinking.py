"""A tiny Llama that is trained until it reasons, answers and calls a tool."""

import torch
from transformers import LlamaForCausalLM

from checkpoints import EOS, llama_config, make_tokenizer

THOUGHT, ANSWER = "kelo mi", "bada"
# As one token, so that a call takes few steps.
CALL = '{"name": "weather", "arguments": {"hot": true}}'
TOOL_CALL = f"<tool_call>{CALL}</tool_call>"
HARMONY_HEAD = "<|channel|>analysis<|message|>mi<|end|><|channel|>final<|message|>"
REPLIES = {
    "talk": f"<think>{THOUGHT}</think>{ANSWER}",
    "call": f"<think>{THOUGHT}</think>{TOOL_CALL}",
    "rush": f"<think>{THOUGHT}{TOOL_CALL}",  # Qwen3's parser takes this for an end.
    "harmony": HARMONY_HEAD + ANSWER,
}
TEMPLATE = (
    "{{ messages[-1].content }}<|assistant|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)

TOKENIZER = make_tokenizer(1000, style="bytes")
TOKENIZER.chat_template = TEMPLATE
# As in Qwen3, these are ordinary added tokens.
TOKENIZER.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", CALL])
TOKENIZER.add_tokens(
    ["<|assistant|>", "<|channel|>", "<|message|>", "<|end|>"], special_tokens=True
)
END_OF_THOUGHT = TOKENIZER.convert_tokens_to_ids("</think>")


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def prompt(question):
    return ids(f"{question}<|assistant|>")


def save_thinker(folder):
    """Its 1,032 rows include padding."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(llama_config(1032, initializer_range=0.02))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    texts = [prompt(question) + ids(reply) for question, reply in REPLIES.items()]
    for _ in range(80):
        for text in texts:
            tokens = torch.tensor([[*text, EOS]])
            model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
