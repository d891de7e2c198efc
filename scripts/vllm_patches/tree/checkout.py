"""`make tree`: the series as one commit per patch in `vllm/`."""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import added_files, sdist, series
from ..series.apply import Applied, apply
from ..series.pin import Release
from ..series.sdist import File
from . import state

_TOOL = "make tree <>"
_STAGING = "refs/vllm-patches/staging"


def make_tree(release: Release, *, quiet: bool = False) -> Applied:
    """Bring `vllm/` to the release's series, and return that series as applied."""
    with files.exclusive("tree"):
        if last := state.load():
            _require_exported(last)
            if quiet and last.release != release.version:
                say(f"vllm/ held {last.release}, and now gets {release.version}.")
        applied = apply(release, series.load(release))
        if (paths.TREE / ".git").exists():
            _fill(paths.TREE, release, applied)
        else:
            with files.fresh_folder(paths.ROOT / ".cache" / "new-tree") as new:
                git.output(new, "init", "--quiet", f"--initial-branch={state.BRANCH}")
                _fill(new, release, applied)
                new.rename(paths.TREE)
        if git.gitlink(paths.ROOT):
            git.hold_gitlink(paths.ROOT)
            if not quiet and not has_history(release):
                say("`make submodule` puts upstream's history under it.")
    if not quiet:
        say(
            f"vllm/ holds vLLM {release.version} (tag `upstream`) and "
            f"{len(applied.steps)} patches. "
            "Commit your edits there, then `make export`."
        )
    return applied


def has_history(release: Release) -> bool:
    """Whether `make submodule` has put upstream's real commit into `vllm/`."""
    return git.resolve(paths.TREE, state.history_ref(release)) is not None


def exported() -> state.State:
    """The state of `vllm/`, which must hold no work of its own."""
    if (last := state.load()) is None:
        raise Failure("vllm/ has gone. Run the command again.")
    _require_exported(last)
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
    _import(tree, _commit(ref, _TOOL, message, content))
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
        stream += _commit(_STAGING, patch.author or _TOOL, message, changes.items())
    _import(tree, stream)
    return git.text(tree, "rev-parse", _STAGING)


def _fill(tree: Path, release: Release, applied: Applied) -> None:
    """Write all commits first; the working files change only in the last step."""
    base = git.resolve(tree, state.history_ref(release)) or sdist_commit(tree, release)
    head = commit_series(tree, base, applied)
    patches = [patch for patch, _ in applied.steps]
    sources = [series.path(release), *(release.folder / p.name for p in patches)]
    sources += added_files.of_patches(release, patches).values()
    git.output(tree, "checkout", "--quiet", "-B", state.BRANCH, head)
    git.output(tree, "update-ref", state.BASE, base)
    shutil.rmtree(state.bump_folder(tree), ignore_errors=True)
    stored = {name: state.on_disk(name) for name in map(state.stored_name, sources)}
    state.State(release.version, base, head, stored).save(tree)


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
