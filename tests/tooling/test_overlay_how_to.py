"""The commands of docs/overlays.md, as they stand there."""

import re
import subprocess

from team import LOCK, lock_dependencies
from test_backport import FIX
from toy import REPO, edit, mail, texts

UPDATE = mail(
    "Move the team's line",
    edit(
        "vllm/sampling_params.py",
        "@@ -1,2 +1,4 @@\n+UPDATED = True\n+\n class Params:\n"
        "     max_tokens: int | None = 16\n",
    ),
)


def test_from_an_empty_folder_through_an_update(checkout, index):
    page = (REPO / "docs/overlays.md").read_text()
    *first, update = re.findall(r"(?s)```sh\n(.*?)```", page)
    root, acme = checkout.root, checkout.root.parent / "acme"
    checkout.borrow_ruff()
    lock_dependencies(checkout, index)
    checkout.write("../fix.patch", FIX)
    for step in (["init", "-qbmain"], ["add", "."], ["commit", "-qm", "All"]):
        checkout.git(*step, cwd=root)

    # Our update waits on the branch that `git pull` follows.
    checkout.git("checkout", "-qb", "ours", cwd=root)
    checkout.add_patch("update.patch", UPDATE)
    checkout.make("release")
    checkout.replace(f"patches/0.35.0/{LOCK}", "ray==1", "ray==2")
    for step in (["add", "."], ["commit", "-qm", "Update"], ["checkout", "-q", "main"]):
        checkout.git(*step, cwd=root)
    checkout.git("branch", "-qu", "ours", cwd=root)

    identity = {"NAME": "A team", "EMAIL": "team@example.org"}
    env = checkout.env | {
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in identity.items()
    }
    script = "".join([*first, update])
    done = subprocess.run(
        ["bash", "-ec", script], cwd=root, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    after, before = map(texts, checkout.wheels())
    for revision, files in enumerate([before, after], 1):
        assert f"'0.35.0+patched.{revision}.acme.1.h" in files["vllm/_version.py"]
        assert "int | None = 256" in files["vllm/sampling_params.py"]
        assert "line_20 = 'fixed'" in files["vllm/engine.py"]
        assert "aiohttp>=3.14.5\n" in files["dist-info/METADATA"]
    assert "UPDATED" in after["vllm/sampling_params.py"]
    lock = (acme / "0.35.0" / LOCK).read_text()
    assert "\naiohttp==3.14.5 " in lock and "\nray==2 " in lock
    assert checkout.git("status", "--porcelain", cwd=root) == ""
