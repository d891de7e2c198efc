"""In another process, so that an engine that cannot be imported fails the test."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import make_weights, reference_greedy


@pytest.mark.once
def test_the_engine_starts_on_a_cpu(checkpoint, tmp_path):
    prompt, out = [1, 300, 400], tmp_path / "out.json"
    jobs = json.dumps([(checkpoint(1000, 1000, 1000), [prompt])])
    script = Path(__file__).with_name("stock.py")
    subprocess.run([sys.executable, script, jobs, out], check=True)
    _, ((ids,),) = json.loads(out.read_text())
    assert ids == reference_greedy(make_weights(1000), prompt, 8)
