"""`make stage`: one patch as a branch on upstream, ready for a pull request."""

from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import for_upstream, needs, python_files, series, subset
from ..series.apply import Applied
from ..series.for_upstream import Extras
from ..series.patch import Patch, file_name
from ..series.pin import Release
from ..tree import checkout, merge
from . import branch, pull_request


def stage(release: Release, name: str, onto: str) -> None:
    """Make the branch `stage/<patch>` on `onto`, and write its pull request's text."""
    patch = _find(release, name)
    topic = Path(patch.name).stem
    branch_name = f"stage/{topic}"

    applied = checkout.make_tree(release, quiet=True)
    chosen = needs.with_all_needed([patch], needs.of_series(applied))
    if chosen[-1] != patch:
        raise Failure(
            f"{patch.name} needs {chosen[-1].name}, which comes later. Reorder them."
        )
    *needed, own = [for_upstream.load(release, each) for each in chosen]
    with files.exclusive("tree"):
        pinned = checkout.exported().base
        base = git.resolve(paths.TREE, f"{onto or pinned}^{{commit}}")
        if base is None:
            raise Failure(
                f"vllm/ has no commit {onto!r}. Fetch it there, or omit ONTO=."
            )
        commits = _commits(pinned, _alone(applied, chosen))
        with merge.scratch(base) as folder:
            earlier = [
                each
                for each in needed
                if branch.add_commit(folder, commits[each.patch], each)
            ]
            if not branch.add_commit(folder, commits[patch], own):
                raise Failure(
                    f"Upstream already has {patch.name} there. "
                    "Nothing is left to stage."
                )
            head = git.text(folder, "rev-parse", "HEAD")
            text = pull_request.text(folder, own, [each.patch for each in earlier])
        if not branch.keep(branch_name, head):
            say(f"Kept the branch {branch_name}: same files. Delete it for a new one.")
    target = paths.DIST / f"{topic}.pull-request.md"
    if target.exists() and target.read_bytes() != text.encode():
        say(f"Kept {paths.shown(target)}, which differs. Remove it for a new one.")
    else:
        files.write(target, text.encode())

    if not onto and not checkout.has_history(release):
        say("Its base is the sdist. A pull request needs `make submodule` first.")
    names = ", ".join(each.patch.name for each in earlier)
    print(f"Branch  {branch_name} in vllm/, with the patch for {release.version}")
    print(f"Needs   {names or 'no other patch'}")
    print(f"Test    {own.test_command or 'none'}")
    print(f"Text    {paths.shown(target)}")
    _print_gaps([*earlier, own])
    print(
        "Nothing was pushed or signed. Upstream requires that you review every line, "
        "run the tests\nand its pre-commit hooks, sign off each commit yourself "
        f"(`git -C vllm rebase --signoff {base[:12]} {branch_name}`),\n"
        "and disclose any AI help in the pull request."
    )


def _find(release: Release, name: str) -> Patch:
    """The patch of that name. Raises `Failure` if it is not for upstream."""
    patches = series.load(release)
    named = [patch for patch in patches if patch.name == file_name(name)]
    if not named:
        choices = ", ".join(Path(patch.name).stem for patch in patches)
        raise Failure(
            f"{release.version} has no patch {name!r}. Choose PATCH= from: {choices}."
        )
    (patch,) = named
    if state := _inappropriate(patch):
        raise Failure(
            f"{patch.name} is not for upstream ({state}). Change its status first."
        )
    return patch


def _inappropriate(patch: Patch) -> str | None:
    """The patch's status, if that says that it is not for upstream."""
    state = " ".join(patch.field("Upstream-Status"))
    return state if state.startswith("Inappropriate") else None


def _alone(applied: Applied, chosen: list[Patch]) -> Applied:
    """Only the chosen patches, and the `__init__.py` of each package that they add to.

    Another patch may own that file, and upstream's ruff settings demand one.
    """
    alone = subset.keep_only(applied, chosen)
    for path, file in applied.changes.items():
        if path not in alone.changes and python_files.only_marks_package(path, file):
            package = path.removesuffix("__init__.py")
            for patch, step in alone.steps:
                if any(added.startswith(package) for added in patch.adds):
                    step[path] = file
                    break
    return alone


def _commits(base: str, applied: Applied) -> dict[Patch, str]:
    """A commit in `vllm/` for each patch, on `base` and on no branch."""
    head = checkout.commit_series(paths.TREE, base, applied)
    listed = git.text(paths.TREE, "rev-list", "--reverse", f"{base}..{head}").split()
    return dict(zip((patch for patch, _ in applied.steps), listed, strict=True))


def _print_gaps(staged: list[Extras]) -> None:
    gaps = []
    for each in staged:
        if state := _inappropriate(each.patch):
            gaps.append(f"{each.patch.name} is needed, but not for upstream ({state}).")
        else:
            gaps += each.gaps
    if gaps:
        print("A reviewer will not merge it yet:", *gaps, sep="\n  ")
