"""The series, the pin and the patches, as editors save them."""

import subprocess
import sys

import pytest

from toy import edit, mail

FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: (
        "# top\n\n" + text.replace("\n", "  # why\n \n")
    ).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def test_every_form_gives_the_same_wheel(checkout):
    checkout.make("wheel")
    expected = checkout.wheel.read_bytes()
    typed = [checkout.release / name for name in ("series", "release.toml")]
    texts = {
        path: path.read_text() for path in [*typed, checkout.release / "mask.patch"]
    }
    for name, form in FORMS.items():
        for path, text in texts.items():
            applies = path in typed or name not in ("comments", "utf-16")
            path.write_bytes(form(text) if applies else text.encode())
        checkout.wheel.unlink()
        checkout.make("wheel")
        assert checkout.wheel.read_bytes() == expected, name


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("series", "late.patch", "lost.patch", "series, line 3: "),
        ("series", "late.patch", "mask.patch", "mask.patch is listed twice"),
        ("series", "late.patch", "late.patch -R", "unexpected '-R'"),
        ("release.toml", "revision = 1", "revision = one", "line 3"),
        ("release.toml", "revision = 1", 'revision = "1"', "as a whole number"),
        ("release.toml", "revision", "revison", "unknown key 'revison'"),
        ("release.toml", 'sha256 = "', 'sha256 = "0', "64 hex digits"),
        ("release.toml", 'version = "0.35.0"', 'version = "0.36"', "folder's name"),
    ],
)
def test_a_mistake_is_named(checkout, name, old, new, message):
    path = checkout.release / name
    path.write_text(path.read_text().replace(old, new))
    assert message in checkout.refuses("wheel")


def series_problems(checkout):
    script = "from vllm_patches import lint; print(*lint.series_problems(), sep='\\n')"
    return subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=checkout.root / "scripts",
        env=checkout.env,
        text=True,
    ).strip()


def test_the_series_checks(checkout):
    assert series_problems(checkout) == ""
    text = mail(
        "Sloppy", edit("vllm/sampler.py", "@@ -1 +1 @@\n-MASK = True\n+MASK = 1\n")
    )
    text = text.replace("Pending", "Maybe").replace("Drop-When: never\n", "")
    checkout.add_patch("sloppy.patch", text.replace("Makefile", "tests/none.py"))
    checkout.write("patches/0.35.0/stray.patch", text)
    checkout.write("patches/files/vllm/orphan.py", "")
    problems = series_problems(checkout)
    for expected in (
        "sloppy.patch: needs a line `Drop-When",
        "sloppy.patch: Upstream-Status must be",
        "sloppy.patch: its Test: tests/none.py does not exist",
        "stray.patch: not in the series",
        "orphan.py: no patch adds it",
    ):
        assert expected in problems
