"""Conflicts that are only imports are resolved, and no others."""

import pytest

from toy import verdicts
from vllm_patches.tree import imports
from vllm_patches.tree.three_way import Piece

BODY = "\n\nclass A:\n    pass\n\n\nclass B:\n    pass\n"


def merged(*sides):
    result = Piece.joined(imports.merge(Piece(*(side.encode() for side in sides))))
    return None if result.is_conflict else result.ours.decode()


def listed(*names):
    return "from m import (\n" + "".join(f"    {name},\n" for name in names) + ")\n"


# Ours, the base, theirs, and the result.
RESOLVED = {
    "both add": ("import b\n", "", "import c\n", "import b\nimport c\n"),
    "sorted": (
        "from c import x\n",
        "",
        "from b import y\n",
        "from b import y\nfrom c import x\n",
    ),
    "one removes": ("", "import a\n", "import a\nimport b\n", "import b\n"),
    "one line": (
        "from m import a, c\n",
        "from m import a, b\n",
        "from m import Z, a, b\n",
        "from m import Z, a, c\n",
    ),
    "in brackets": (listed(*"abz"), listed(*"az"), listed(*"acz"), listed(*"abcz")),
    "into brackets": (
        listed(*"ab"),
        "from m import a\n",
        "from m import a, c\n",
        listed(*"abc"),
    ),
    "a name moves": (
        "from n import a\n",
        "from m import a\n",
        "from m import a, b\n",
        "from m import b\nfrom n import a\n",
    ),
    "comments": (
        "import b  # noqa\n",
        "",
        "# Why.\nimport c\n",
        "import b  # noqa\n# Why.\nimport c\n",
    ),
    "one package": ("import a.b\n", "", "import a.c\n", "import a.b\nimport a.c\n"),
    "indented": (
        "if x:\n    import b\n",
        "if x:\n    import a\n",
        "if x:\n    import a\n    import c\n",
        "if x:\n    import b\n    import c\n",
    ),
}
LEFT = {
    "a removal that would be lost": (
        listed(*"abcd") + "from n import e\n" + listed(*"xyz").replace(" m ", " o "),
        listed(*"abc") + "from n import e, f\nfrom o import x, y\n",
        listed(*"abc") + "from n import e, f\nfrom o import w, y\n",
    ),
    "code": ("import b\n", "", "import c\nx = 1\n"),
    "one name twice": ("from a import x\n", "", "from b import x\n"),
    "a comment": (
        "from m import a, b  # noqa\n",
        "from m import a\n",
        "from m import a, c\n",
    ),
    "a string": ('"""\nimport b\n"""\n', '"""\n"""\n', '"""\nimport c\n"""\n'),
    "two blocks": (
        "if x:\n    y\n    import b\n",
        "if x:\n    y\n",
        "if x:\n    y\nimport c\n",
    ),
    "an empty block": (
        "if x:\n    import a\n",
        "if x:\n    import a\n    import b\n",
        "if x:\n    import b\n",
    ),
}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("case", RESOLVED.values(), ids=RESOLVED)
def test_resolved(case, end):
    *sides, result = ((text + BODY).replace("\n", end) for text in case)
    assert merged(*sides) == result


@pytest.mark.parametrize("sides", LEFT.values(), ids=LEFT)
def test_left_as_a_conflict(sides):
    assert merged(*(text + BODY for text in sides)) is None


def test_an_import_stays_that_one_side_removes_and_the_other_uses():
    base, uses = f"import a\n{BODY}", f"import a\nimport b\n{BODY}a.run()\n"
    assert merged(BODY, base, uses) == merged(uses, base, BODY) == uses


def test_in_a_bump_also_after_the_user_goes_on(checkout, publish):
    checkout.make("tree")
    checkout.commit("Hook", {"vllm/api.py": "from . import mask, routes\n"})
    checkout.make("export")
    publish(
        {"vllm/api.py": "from . import new, routes\n", "vllm/sampler.py": "A = 1\n"}
    )
    found = verdicts(checkout.fails("bump", "TO=0.36.0"))
    assert (found["mask"], found["hook"]) == ("conflict vllm/sampler.py", "merged")
    checkout.git("checkout", "--theirs", "vllm/sampler.py")
    checkout.git("add", "-u")
    checkout.git("rebase", "--continue")
    api = (checkout.tree / "vllm/api.py").read_text()
    assert api == "from . import mask, new, routes\n"
