"""`make tree`: the series as one commit per patch in `vllm/`."""

import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import added_files, sdist, series, whole
from ..series.apply import Applied
from ..series.pin import Release
from ..series.sdist import File
from . import merge, state

NO_AUTHOR = "make tree <>"
_STAGING = "refs/vllm-patches/staging"


def make_tree(release: Release, *, quiet: bool = False) -> Applied:
    """Bring `vllm/` to the release's series, and return that series as applied."""
    with files.exclusive("tree"):
        last = require_no_work()
        if last and quiet and last.release != release.version:
            say(f"vllm/ held {last.release}, and now gets {release.version}.")
        applied = whole.applied(release)
        fill(release, applied)
    if not quiet:
        if git.gitlink(paths.ROOT) and not has_history(release):
            say("`make submodule` puts upstream's history under it.")
        theirs = len(applied.of_overlay.steps)
        held = f" and {len(applied.steps)} patches"
        if release.overlay:
            held = (
                f", {len(applied.steps) - theirs} of our patches (tag `distribution`) "
                f"and {theirs} of {release.overlay.label}'s"
            )
        say(
            f"vllm/ holds vLLM {release.version} (tag `upstream`){held}. "
            "Commit your edits there, then `make export`."
        )
    return applied


def require_no_work() -> state.State | None:
    """The state of `vllm/`, if there is one. Raises if it has unexported work."""
    if last := state.load():
        _require_exported(last)
    return last


def fill(release: Release, applied: Applied) -> state.State:
    """Make `vllm/`, which must have no work of its own, hold these patches."""
    if (paths.TREE / ".git").exists():
        filled = _fill(paths.TREE, release, applied)
    else:
        with files.fresh_folder(paths.ROOT / ".cache" / "new-tree") as new:
            git.output(new, "init", "--quiet", f"--initial-branch={state.BRANCH}")
            filled = _fill(new, release, applied)
            new.rename(paths.TREE)
    if git.gitlink(paths.ROOT):
        git.hold_gitlink(paths.ROOT)
    return filled


def files_at(tree: Path, commit: str, wanted: Collection[str]) -> dict[str, File]:
    """Those of the wanted files that the commit has."""
    if not wanted:
        return {}
    listed = git.output(
        tree, "--literal-pathspecs", "ls-tree", "-z", commit, "--", *wanted
    )
    found = {}
    for row in listed.decode().split("\0")[:-1]:
        mode, _, name, path = row.split(maxsplit=3)
        found[path] = File(git.output(tree, "cat-file", "blob", name), mode == "100755")
    return found


def blob(tree: Path, name: str) -> File | None:
    """The bytes that an id or `commit:path` names in git, or None if there are none."""
    done = git.run(tree, "cat-file", "blob", name)
    return None if done.returncode else File(done.stdout)


def has_history(release: Release) -> bool:
    """Whether `make submodule` has put upstream's real commit into `vllm/`."""
    return git.resolve(paths.TREE, state.history_ref(release)) is not None


def exported() -> state.State:
    """The state of `vllm/`, which must hold no work of its own."""
    if (last := require_no_work()) is None:
        raise Failure("vllm/ has gone. Run the command again.")
    return last


def _require_exported(last: state.State) -> None:
    state.require_committed()
    # Commits on another branch, such as a staged one, stay on that branch.
    names = [f"refs/heads/{state.BRANCH}"]
    if not git.text(paths.TREE, "branch", "--show-current"):
        names.insert(0, "HEAD")
    # An interrupted run may have checked out its commits without recording them.
    ours = (None, last.head, last.base, git.resolve(paths.TREE, _STAGING))
    for name in names:
        if git.resolve(paths.TREE, name) not in ours:
            raise Failure(
                f"vllm/ has commits on {name.rpartition('/')[2]} that are not "
                "exported. Run `make export`, or give them up with "
                f"`git -C vllm checkout -B {state.BRANCH} {last.head[:12]}`."
            )


def sdist_commit(tree: Path, release: Release) -> str:
    """The id of a commit that holds the sdist's files, made if need be."""
    ref = f"refs/vllm-patches/sdist/{release.sdist.sha256}"
    message = f"vLLM {release.version}\n"
    return git.resolve(tree, ref) or root_commit(
        tree, ref, message, sdist.read(release)
    )


def root_commit(
    tree: Path, ref: str, message: str, content: Iterable[tuple[str, File]]
) -> str:
    """The id of a new commit without parents, which `ref` then names."""
    _import(tree, _commit(ref, NO_AUTHOR, message, content))
    return git.text(tree, "rev-parse", ref)


def commit_series(tree: Path, base: str, applied: Applied) -> str:
    """One commit per patch on top of `base`. Returns the last."""
    stream = [f"reset {_STAGING}\nfrom {base}\n".encode()]
    for patch, changes in applied.steps:
        # Trailers share a paragraph, so that git sees them as one block.
        gap = "\n" if patch.field("Upstream-Status") else "\n\n"
        name = f"{state.NAME_FIELD}: {patch.name}"
        # The commit holds the files. In a message, `Adds:` names one that it lacks.
        body = re.sub(r"(?m)^Adds:.*\n?", "", patch.body).strip()
        message = f"{patch.subject or patch.name}\n\n{body}{gap}{name}\n"
        stream += _commit(_STAGING, patch.author or NO_AUTHOR, message, changes.items())
    _import(tree, stream)
    return git.text(tree, "rev-parse", _STAGING)


def _fill(tree: Path, release: Release, applied: Applied) -> state.State:
    """Write all commits first; the working files change only in the last step."""
    upstream = git.resolve(tree, state.history_ref(release)) or sdist_commit(
        tree, release
    )
    head = commit_series(tree, upstream, applied)
    merge.resolve_imports_in(tree)
    edited = series.load_overlay(release) if release.overlay else series.load(release)
    sources = [series.path(release), *filter(None, (patch.file for patch in edited))]
    added = (added_files.find(release, path) for each in edited for path in each.adds)
    sources += filter(None, added)
    stored = {name: state.on_disk(name) for name in map(state.stored_name, sources)}
    git.output(tree, "checkout", "--quiet", "-B", state.BRANCH, head)
    git.output(tree, "update-ref", state.BASE, upstream)
    shutil.rmtree(state.bump_folder(tree), ignore_errors=True)
    filled = state.State(release.version, upstream, head, stored)
    if release.overlay:
        theirs = len(applied.of_overlay.steps)
        base = git.text(tree, "rev-parse", f"{head}~{theirs}")
        filled = replace(filled, base=base, overlay=str(release.overlay.folder))
        git.output(tree, "update-ref", state.OURS, base)
    else:
        git.output(tree, "update-ref", "-d", state.OURS)
    filled.save(tree)
    return filled


def _import(tree: Path, stream: Iterable[bytes]) -> None:
    git.output(tree, "fast-import", "--quiet", "--force", stdin=b"".join(stream))


def _commit(
    ref: str, author: str, message: str, changes: Iterable[tuple[str, File | None]]
) -> Iterator[bytes]:
    """A commit for git fast-import, which applies no ignore rule and no filter."""
    yield f"commit {ref}\ncommitter {author} 946684800 +0000\n".encode()
    yield _data(message.encode())
    for path, file in changes:
        if file:
            yield f"M 100{file.mode:o} inline {path}\n".encode() + _data(file.data)
        else:
            yield f"D {path}\n".encode()


def _data(content: bytes) -> bytes:
    return b"data %d\n%b\n" % (len(content), content)
