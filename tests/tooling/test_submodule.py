import shutil

import pytest

from toy import SOURCE


@pytest.fixture
def upstream(checkout, tmp_path):
    """A repository whose tag has the sdist's files, and one more."""
    folder = tmp_path / "upstream"
    for path, text in (SOURCE | {"only-in-git.md": ""}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())
    for repository in (folder, checkout.root):
        checkout.git("init", "-q", cwd=repository)
    checkout.git("commit", "-qm", "First", "--allow-empty", cwd=folder)
    checkout.git("add", ".", cwd=folder)
    checkout.git("commit", "-qm", "Release", cwd=folder)
    checkout.git("tag", "-am", "Release", "v0.35.0", cwd=folder)
    pin_commit(checkout, head(checkout, folder)[:9])
    return folder


def head(checkout, folder):
    return checkout.git("rev-parse", "HEAD", cwd=folder).strip()


def pin_commit(checkout, prefix):
    path = checkout.release / "release.toml"
    lines = [line for line in path.read_text().splitlines() if "commit" not in line]
    path.write_text("\n".join([f'commit = "{prefix}"', *lines]))


def gitlink(checkout):
    return checkout.git("ls-files", "--stage", "vllm", cwd=checkout.root)


def test_the_series_sits_on_real_history(checkout, upstream):
    checkout.make("submodule", f"UPSTREAM={upstream}")
    assert gitlink(checkout).startswith(f"160000 {head(checkout, upstream)}")
    checkout.make("tree", "status")
    assert checkout.git("log", "--format=%s", "upstream").split() == [
        "Release",
        "First",
    ]
    assert "up to date" in checkout.make("export")
    checkout.commit("Mine", {"vllm/sampler.py": "mine\n"})
    assert "mine.patch" in checkout.make("export")
    assert checkout.problems("checkout_problems") == ""
    checkout.git("commit", "-qam", "All", cwd=checkout.root)
    assert head(checkout, upstream) in gitlink(checkout)
    pin_commit(checkout, "0" * 9)
    assert "the gitlink is" in checkout.problems("checkout_problems")


def test_after_git_submodule_update(checkout, upstream):
    checkout.git(
        "config",
        "-f",
        ".gitmodules",
        "submodule.vllm.url",
        str(upstream),
        cwd=checkout.root,
    )
    checkout.make("submodule")
    shutil.rmtree(checkout.tree)
    update = ["-c", "protocol.file.allow=always", "submodule", "update", "-q", "--init"]
    checkout.git(*update, cwd=checkout.root)
    checkout.make("submodule")
    assert len(checkout.git("log", "--format=%s").splitlines()) == 5


def test_refusals(checkout, upstream):
    checkout.make("tree")
    command = ["submodule", f"UPSTREAM={upstream}"]
    (upstream / "vllm/sampler.py").write_text("other\n")
    checkout.git("commit", "-qam", "Other", cwd=upstream)
    checkout.git("tag", "-f", "v0.35.0", cwd=upstream)
    assert "but the pin says" in checkout.refuses(*command)
    pin_commit(checkout, head(checkout, upstream))
    assert "vllm/sampler.py" in checkout.refuses(*command)
    checkout.git("tag", "-d", "v0.35.0", cwd=upstream)
    assert "Cannot fetch the tag v0.35.0" in checkout.refuses(*command)
    assert not gitlink(checkout)
    shutil.rmtree(checkout.root / ".git")
    assert "no git checkout" in checkout.refuses(*command)
