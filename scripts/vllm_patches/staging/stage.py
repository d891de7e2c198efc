"""`make stage`: one patch as a branch on upstream, ready for a pull request."""

from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import for_upstream, needs, series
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
        commits = _commits(pinned, branch.alone(applied, chosen))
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
            size = branch.size(folder, base, head)
            text = pull_request.text(folder, own, [each.patch for each in earlier])
        if not branch.keep(branch_name, head):
            say(f"Kept the branch {branch_name}: same files. Delete it for a new one.")
    target = paths.DIST / f"{topic}.pull-request.md"
    if target.exists() and target.read_bytes() != text.encode():
        say(f"Kept {paths.shown(target)}, which differs. Remove it for a new one.")
    else:
        files.write(target, text.encode())

    if not onto and not checkout.has_history(release):
        say(
            "Its base is the sdist. A pull request needs "
            f"`make submodule RELEASE={release.version}` first."
        )
    names = ", ".join(each.patch.name for each in earlier)
    print(f"Branch  {branch_name} in vllm/, with the patch for {release.version}")
    print(f"Needs   {names or 'no other patch'}")
    print(f"Size    {size:,} lines added or removed, without tests and docs")
    print(f"Test    {own.test_command or 'none'}")
    print(f"Text    {paths.shown(target)}")
    _print_gaps([*earlier, own], size)
    print(
        "Nothing was pushed or signed. Upstream requires that you review every line, "
        "run the tests\nand its pre-commit hooks, sign off each commit yourself "
        f"(`git -C vllm rebase --signoff {base[:12]} {branch_name}`),\n"
        "and disclose any AI help in the pull request."
    )


def _find(release: Release, name: str) -> Patch:
    """The patch of that name. Raises `Failure` if it must not be sent."""
    patches = series.load(release)
    named = [patch for patch in patches if patch.name == file_name(name)]
    if not named:
        choices = ", ".join(Path(patch.name).stem for patch in patches)
        raise Failure(
            f"{release.version} has no patch {name!r}. Choose PATCH= from: {choices}."
        )
    (patch,) = named
    if objection := _objection(patch):
        raise Failure(f"Nothing was staged: {patch.name} {objection}")
    return patch


def _objection(patch: Patch) -> str | None:
    """Why the patch must not be sent, and what to do, to follow its name; or None."""
    if patch.is_inappropriate:
        state = " ".join(patch.field("Upstream-Status"))
        return f"is not for upstream ({state}). Change its status first."
    if urls := patch.field("Duplicates"):
        return (
            f"duplicates {' and '.join(urls)}, and upstream may ban those who send a "
            "duplicate. Support that one instead: test it, and review it. If it was "
            "closed unmerged, remove the patch's Duplicates: line."
        )
    return None


def _commits(base: str, applied: Applied) -> dict[Patch, str]:
    """A commit in `vllm/` for each patch, on `base` and on no branch."""
    head = checkout.commit_series(paths.TREE, base, applied)
    listed = git.text(paths.TREE, "rev-list", "--reverse", f"{base}..{head}").split()
    return dict(zip((patch for patch, _ in applied.steps), listed, strict=True))


def _print_gaps(staged: list[Extras], size: int) -> None:
    gaps = []
    for each in staged:
        if objection := _objection(each.patch):
            gaps.append(f"{each.patch.name} is needed, but {objection}")
        else:
            gaps += each.gaps
    patch = staged[-1].patch
    if "[Bugfix]" in patch.subject and size >= branch.BUG_FIX_LIMIT:
        gaps.append(
            f"{patch.name} is a bug fix whose branch changes {size:,} lines. Upstream "
            f"wants under {branch.BUG_FIX_LIMIT}. Split it, or have what it needs "
            "merged first."
        )
    if gaps:
        print("A reviewer will not merge it yet:", *gaps, sep="\n  ")
