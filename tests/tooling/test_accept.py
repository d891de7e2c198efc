"""`make accept` up to where it needs an engine. `test_acceptance.py` has the checks."""

import re
import subprocess
import sys
import venv

import pytest

from acceptance import table
from toy import REPO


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
