"""`vllm vocab`. Sizes are given as config / checkpoint rows / tokens."""

import argparse
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlavaConfig

from checkpoints import EMBEDDING, HEAD, llama_config, make_tokenizer, make_weights
from engines import V1, engine, run_command
from hub import hub

pytestmark = pytest.mark.once

MODULE = f"vllm.vocab.{'v1' if V1 else 'v0'}.frontend.subcommand"
COMMAND = [Path(sys.executable).with_name("vllm"), "vocab"]
if not V1:
    COMMAND = [sys.executable, "-Pm", "vllm.entrypoints.vocab"]


def report_on(model, *flags):
    from vllm.vocab import command
    from vllm.vocab.limit import parse_vocab_limit
    from vllm.vocab.report import make_report

    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    args = parser.parse_args([str(model), *flags])
    checkpoint = importlib.import_module(MODULE).read_checkpoint(args)
    return make_report(checkpoint, parse_vocab_limit(args.vocab_limit or "auto"))


def test_the_command(checkpoint, tmp_path):
    command = [*COMMAND, checkpoint(1000, 1032, 1002), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "config_vocab_size": 1000,
        "checkpoint_rows": {EMBEDDING: 1032, HEAD: 1032},
        "tokenizer_size": 1002,
        "loads": True,
        "refusal": None,
        "vocab_size": 1032,
        "masked_token_ids": list(range(1002, 1032)),
        "tokens_without_rows": {},
        "stock_loads": False,
        "config_edit": {"vocab_size": 1032},
        "notes": [],
    }
    refused = run_command([*COMMAND, checkpoint(1034, 1032, 1034)])
    token = make_tokenizer(1034).convert_ids_to_tokens(1033)
    assert refused.returncode == 1
    for part in (repr(token), "ids 1032-1033", 'set {"vocab_size": 1032} in config'):
        assert part in refused.stdout
    empty = run_command([*COMMAND, tmp_path])
    assert (empty.returncode, empty.stdout) == (2, "")
    assert f"Cannot report on {tmp_path}" in empty.stderr


def test_its_edit_makes_stock_and_transformers_load(checkpoint, stock_python, tmp_path):
    model = shutil.copytree(
        checkpoint(1064, 1032, 1000, pad_token_id=1040), tmp_path / "model"
    )
    with pytest.raises((RuntimeError, ValueError)):
        AutoModelForCausalLM.from_pretrained(model)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | report_on(model).config_edit)
    )

    AutoModelForCausalLM.from_pretrained(model)
    script, out = Path(__file__).with_name("stock.py"), tmp_path / "out.json"
    jobs = json.dumps([(str(model), [])])
    subprocess.run([*stock_python, script, jobs, out], check=True)
    assert json.loads(out.read_text())[1] == [[]]
    report = report_on(model)
    assert report.stock_loads and report.config_edit is None


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    config=st.sampled_from([400, 1000, 1002, 1032, 1301]),
    rows=st.sampled_from([1000, 1032, 1280, 1301]),
    head_rows=st.sampled_from([None, None, 1000, 1032]),
    tokens=st.sampled_from([1000, 1002, 1040]),
    limit=st.sampled_from(["auto", "auto", "tokenizer", "off", "1016"]),
)
def test_it_agrees_with_the_engine(checkpoint, config, rows, head_rows, tokens, limit):
    model = checkpoint(config, rows, tokens, head_rows=head_rows)
    report = report_on(model, f"--vocab-limit={limit}")
    try:
        with engine(model, vocab_limit=limit) as llm:
            size = llm.llm_engine.model_config.get_vocab_size()
            found = True, size, llm.get_masked_token_ids()
    except ValueError:
        found = False, None, []
    assert (report.loads, report.vocab_size, report.masked_token_ids) == found


def test_a_head_and_an_embedding_that_differ(checkpoint):
    from vllm.vocab.command import as_text

    report = report_on(checkpoint(1032, 1032, 1000, head_rows=1008))
    assert report.loads and not report.stock_loads and report.config_edit is None
    assert "none helps" in as_text(report)


@pytest.mark.v1
@pytest.mark.parametrize("fault", ["lm_head.weight", "tokenizer cannot be loaded"])
def test_other_faults_of_the_vocabulary(checkpoint, tmp_path, fault):
    model = checkpoint(1032, 1032, 1000, tied=fault == "lm_head.weight")
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    llama_config(1032).save_pretrained(tmp_path)
    if "tokenizer" in fault:
        (tmp_path / "tokenizer.json").write_text("{")
    report = report_on(tmp_path)
    assert report.loads is False and fault in report.refusal
    with pytest.raises(ValueError), engine(str(tmp_path)):
        pass


def test_it_says_when_auto_is_unsure(checkpoint):
    report = report_on(checkpoint(1501, 1501, 1000))
    assert not report.masked_token_ids and "not look like padding" in report.notes[0]


@pytest.mark.v1
def test_the_edit_for_a_nested_config(tmp_path):
    LlavaConfig(text_config=llama_config(1000).to_dict()).save_pretrained(tmp_path)
    make_tokenizer(1000).save_pretrained(tmp_path)
    weights = {f"language_model.{n}": w for n, w in make_weights(1032).items()}
    save_file(weights, tmp_path / "model.safetensors")
    assert report_on(tmp_path).config_edit == {"text_config": {"vocab_size": 1032}}


def test_a_model_on_the_hub_is_not_downloaded(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    command = [*COMMAND, "EleutherAI/pythia-70m", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert report["masked_token_ids"] == list(range(50277, 50304))
    assert report["loads"] and report["stock_loads"]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert 0 < sum(path.lstat().st_size for path in files) < 10 << 20


@pytest.mark.v1
@pytest.mark.parametrize("layout", ["bin", "legacy-bin"])
def test_nor_is_a_bin_file(checkpoint, tmp_path, monkeypatch, layout):
    model = checkpoint(20000, 21000, 1000, layout=layout)
    with hub(model) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        done = subprocess.run([*COMMAND, "org/model", "--json"], stdout=subprocess.PIPE)
    assert json.loads(done.stdout)["config_edit"] == {"vocab_size": 21000}
    assert server.bytes_sent < Path(model, "pytorch_model.bin").stat().st_size / 10
