"""The measure of a JSON text, against what `json` parses from it."""

import json
import random

import pytest

from vllm.limits.json_size import COMMAS_PER_VALUE, JsonSize

PIECES = ['"', "\\", "\\\\", "[", "]", "{", "}", ",", "\n", "a", "é", "≜", "嬢", "😀"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"]


def drawn(rng, depth):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))

    items = range(rng.randrange(5))
    match rng.randrange(4 if depth else 2):
        case 0:
            return text()
        case 1:
            return rng.choice([None, True, -1.5, [7] * rng.randrange(40)])
        case 2:
            return [drawn(rng, depth - 1) for _ in items]
    return {text(): drawn(rng, depth - 1) for _ in items}


def counted(value):
    """Its objects, lists, keys and strings; its commas; its depth."""
    if not isinstance(value, dict | list):
        return isinstance(value, str), 0, 0
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    wholes, commas, depths = zip((0, 0, 0), *map(counted, inner), strict=True)
    return 1 + sum(wholes), max(len(value) - 1, 0) + sum(commas), 1 + max(depths)


def measured(text, chunk_size):
    size = JsonSize()
    for start in range(0, len(text), chunk_size):
        size.add(text[start : start + chunk_size])
        size.add(b"")
    return size.num_values, size.depth


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_counts_what_json_parses(encoding):
    rng = random.Random(encoding)
    for number in range(100):
        value = {"body": drawn(rng, 4)}
        text = " " * (number % 7) + json.dumps(value, ensure_ascii=number % 3 == 0)
        text = text.encode(encoding)
        assert json.loads(text) == value
        wholes, commas, depth = counted(value)
        right = wholes + commas // COMMAS_PER_VALUE, depth
        for chunk_size in (1, 3, rng.randrange(4, 40), len(text)):
            assert measured(text, chunk_size) == right, (text, chunk_size)


def test_an_upload_measures_nothing():
    assert measured(b"--boundary\r\n" + b"[{}" * 1000, 100) == (0, 0)


@pytest.mark.parametrize("start", [b"{", b"[\0", b"\xff\xfe[\0"])
def test_broken_text_is_left_to_the_parser(start):
    rng = random.Random(0)
    for _ in range(100):
        text = start + bytes(rng.choices(b'"\\[]\xff\xd8\0', k=30))
        assert measured(text, rng.randrange(1, 9))[0] <= len(text)
