"""The series, the pin and the patches, as editors save them."""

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
        ("release.toml", "revision = 1", "revision = one", "line 4"),
        ("release.toml", "revision = 1", 'revision = "1"', "as a whole number"),
        ("release.toml", "revision", "revison", "unknown key 'revison'"),
        ("release.toml", "format = 2", "format = 3", "format is 3"),
        ("release.toml", 'server = "vllm serve"', "", "server must be given"),
        ("release.toml", '"v1"', '"v2"', "engine must be v0 or v1"),
        ("release.toml", '"gpu"', '"tpu"', "runners must list"),
        ("release.toml", 'sha256 = "', 'sha256 = "0', "64 hex digits"),
        ("release.toml", 'version = "0.35.0"', 'version = "0.36"', "folder's name"),
    ],
)
def test_a_mistake_is_named(checkout, name, old, new, message):
    path = checkout.release / name
    path.write_text(path.read_text().replace(old, new))
    assert message in checkout.refuses("wheel")


def test_the_series_checks(checkout):
    assert checkout.problems("series_problems") == ""
    text = mail(
        "Sloppy", edit("vllm/sampler.py", "@@ -1 +1 @@\n-MASK = True\n+MASK = 1\n")
    )
    text = text.replace("Pending", "Maybe").replace("Drop-When: never\n", "")
    checkout.add_patch("sloppy.patch", text.replace("Makefile", "tests/none.py"))
    checkout.write("patches/0.35.0/stray.patch", text)
    checkout.write("patches/files/vllm/orphan.py", "")
    problems = checkout.problems("series_problems")
    for expected in (
        "sloppy.patch: needs a line `Drop-When",
        "sloppy.patch: Upstream-Status must be",
        "sloppy.patch: its Test: tests/none.py does not exist",
        "stray.patch: not in the series",
        "orphan.py: no patch adds it",
    ):
        assert expected in problems


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("Test: Makefile", "Test: Makefile::test_it", "test_it does not exist"),
        ("Why.", "Bug: 123", "Bug: must be the URL"),
        ("Why.", "Needs: late.patch", "Needs: must name an earlier patch"),
        ("@@ line_6 = 6", "@@ stale", "export would change it"),
    ],
)
def test_a_flaw_in_a_patch(checkout, old, new, problem):
    checkout.replace("patches/0.35.0/mask.patch", old, new)
    assert problem in checkout.problems("series_problems")


def test_the_table_follows_the_series(checkout):
    assert "stale" in checkout.problems("checkout_problems")
    table = checkout.make("status")
    (row,) = (line for line in table.splitlines() if "mask.patch" in line)
    assert [cell.strip() for cell in row.split("|")[2:-1]] == [
        "[Bugfix] Mask the padding, naïvely",
        "Pending",
        "+2 -2",
        "1",
        "Makefile",
    ]
    assert row in (checkout.root / "docs/patches.md").read_text()
    assert checkout.problems("checkout_problems") == ""
    checkout.replace("patches/0.35.0/late.patch", "Pending", "Backport 0.36.0")
    assert "stale" in checkout.problems("checkout_problems")
    checkout.make("tree", "export")
    assert checkout.problems("checkout_problems") == ""
