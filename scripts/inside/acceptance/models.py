"""The tiny models and adapters, as files and as transformers runs them.

Heads of 64 in bfloat16, and LoRA of rank 8, are sizes that GPU kernels take.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from checkpoints import (
    EMBEDDING,
    HEAD,
    Weights,
    make_weights,
    reference_model,
    save_checkpoint,
    with_added_tokens,
)

TOKENS, ROWS, RANK = 1000, 1032, 8
PADDING = range(TOKENS, ROWS)
"""The head favours these ids, so an engine samples them unless it masks them."""
GROWN = TOKENS + 16
"""The number of tokens after a weight update."""
CAT, DOG = NEW = [TOKENS, TOKENS + 1]
"""The ids that an adapter adds."""
_MARKERS = ["<tool_call>", "</tool_call>"]
_TEMPLATE = "<cat>{{ messages[0].content }}<dog>"
_PEFT = "base_model.model."


def _tokenizer(*added: str) -> Any:
    return with_added_tokens(TOKENS - len(_MARKERS), *_MARKERS, *added)


class Reference:
    """transformers' model with some weights, in float32."""

    def __init__(self, weights: Weights) -> None:
        self._model = reference_model(weights)

    def logits(self, prompt: Sequence[int], output: Sequence[int]) -> torch.Tensor:
        """For each token of the output, the scores from which it was chosen."""
        ids = torch.tensor([[*prompt, *output[:-1]]])
        return self._model(ids).logits[0, len(prompt) - 1 :]


class Models:
    """Saves them all in a folder. Each `Path` is a model's or an adapter's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tokenizer = _tokenizer()
        self.padded = self._save("padded", ROWS, ROWS)
        self.mismatched = self._save("mismatched", TOKENS, ROWS)
        # It has the same weights, so that the model accepts its drafts.
        self.draft = self._save("draft", 1024, 1024)
        self.grown = self._save("grown", ROWS, ROWS)
        added = (f"<new{id_}>" for id_ in range(TOKENS, GROWN))
        _tokenizer(*added).save_pretrained(self.grown)
        self.with_old_file = self._save("with-old-file", ROWS, ROWS)
        self.old = self._save("old", ROWS, ROWS, seed=1)
        old_file = self.with_old_file / "model_old.safetensors"
        shutil.copy(self.old / "model.safetensors", old_file)

        weights = make_weights(ROWS, loud=PADDING)
        self.base = Reference(weights)
        saved, merged = _lora(weights)
        self.lora, self.with_lora = self._save_adapter("lora", saved), Reference(merged)
        self.pets, self.with_pets = self._save_pets(saved, merged)

    def _save(self, name: str, vocab_size: int, rows: int, seed: int = 0) -> Path:
        folder = self._folder / name
        save_checkpoint(folder, vocab_size, rows, TOKENS, seed=seed, dtype="bfloat16")
        self.tokenizer.save_pretrained(folder)
        return folder

    def _save_adapter(self, name: str, tensors: Weights, **config: Any) -> Path:
        (folder := self._folder / name).mkdir()
        config |= {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
        config |= {"target_modules": ["q_proj", "v_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        named = {_PEFT + key: tensor for key, tensor in tensors.items()}
        save_file(named, folder / "adapter_model.safetensors")
        return folder

    def _save_pets(self, saved: Weights, merged: Weights) -> tuple[Path, Reference]:
        """The LoRA with two new tokens, their embeddings and a whole head, as TRL's."""
        trained = make_weights(ROWS, seed=2)
        embedding, rows = merged[EMBEDDING].clone(), trained[EMBEDDING][NEW]
        embedding[NEW] = rows
        delta = "model.embed_tokens.token_adapter.trainable_tokens_delta"
        folder = self._save_adapter(
            "pets",
            saved | {delta: rows, HEAD: trained[HEAD]},
            trainable_token_indices={"embed_tokens": NEW},
            modules_to_save=["lm_head"],
        )
        tokenizer = _tokenizer("<cat>", "<dog>")
        tokenizer.chat_template = _TEMPLATE
        tokenizer.save_pretrained(folder)
        return folder, Reference(merged | {EMBEDDING: embedding, HEAD: trained[HEAD]})


def _lora(weights: Weights) -> tuple[Weights, Weights]:
    """A random LoRA's tensors, and the weights with it merged in."""
    saved, merged = {}, dict(weights)
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            down = torch.randn(RANK, weight.shape[1]) * 0.15
            up = torch.randn(weight.shape[0], RANK) * 0.15
            saved[name.replace("weight", "lora_A.weight")] = down
            saved[name.replace("weight", "lora_B.weight")] = up
            merged[name] = weight + up @ down
    return saved, merged
