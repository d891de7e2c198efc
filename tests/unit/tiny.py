"""A tokenizer in plain Python, and a sampling loop over random logits."""

from types import SimpleNamespace

import torch

from vllm.logits_specs.runtime.chain import Chain, Job, run_chains

EOS = 1
WORDS = ["ba", "da", "bada", "▁ke", "lo", "12", "true", "null", '":', '",', "é"]
PIECES = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["<think>", "<|user|>", *WORDS]
SIZE = 280
"""With padding: the ids from `len(PIECES)` on have no token."""


class Tokenizer:
    """SentencePiece's conventions, with byte fallback."""

    unk_token, eos_token_id, all_special_ids = "<unk>", EOS, [0, EOS]
    added_tokens_decoder = {
        PIECES.index("<think>"): SimpleNamespace(special=False),
        PIECES.index("<|user|>"): SimpleNamespace(special=True),
    }

    def __init__(self, holes=()):
        self.pieces = {i: piece for i, piece in enumerate(PIECES) if i not in holes}

    def __len__(self):
        return len(self.pieces)

    def get_vocab(self):
        return {piece: i for i, piece in self.pieces.items()}

    def convert_ids_to_tokens(self, ids):
        return [self.pieces.get(i, self.unk_token) for i in ids]

    def encode(self, text, add_special_tokens):
        """With the space that SentencePiece puts first."""
        if text.startswith("ke"):
            return [PIECES.index("▁ke"), *(byte + 2 for byte in text[2:].encode())]
        return [byte + 2 for byte in f" {text}".encode()]


def decode(ids):
    return b"".join(
        bytes([i - 2]) if i < 258 else PIECES[i].replace("▁", " ").encode()
        for i in ids
        if i != EOS
    ).decode()


def spec(name, **args):
    return {"name": name, "args": args}


def sample(registry, processors, device, count=8, max_tokens=200):
    """The texts of `count` sequences in one batch. Each must reach its EOS."""
    random = torch.Generator().manual_seed(0)
    jobs = [Job(row, Chain(registry, processors), [5], []) for row in range(count)]
    for _ in range(max_tokens):
        running = [job for job in jobs if EOS not in job.output]
        if not running:
            return [decode(job.output) for job in jobs]
        logits = torch.randn(count, SIZE, generator=random).to(device)
        assert run_chains(running, logits) == {}
        for job in running:
            job.output.append(int(logits[job.row].argmax()))
    raise AssertionError("A sequence did not end.")
