"""Tiny random Llama checkpoints, with any disagreement between their sizes."""

import functools
import json
import random
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

Weights = dict[str, torch.Tensor]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EOS = 2
SPECIAL = ["<unk>", "<s>", "</s>"]
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@functools.cache
def _trained(style: str) -> str:
    """A BPE tokenizer of 1,100 tokens as JSON: Llama-style, or byte-level."""
    rng = random.Random(0)
    syllables = [c + v for c in "bdfgklmnprstvzé" for v in "aeiouü"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(8000)]
    text = [*words, '0 1 2 3 4 5 6 7 8 9 {"a": "b", "c": [1]} ( ) + - .']
    if style == "llama":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence(
            [
                decoders.Replace("▁", " "),
                decoders.ByteFallback(),
                decoders.Fuse(),
                decoders.Strip(" ", 1, 0),
            ]
        )
        options = {"special_tokens": SPECIAL + [f"<0x{b:02X}>" for b in range(256)]}
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet}
    trainer = trainers.BpeTrainer(vocab_size=1100, show_progress=False, **options)
    tokenizer.train_from_iterator([" ".join(text)], trainer)
    return tokenizer.to_str()


def _parts(merge: str | list[str]) -> set[str]:
    first, second = merge.split(" ") if isinstance(merge, str) else merge
    return {first, second, first + second}


def make_tokenizer(end: int, holes: Iterable[int] = (), style: str = "llama") -> Any:
    """A tokenizer with the ids below `end`, less `holes`."""
    spec = json.loads(_trained(style))
    spec["added_tokens"] = spec["added_tokens"][: len(SPECIAL)]
    model, holes = spec["model"], set(holes)
    vocab = {t: i for t, i in model["vocab"].items() if i < end and i not in holes}
    model["vocab"] = vocab
    model["merges"] = [m for m in model["merges"] if _parts(m) <= vocab.keys()]
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT,
    )


def llama_config(vocab_size: int, **settings: Any) -> Any:
    return LlamaConfig(
        **{
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": vocab_size,
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "max_position_embeddings": 256,
            "initializer_range": 0.1,
            "bos_token_id": 1,
            "eos_token_id": EOS,
            "dtype": "float32",
        }
        | settings
    )


def make_weights(
    rows: int, head_rows: int | None = None, loud: Iterable[int] = (), seed: int = 0
) -> Weights:
    """A row's values depend on its id alone. The head favours the `loud` ids."""
    torch.manual_seed(seed)
    weights = LlamaForCausalLM(llama_config(3)).state_dict()
    for name, count in ((EMBEDDING, rows), (HEAD, head_rows or rows)):
        table = torch.randn(1200, 128) * 0.1
        weights[name] = table.repeat(count // 1200 + 1, 1)[:count].clone()
    weights[HEAD][[i for i in loud if i < len(weights[HEAD])]] *= 4
    return weights


def save_checkpoint(
    folder: str | Path,
    config: int,
    rows: int,
    tokens: int,
    *,
    holes: Iterable[int] = (),
    head_rows: int | None = None,
    layout: str = "safetensors",
    tied: bool = False,
    loud: Iterable[int] | None = None,
    style: str = "llama",
    seed: int = 0,
    **settings: Any,
) -> None:
    """By default the ids without a token are loud, so that stock samples them."""
    folder = Path(folder)
    llama_config(config, tie_word_embeddings=tied, **settings).save_pretrained(folder)
    make_tokenizer(tokens, holes, style).save_pretrained(folder)
    if loud is None:
        loud = [*holes, *range(tokens, rows)]
    weights = make_weights(rows, head_rows, loud, seed)
    if tied:
        del weights[HEAD]

    is_bin = layout.endswith("bin")
    stem, suffix = ("pytorch_model", "bin") if is_bin else ("model", "safetensors")
    shard_of = dict.fromkeys(weights, f"{stem}.{suffix}")
    if layout.startswith("sharded"):
        for position, name in enumerate(weights):
            shard_of[name] = f"{stem}-0000{position * 3 // len(weights) + 1}.{suffix}"
        index = json.dumps({"metadata": {}, "weight_map": shard_of})
        (folder / f"{stem}.{suffix}.index.json").write_text(index)
    for shard in set(shard_of.values()):
        part = {name: weights[name] for name in weights if shard_of[name] == shard}
        if is_bin:
            zipped = layout != "legacy-bin"
            torch.save(part, folder / shard, _use_new_zipfile_serialization=zipped)
        else:
            save_file(part, folder / shard, {"format": "pt"})


def with_eos_ids(model: str, folder: str | Path, ids: list[int]) -> str:
    """The folder of a copy whose `generation_config.json` has these EOS ids."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return str(folder)


def with_added_tokens(end: int, *tokens: str) -> Any:
    """`make_tokenizer(end)` as a fine-tuner extends it."""
    tokenizer = make_tokenizer(end)
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def save_architecture(folder: str | Path, model_type: str, **settings: Any) -> Any:
    """Another model than Llama, with 1,032 tokens. Returns transformers' own."""
    sizes = {
        "vocab_size": 1032,
        "hidden_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "intermediate_size": 512,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    make_tokenizer(1032).save_pretrained(folder)
    return model


def reference_model(weights: Weights) -> Any:
    """transformers' model with these weights."""
    rows = min(len(weights[EMBEDDING]), len(weights[HEAD]))
    model = LlamaForCausalLM(llama_config(rows, eos_token_id=None)).eval()
    model.load_state_dict(weights | {n: weights[n][:rows] for n in (EMBEDDING, HEAD)})
    return model.requires_grad_(False)


def reference_greedy(
    weights: Weights, prompt: list[int], count: int, masked: Iterable[int] = ()
) -> list[int]:
    model = reference_model(weights)
    rows = model.config.vocab_size
    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        do_sample=False,
        suppress_tokens=[i for i in masked if i < rows] or None,
    )
    return output[0, len(prompt) :].tolist()
