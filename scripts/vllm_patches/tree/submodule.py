"""`make submodule`: puts upstream's real history under the series in `vllm/`."""

from fnmatch import fnmatch

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series.pin import Release
from . import checkout, state

_FETCHED = "refs/vllm-patches/fetched"
# Building an sdist writes these.
_GENERATED = ("PKG-INFO", "setup.cfg", "*.egg-info/*", "vllm/_version.py")


def attach(release: Release, address: str) -> None:
    """Fetch the pinned tag from `address`, check it, and put the series on it."""
    if git.run(paths.ROOT, "rev-parse", "--git-dir").returncode:
        raise Failure(
            "This is no git checkout, so it has no submodule. Use `make tree`."
        )
    key = "submodule.vllm.url"
    address = address or git.text(paths.ROOT, "config", "-f", ".gitmodules", key)
    if (local := paths.ROOT / address).exists():
        address = str(local.resolve())
    checkout.make_tree(release, quiet=True)
    with files.exclusive("tree"):
        commit = _fetch(release, address)
        _check_files(release, commit)
        git.output(paths.TREE, "update-ref", state.history_ref(release), commit)
    checkout.make_tree(release)
    if release.version == paths.DEFAULT_RELEASE:
        entry = f"160000,{commit},vllm"
        git.output(paths.ROOT, "update-index", "--add", "--cacheinfo", entry)
        git.hold_gitlink(paths.ROOT)
        say(f"The gitlink for {release.tag} ({commit[:12]}) is staged. Commit it.")


def _fetch(release: Release, address: str) -> str:
    say(f"Fetching {release.tag}")
    fetch = [
        "fetch",
        "--no-tags",
        "--",
        address,
        f"+refs/tags/{release.tag}:{_FETCHED}",
    ]
    done = git.run(paths.TREE, *fetch, as_user=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise Failure(
            f"Cannot fetch the tag {release.tag}: {cause}\n"
            "Name a mirror that has it in UPSTREAM=. `make tree` works without history."
        )
    commit = git.text(paths.TREE, "rev-parse", f"{_FETCHED}^{{commit}}")
    if not commit.startswith(release.commit or ""):
        raise Failure(
            f"The tag {release.tag} is commit {commit[:12]} there, but the pin says "
            f"{release.commit}. Check UPSTREAM= and release.toml."
        )
    return commit


def _check_files(release: Release, commit: str) -> None:
    """The repository may have more files than the sdist, but no others."""
    sdist = checkout.sdist_commit(paths.TREE, release)
    rows = git.text(paths.TREE, "diff-tree", "-r", "--diff-filter=a", sdist, commit)
    differing = []
    for row in rows.splitlines():
        status, path = row.split("\t")
        _, mode, ours, theirs, _ = status.split()
        # An sdist holds a link's target, and may lose an executable bit.
        same = ours == theirs or mode == "120000"
        if not same and not any(fnmatch(path, pattern) for pattern in _GENERATED):
            differing.append(path)
    if differing:
        raise Failure(
            f"{len(differing)} files of the pinned sdist differ from the tag "
            f"{release.tag}: {', '.join(differing[:5])}. Check UPSTREAM=."
        )
