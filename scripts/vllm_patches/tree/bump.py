"""`make bump`: carries a series over to another release, by three-way merge.

The new series appears under `patches/` only when it is whole. Until then it is a
rebase in `vllm/`, and its pin waits in that repository's git folder.
"""

from packaging.version import InvalidVersion, Version

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import missing_names, pin
from ..series.apply import Applied
from ..series.pin import Release
from . import checkout, export, merge, new_pin, new_series, state
from .state import State

_TAG = "The tag `upstream` is the new release. If you give up, run `make tree`."


def bump(old: Release, to: str) -> None:
    """Print a verdict for each patch, and write the new series if all of them merge.

    Upstream's names that the new release lacks are listed after the verdicts.
    """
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
        verdicts = _verdicts(applied, last, base)
        if missing := missing_names.report(old, new, applied):
            print(missing, flush=True)
        new_series.prepare(old, new, base)
        rebase = ["rebase", "--empty=ask", "--onto", base, last.base, state.BRANCH]
        stopped = git.run(paths.TREE, *rebase).returncode
        git.output(paths.TREE, "update-ref", state.BASE, base)
    if stopped:
        raise Failure(f"{merge.how_to_go_on(version, new.folder)}\n{_TAG}")
    if missing or not verdicts <= {"clean", "merged"}:
        raise Failure(
            f"vllm/ holds the series on {version}, with patches that "
            + ("use names that it lacks.\n" if missing else "are obsolete.\n")
            + "  Go on:   mend or drop them in `git -C vllm rebase -i upstream`, "
            "then `make export`\n"
            f"  Give up: git -C vllm checkout -B {state.BRANCH} {last.head[:12]}\n"
            + _TAG
        )
    export.export(version)


def _verdicts(applied: Applied, last: State, base: str) -> set[str]:
    """Print a line for each patch, and return the kinds of verdict among them."""
    commits = git.text(paths.TREE, "rev-list", "--reverse", f"{last.base}..{last.head}")
    width = max((len(patch.name) for patch, _ in applied.steps), default=0)
    words = set()
    with merge.scratch(base) as folder:
        for (patch, _), commit in zip(applied.steps, commits.split(), strict=True):
            verdict = merge.judge(folder, patch, commit)
            print(verdict.row(patch.name, width), flush=True)
            words.add(verdict.word)
    return words
