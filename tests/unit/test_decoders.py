"""Constraints on each kind of decoder, judged by what that decoder makes of the ids."""

import json
import re
import string

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tiny import spec
from vllm.logits_specs import LogitsSpecError
from vllm.logits_specs.testing import ProcessorTester

LETTERS = [*string.ascii_lowercase, *string.digits, *'é{}[]":,-']
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SPACED = ["▁", "▁ab", "cd", *LETTERS]
LLAMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
KINDS = {
    "Metaspace": (decoders.Metaspace(), SPACED),
    "Metaspace with bytes": (
        decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
        SPACED + BYTES,
    ),
    "Llama": (decoders.Sequence([*LLAMA, decoders.Strip(" ", 1, 0)]), SPACED + BYTES),
    "Replace": (decoders.Replace("▁", " "), SPACED),
    "Fuse": (decoders.Fuse(), [" ", " ab", *LETTERS]),
    "ByteLevel": (
        decoders.Sequence([decoders.ByteLevel()]),
        ["Ġab", *sorted(pre_tokenizers.ByteLevel.alphabet())],
    ),
    "WordPiece": (
        decoders.WordPiece(cleanup=False),
        ["ab", *LETTERS, *(f"##{each}" for each in LETTERS)],
    ),
    "WordPiece with bytes": (
        decoders.Sequence([decoders.ByteFallback(), decoders.WordPiece(cleanup=False)]),
        [*LETTERS, *(f"##{each}" for each in LETTERS), *BYTES[0x80:]],
    ),
    "BPEDecoder": (
        decoders.BPEDecoder(),
        ["ab</w>", *LETTERS, *(f"{each}</w>" for each in LETTERS)],
    ),
}


class Fast:
    """What is read of transformers' fast tokenizers."""

    eos_token_id, all_special_ids = 0, [0]

    def __init__(self, decoder, pieces):
        self.pieces = ["</s>", *pieces]
        self.backend_tokenizer = Tokenizer(
            models.Unigram([(p, -1.0) for p in self.pieces])
        )
        self.backend_tokenizer.decoder = decoder

    def __len__(self):
        return len(self.pieces)

    def convert_ids_to_tokens(self, ids):
        return [self.pieces[i] for i in ids]

    def decode(self, ids):
        """As an engine does: the text that the ids add to a prompt's."""
        prompt = [self.pieces.index("a")]
        return self.backend_tokenizer.decode(prompt + [i for i in ids if i])[1:]


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_decoded_matches(kind):
    tester = ProcessorTester(tokenizer := Fast(*KINDS[kind]))

    def generate(processor, seed):
        return tokenizer.decode(tester.generate([processor], seed=seed).token_ids)

    pattern = r"(ab|é|日){1,2} [a-c]{2} \d"
    schema = {"properties": {"k": {"enum": ["é", "日"]}, "n": {"type": "null"}}}
    schema |= {"type": "object", "required": ["k", "n"], "additionalProperties": False}
    texts, values = set(), set()
    for seed in range(12):
        texts.add(generate(spec("regex", pattern=pattern), seed))
        found = generate(spec("json_schema", schema=schema), seed)
        values.add(json.loads(found)["k"])
    assert all(re.fullmatch(pattern, text) for text in texts) and len(texts) > 6
    assert values == ({"é", "日"} if len(KINDS[kind][1]) > 256 else {"é"})


def test_a_character_that_no_token_spells_is_never_begun():
    tester = ProcessorTester(Fast(*KINDS["Metaspace"]))
    choice = spec("choice", choices=["a日", "b"])
    assert {tester.generate([choice], seed=seed).text for seed in range(8)} == {"b"}
    with pytest.raises(LogitsSpecError, match="no token spells"):
        tester.generate([spec("regex", pattern="a[日本]")])


def test_a_decoder_for_speech_is_refused():
    with pytest.raises(LogitsSpecError, match="drops repeated tokens"):
        ProcessorTester(Fast(decoders.CTC(), LETTERS)).generate(
            [spec("regex", pattern="a")]
        )
