"""Two ranks that each have a scheduler, as RL trainers start them with torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engines import PROMPT, engine, free_port, run_together
from processors import FAULTY, faulty, spec

SEVENS = spec("regex", pattern="7{3}")
LISTS = [
    [SEVENS],
    [faulty("raise")],
    [faulty("raise", at=99), SEVENS],
    [faulty("factory")],
    [spec("allow_tokens", ids=[5]), SEVENS],
]


@pytest.mark.gpu_runner
@pytest.mark.two_ranks
def test_both_ranks_give_the_same_results(padded, tmp_path):
    command = [sys.executable, "-Pm", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*command, __file__, padded, tmp_path], check=True)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first == second
    alone, raised, chained, unbuilt, empty = first
    assert alone == chained == ["777", None]
    assert "ZeroDivisionError" in raised[1] and "no such setting" in unbuilt[1]
    assert "left no token" in empty[1]


def run_one_rank(model, folder):
    options = {"tensor_parallel_size": 2, "allowed_logits_processors": [FAULTY]}
    with engine(
        model, distributed_executor_backend="external_launcher", **options
    ) as llm:
        requests = ((PROMPT, {"logits_processors": each}) for each in LISTS)
        results = [(o.text, o.stop_reason) for (o,) in run_together(llm, *requests)]
    Path(folder, os.environ["RANK"]).write_text(json.dumps(results))


if __name__ == "__main__":
    run_one_rank(*sys.argv[1:])
