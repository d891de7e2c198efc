"""The file that `make bench SUITE=schemas` takes."""

import gzip
import json

import pytest

from vllm_patches.checks.bench.corpus import read_corpus
from vllm_patches.host.errors import Failure

ENTRY = {"name": "é\u2028", "schema": {}, "tests": [{"valid": True, "data": None}]}
LINE = json.dumps(ENTRY, ensure_ascii=False)


def test_plain_packed_and_saved_on_windows(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(f"\ufeff{LINE}\r\n\r\n{LINE}".encode())
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(f"{LINE}\n{LINE}\n".encode()))
    for path in tmp_path.glob("*.jsonl*"):
        assert read_corpus(str(path)) == [ENTRY] * 2


@pytest.mark.parametrize("wrong", ["{", "[]", '{"schema": {}, "tests": [{"data": 1}]}'])
def test_a_wrong_line_is_named(tmp_path, wrong):
    (path := tmp_path / "a.jsonl").write_text(f"{LINE}\n{wrong}\n")
    with pytest.raises(Failure, match="line 2: it must be like"):
        read_corpus(str(path))


def test_no_file(tmp_path):
    with pytest.raises(Failure, match="needs CORPUS="):
        read_corpus("")
    with pytest.raises(Failure, match="Cannot read"):
        read_corpus(str(tmp_path / "missing"))
