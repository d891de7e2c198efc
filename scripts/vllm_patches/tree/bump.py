"""`make bump`: carries a series over to another release, by three-way merge.

The new series appears under `patches/` only when it is whole. Until then it is a
rebase in `vllm/`, and its pin waits in that repository's git folder.
"""

import shutil

from packaging.version import InvalidVersion, Version

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import needs, pin
from ..series.apply import Applied
from ..series.patch import Patch
from ..series.pin import Release
from . import checkout, export, merge, new_pin, state


def bump(old: Release, to: str) -> None:
    """Print a verdict for each patch, and write the new series if all of them merge."""
    if to == "newest":
        to = new_pin.newest()
        if Version(to) <= Version(pin.versions()[-1]):
            say(f"The newest release is {to}. There is nothing to adopt.")
            return
    try:
        version = str(Version(to))
    except InvalidVersion:
        raise Failure(f"{to!r} is no version. Write: make bump TO=0.36.0") from None
    if (paths.PATCHES / version).exists():
        raise Failure(
            f"patches/{version} exists, and stays as it is. Choose another TO=."
        )
    new = new_pin.find(version, old)
    applied = checkout.make_tree(old, quiet=True)
    with files.exclusive("tree"):
        last = checkout.exported()
        base = checkout.sdist_commit(paths.TREE, new)
        commits = git.text(
            paths.TREE, "rev-list", "--reverse", f"{last.base}..{last.head}"
        )
        verdicts = _verdicts(applied, commits.split(), last.base, base)
        _prepare(old, new, base)
        rebase = ["rebase", "--empty=ask", "--onto", base, last.base, state.BRANCH]
        stopped = git.run(paths.TREE, *rebase).returncode
    if stopped or not verdicts <= {"clean", "merged"}:
        raise Failure(_how_to_go_on(version, base, last.head, stopped=bool(stopped)))
    export.export(version)
    say(f"Next: make lock RELEASE={version}, then make prove test RELEASE={version}")


def _verdicts(
    applied: Applied, commits: list[str], old_base: str, base: str
) -> set[str]:
    """Print a line for each patch. One that does not merge is left out of the trial."""
    needed = needs.of_series(applied)
    patches = list(needed)
    verdicts, left_out = set(), list[Patch]()
    width = max((len(patch.name) for patch in patches), default=0)
    by_patch = dict(zip(patches, commits, strict=True))
    with merge.scratch(base) as folder:
        for patch, commit in by_patch.items():
            as_it_is = not git.run(
                folder, "apply", "--check", stdin=patch.diff
            ).returncode
            blockers = [other for other in left_out if other in needed[patch]]
            conflicts = [] if blockers else merge.pick(folder, commit)
            if conflicts:
                blockers = [p for p in left_out if set(p.edits) & set(conflicts)]
                if blockers and _stands_without(left_out, patch, by_patch, old_base):
                    blockers = []
            if blockers:
                verdict, detail = "blocked", "by " + ", ".join(p.name for p in blockers)
            elif conflicts:
                verdict, detail = "conflict", ", ".join(conflicts)
            elif git.text(folder, "diff", "--cached", "--name-only", "--diff-filter=a"):
                verdict, detail = "clean" if as_it_is else "merged", ""
            else:
                verdict, detail = "obsolete", "upstream has its edits"
            if blockers or conflicts:
                left_out.append(patch)
            else:
                git.output(
                    folder, "commit", "--quiet", "--allow-empty", "-m", patch.name
                )
            print(f"{patch.name:{width}}  {verdict:8}  {detail}".rstrip(), flush=True)
            verdicts.add(verdict)
    return verdicts


def _stands_without(
    left_out: list[Patch], patch: Patch, commits: dict[Patch, str], old_base: str
) -> bool:
    """Whether it merges on the old release without those, so a conflict is its own."""
    with merge.scratch(old_base, "second") as folder:
        for other, commit in commits.items():
            if other is patch:
                break
            if other not in left_out and not merge.pick(folder, commit):
                git.output(
                    folder, "commit", "--quiet", "--allow-empty", "-m", other.name
                )
        return not merge.pick(folder, commits[patch])


def _prepare(old: Release, new: Release, base: str) -> None:
    """Leave what `make export` needs to finish. The old locks seed `make lock`."""
    folder = state.bump_folder()
    shutil.rmtree(folder, ignore_errors=True)
    files.write(folder / new.version / "release.toml", pin.render(new).encode())
    for lock in old.folder.glob("requirements-*.txt"):
        shutil.copy(lock, folder / new.version)
    files.write(folder / "target", f"{new.version} {base}".encode())


def _how_to_go_on(version: str, base: str, old_head: str, *, stopped: bool) -> str:
    if not stopped:
        return (
            f"vllm/ holds the series on {version}, with patches that are obsolete.\n"
            f"  Go on:   drop them in `git -C vllm rebase -i {base[:12]}`, "
            "then `make export`\n"
            f"  Give up: git -C vllm checkout -B {state.BRANCH} {old_head[:12]}"
        )
    return (
        f"vllm/ is in a rebase onto {version}, at the first patch that needs you.\n"
        "  A conflict:  edit the files, `git -C vllm add -u`, "
        "`git -C vllm rebase --continue`\n"
        "  To drop it:  git -C vllm rebase --skip\n"
        f"  At the end:  `make export` writes patches/{version}\n"
        "  To give up:  git -C vllm rebase --abort"
    )
