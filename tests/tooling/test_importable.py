"""A wheel whose changed files could not be imported is refused."""

import pytest

from toy import edit, line_hunk, mail


def add_code(checkout, code):
    """A last patch, which puts the code at line 20 of upstream's engine.py."""
    hunk = line_hunk(20).replace("line_20 = 'patched'", code)
    checkout.add_patch("uses.patch", mail("Uses", edit("vllm/engine.py", hunk)))


@pytest.mark.parametrize(
    "code",
    [
        "from vllm.mask import IDS",
        "from vllm import mask",
        "import vllm.mask as masks",
        "from . import mask",
        "def later(): from .mask import IDS",
    ],
)
def test_a_patch_that_another_needs_is_taken_out(checkout, code):
    add_code(checkout, code)
    checkout.make("wheel")
    checkout.replace("patches/0.35.0/series", "mask.patch\n", "")
    needs = "uses.patch needs vllm.mask from mask.patch (vllm/engine.py, line 20)"
    assert needs in checkout.refuses("wheel")
    assert needs in checkout.refuses("verify", "WHEEL=dist/*")


@pytest.mark.parametrize(
    ("code", "missing"),
    [
        ("from vllm.sampler import MAS\n", "vllm.sampler.MAS ("),
        ("import vllm.sampler.inner\n", "vllm.sampler.inner ("),
        ("try:\n    import vllm.lost\nexcept KeyError:\n    pass\n", "vllm.lost ("),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    import vllm.lost\n", "line 4"),
    ],
)
def test_an_added_file_imports_what_is_not_there(checkout, code, missing):
    checkout.write("patches/files/vllm/mask.py", code)
    refusal = checkout.refuses("wheel")
    assert "mask.patch needs" in refusal and missing in refusal


def test_imports_that_do_no_harm(checkout):
    code = (
        "import torch.lost\nfrom vllm._C import any_kernel\n"
        "try:\n    import vllm.optional\nexcept (OSError, ImportError):\n    pass\n"
        "if typing.TYPE_CHECKING:\n    import vllm.only_for_types\n"
    )
    checkout.write("patches/files/vllm/mask.py", code)
    # Upstream's own file imports the kernels of another platform.
    hunk = "@@ -5 +5 @@ class Config:\n-    size: int = 'wrong'\n+    size: int = 0\n"
    checkout.add_patch("size.patch", mail("Size", edit("vllm/platform.py", hunk)))
    assert checkout.read_wheel("vllm/mask.py") == code


def test_a_syntax_error_in_upstreams_file(checkout):
    checkout.make("wheel")
    add_code(checkout, "continue")
    for command in (["wheel"], ["verify", "WHEEL=dist/*"]):
        refusal = checkout.refuses(*command)
        assert "uses.patch" in refusal and "vllm/engine.py, line 20" in refusal
    problems = checkout.problems("series_problems")
    assert "uses.patch: leaves invalid Python in vllm/engine.py, line 20" in problems
    checkout.make("tree")  # It is where the error gets mended.


def test_a_syntax_error_in_an_added_file(checkout):
    checkout.write("patches/files/vllm/mask.py", "\nIDS = [1\n")
    assert "vllm/mask.py, line 2: '[' was never closed" in checkout.refuses("wheel")


def test_lint_wants_every_prefix_to_work(checkout):
    add_code(checkout, "from vllm.mask import IDS")
    checkout.write("patches/0.35.0/series", "uses.patch\nmask.patch\n")
    checkout.make("wheel")
    assert "needs mask.patch, which comes later" in checkout.problems("series_problems")


def test_a_patch_deletes_what_an_unchanged_file_imports(checkout):
    header = (
        "diff --git a/{0} b/{0}\ndeleted file mode 100644\n--- a/{0}\n+++ /dev/null\n"
    )
    diff = header.format("vllm/routes.py") + "@@ -1 +0,0 @@\n-ROUTES = []\n"
    checkout.add_patch("drop.patch", mail("Drop", diff))
    refusal = checkout.refuses("wheel")
    assert "drop.patch removes vllm.routes (vllm/api.py, line 1)" in refusal


def test_a_cpu_wheel_may_import_the_kernels_that_it_leaves_out(checkout):
    checkout.replace(
        "patches/0.35.0/release.toml", "[sdist]", "compile_cpu = false\n[sdist]"
    )
    checkout.replace("patches/0.35.0/series", "cpu-build.patch\n", "")
    add_code(checkout, "def on_a_gpu(): import vllm._C")
    assert ".cpu-" in checkout.make("wheel", "DEVICE=cpu")


def test_what_cannot_be_built_is_not_released(checkout):
    add_code(checkout, "import vllm.lost")
    assert "uses.patch needs vllm.lost" in checkout.refuses("release")
