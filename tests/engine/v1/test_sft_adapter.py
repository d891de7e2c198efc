"""An adapter that TRL's own `SFTTrainer` saved after it added chat tokens."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engines import engine
from saved_adapters import KINDS, ROOM, check_like_peft, save_kind
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

SCRIPT = Path(__file__).parents[3] / "scripts" / "inside" / "demo_training.py"
LAYOUTS = [
    pytest.param({}, id="one rank"),
    pytest.param({"tensor_parallel_size": 2}, id="tensor", marks=pytest.mark.two_ranks),
    pytest.param(
        {"pipeline_parallel_size": 2},
        id="pipeline",
        marks=[pytest.mark.two_ranks, pytest.mark.once],
    ),
]


@pytest.fixture(scope="module")
def base(checkpoint):
    return checkpoint(1000, 1000, 1000)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """The adapter, and what the script reports of peft's answer with it."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "model").symlink_to(base)
    env = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-P", SCRIPT, folder / "report.json", folder, "64"]
    subprocess.run(command, env=env, check=True, cwd=folder)
    report = json.loads((folder / "report.json").read_text())
    return LoRARequest("chat", 1, str(folder / "adapter")), report


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_answers_a_chat_request_as_peft_does(base, trained, tmp_path, layout):
    adapter, peft = trained
    params = SamplingParams(temperature=0, max_tokens=32)
    # With this many rows, a trained table is whole on the first of two ranks only.
    with engine(base, **ROOM | layout | {"lora_extra_vocab_size": 408}) as llm:
        (result,) = llm.chat(peft["question"], params, lora_request=adapter)
        assert result.prompt_token_ids == peft["prompt_ids"]
        (output,) = result.outputs
        assert list(output.token_ids) == peft["answer_ids"]
        assert (output.text.strip(), output.finish_reason) == (peft["answer"], "stop")
        assert min(peft["prompt_ids"][0], peft["answer_ids"][-1]) >= 1000
        if not layout:
            return

        kinds = [KINDS[kind] for kind in ("tokens", "LoRA on both", "both whole")]
        adapters = [
            save_kind(tmp_path / str(n), base, **k) for n, k in enumerate(kinds)
        ]
        check_like_peft(llm, base, adapters)
