"""`make backport`: an upstream fix becomes the last patch of the series or overlay."""

import tempfile
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import reach, sdist
from ..series.patch import Patch
from ..series.pin import Release
from . import carry, checkout, export, merge, state, upstream_fix
from .moves import Moves


def backport(release: Release, typed: str) -> None:
    """Merge the fix in the named file three-way, and store it unless it conflicts."""
    file = paths.typed(typed)
    if not file.is_file():
        raise Failure(
            (f"There is no file {typed}. " if typed else "")
            + "Save the fix, and name that file: make backport FROM=12345.patch"
        )
    owner = release.overlay.label if release.overlay else ""
    parts, left_out = upstream_fix.read(file, owner)
    reach.check_repackable(release, parts)
    name = parts[0].name
    if (target := release.top_folder / name).exists():
        raise Failure(
            f"{paths.shown(target)} exists, and stays as it is. To take the fix again, "
            "remove that file and its line in the series."
        )

    checkout.make_tree(release, quiet=True)
    with files.exclusive("tree"):
        last = checkout.exported()
        touched = [path for part in parts for path in part.edits]
        upstream = checkout.files_at(paths.TREE, state.BASE, touched)
        carried = list(carry.try_out(release, parts, last.head, [upstream], Moves({})))
        carried = [each for each in carried if each.verdict.word != "obsolete"]
        conflicts = sorted({path for c in carried for path in c.verdict.conflicts})
        if not carried or (conflicts and _can_be_undone(parts, touched)):
            say(f"{release.title} has this fix already. Nothing was written.")
            return
        doubts = [doubt for each in carried for doubt in each.doubts]
        word = "conflict" if conflicts else "unsure" if doubts else "merged"
        print(merge.Verdict(word, conflicts).row(name, len(name)), flush=True)
        for doubt in doubts:
            say(f"  {doubt}")
        if left_out:
            say(f"Left out, as no wheel holds them: {', '.join(left_out)}")
        finished = carry.rebase(last.head, carry.plan(last.head, carried))
    if not finished:
        raise Failure(carry.how_to_go_on(carried, release.title, target))
    export.export(release.version, release.overlay)


def _can_be_undone(parts: list[Patch], touched: list[str]) -> bool:
    """Whether `vllm/` has the sum of commits of which a later one revises the first."""
    if len(parts) == 1:
        return False
    with tempfile.TemporaryDirectory() as name:
        sdist.place(sdist.collect(touched, paths.TREE), Path(name))
        return not any(
            git.run(Path(name), "apply", "--reverse", stdin=part.diff).returncode
            for part in reversed(parts)
        )
