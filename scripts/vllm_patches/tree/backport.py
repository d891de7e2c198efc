"""`make backport`: an upstream fix becomes the last patch of the series or overlay."""

from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure, say
from ..series import reach
from ..series.pin import Release
from . import carry, checkout, export, merge, state, upstream_fix


def backport(release: Release, typed: str) -> None:
    """Merge the fix in the named file three-way, and store it unless it conflicts."""
    file = (paths.ROOT / Path(typed).expanduser()).resolve()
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
        carried = list(carry.try_out(release, parts, last.head, [upstream]))
        if not (carried := [c for c in carried if c.verdict.word != "obsolete"]):
            say(f"{release.patched_version} has this fix already. Nothing was written.")
            return
        conflicts = sorted({path for c in carried for path in c.verdict.conflicts})
        verdict = merge.Verdict("conflict" if conflicts else "merged", conflicts)
        print(verdict.row(name, len(name)), flush=True)
        for doubt in (doubt for each in carried for doubt in each.doubts):
            say(f"  {doubt}, and took the nearest. Check it.")
        if left_out:
            say(f"Left out, as no wheel holds them: {', '.join(left_out)}")
        finished = carry.rebase(last.head, carried, as_one=True)
    if not finished:
        raise Failure(merge.how_to_go_on(release.patched_version, target))
    export.export(release.version, release.overlay)
