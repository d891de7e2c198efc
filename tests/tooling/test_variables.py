"""Make variables reach the tooling as text, whatever they hold."""

import json
import re
import shutil
from pathlib import Path

import pytest

from toy import REPO
from vllm_patches.host import files

TEXT = '-it\'s "a" $HOME $(shell touch ran) `touch ran`; touch ran # \\ é\n%,)'
SHOW = "import json, sys; print(json.dumps(sys.argv[2:]))"


@pytest.mark.parametrize("how", ["arguments", "environment"])
def test_every_variable_of_every_target(checkout, how):
    makefile = (REPO / "Makefile").read_text()
    targets = re.findall(r"(?m)^([a-z-]+): ##", makefile)
    variables = set(re.findall(r"\$\$([A-Z_]+)", makefile))
    assert len(targets) > 15 and {"WHEEL", "K", "RELEASE"} <= variables
    checkout.write("scripts/run.py", SHOW)
    if how == "arguments":
        output = checkout.make(*targets, *(f"{name}={TEXT}" for name in variables))
    else:
        checkout.env |= dict.fromkeys(variables, TEXT)
        output = checkout.make(*targets)
    commands = list(map(json.loads, output.splitlines()))
    assert len(commands) == len(targets)
    assert {word.partition("=")[2] for words in commands for word in words} == {TEXT}
    assert not (checkout.root / "ran").exists()


def test_a_variable_that_is_meant_for_another_tool(checkout):
    checkout.write("scripts/run.py", "import os; print(os.environ['PIP_PROXY'])")
    assert checkout.make("wheel", f"PIP_PROXY={TEXT}") == f"{TEXT}\n"
    assert not (checkout.root / "ran").exists()


def test_a_wheel_in_an_awkward_folder(checkout):
    checkout.make("wheel")
    folder = checkout.root / "it's $x [1]"
    folder.mkdir()
    wheel = shutil.move(checkout.wheel, folder)
    digest = files.sha256(Path(wheel))
    assert f"sha256:{digest}" in checkout.make("verify", f"WHEEL={wheel}")
    assert "No such file: it's.whl." in checkout.refuses("verify", "WHEEL=it's.whl")
    assert "Unknown release '--help'" in checkout.refuses("wheel", "RELEASE=--help")
