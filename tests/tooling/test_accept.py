"""`make accept` up to where it needs an engine. `test_acceptance.py` has the checks."""

import json
import os
import queue
import re
import subprocess
import sys
import venv
from types import SimpleNamespace

import pytest

from acceptance import scratch, table
from acceptance.threads import meanwhile
from toy import REPO
from vllm_patches.host.errors import Failure


def test_the_rows_are_the_readmes():
    section = (REPO / "README.md").read_text().partition("\n| Feature |")[2]
    _, _, *lines = section.partition("\n\n")[0].splitlines()
    features = [re.sub(r"\[(.*?)\]\(.*?\)", r"\1", x.split("|")[1]) for x in lines]
    assert [row.feature for row in table.ROWS] == list(map(str.strip, features))


def test_the_page_describes_each_row():
    page = (REPO / "docs" / "acceptance.md").read_text()
    assert re.findall(r"(?m)^\| `(\w+)` \|", page) == [
        *table.COLUMNS,
        *(row.check for row in table.ROWS),
    ]


def test_words_select_rows_and_columns():
    rows, columns = table.select(["ranks", "limits", "padding"])
    assert [row.check for row in rows] == ["padding", "limits"] and columns == ["ranks"]
    assert table.select([]) == (table.ROWS, list(table.COLUMNS))


def test_what_cannot_be_checked_is_refused(checkout, tmp_path):
    home = tmp_path / "it's $an env"
    venv.create(home, symlinks=True)
    into = f"INTO={home}/bin/python"
    assert "make accept INTO=python" in checkout.refuses("accept")
    assert "no program" in checkout.refuses("accept", f"INTO={home}")
    assert f"{home}/bin/python has no vLLM" in checkout.refuses("accept", into)
    (package := next(home.glob("lib/*/site-packages")) / "vllm").mkdir()
    (package / "__init__.py").touch()
    assert "the V0 engine" in checkout.refuses("accept", into)
    (package / "v1").mkdir()
    assert "No module named" in checkout.refuses("accept", into)
    assert not list(home.rglob("*.pyc"))


@pytest.mark.parametrize(
    ("words", "message"),
    [("jumps", "Choose from the rows"), ("plain draft_model", "Omit a word")],
)
def test_the_script_alone_refuses_wrong_words(words, message):
    command = [sys.executable, "-S", REPO / "scripts/inside/accept.py", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr


def test_servers_find_pythons_programs_and_no_source_of_kernels():
    code = (
        "import json, os; from acceptance import scratch\n"
        "with scratch.folder(): print(json.dumps(dict(os.environ)))"
    )
    env = {"PYTHONPATH": f"{REPO}/scripts:{REPO}/scripts/inside", "PATH": "/mine"}
    env["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
    got = json.loads(subprocess.check_output([sys.executable, "-Bc", code], env=env))
    assert got["PATH"] == f"/mine:{os.path.dirname(sys.executable)}"
    assert got["FLASHINFER_CUBINS_REPOSITORY"].startswith("file:")
    assert "VLLM_HAS_FLASHINFER_CUBIN" not in got


def test_a_folder_that_cannot_run_kernels_is_refused(tmp_path, monkeypatch):
    mount = SimpleNamespace(f_flag=os.ST_NOSUID)
    monkeypatch.setattr(os, "statvfs", lambda _: mount)
    scratch.require_executable(tmp_path)
    mount.f_flag |= os.ST_NOEXEC
    with pytest.raises(Failure, match="Set TMPDIR"):
        scratch.require_executable(tmp_path)


def test_other_requests_go_on_for_as_long_as_a_checks_own():
    calls = queue.SimpleQueue()
    with meanwhile(calls.put, "call") as results:
        assert [calls.get(timeout=60) for _ in range(3)] == ["call"] * 3
    assert len(results) == 3 + calls.qsize()
    with pytest.raises(ValueError, match="no number"), meanwhile(int, "no number"):
        pass
