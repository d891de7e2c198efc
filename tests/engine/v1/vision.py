"""A tiny random Qwen2-VL."""

import torch
from transformers import (
    Qwen2VLConfig,
    Qwen2VLForConditionalGeneration,
    Qwen2VLImageProcessor,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
)

from checkpoints import EOS, make_tokenizer

NAMES = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def save_vision_model(folder):
    tokenizer = make_tokenizer(1000)
    tokenizer.add_tokens(list(NAMES.values()), special_tokens=True)
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": EOS,
        "rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]},
    }
    vision = {"depth": 1, "embed_dim": 64, "hidden_size": 128, "num_heads": 1}
    ids = {key: tokenizer.convert_tokens_to_ids(name) for key, name in NAMES.items()}
    config = Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    torch.manual_seed(0)
    Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    images = Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=112 * 112)
    Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor()).save_pretrained(folder)
