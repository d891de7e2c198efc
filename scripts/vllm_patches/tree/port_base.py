"""The base of `make port`: a series as it was when it was last carried to a release.

The target's folder records git's id of each patch. Unlike a commit's id, those exist
before anything is committed, and outlive a rebase.
"""

from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import series
from ..series.patch import Patch
from ..series.pin import Release


def record_path(source: Release, folder: Path) -> Path:
    """Where the release in that folder keeps its record of `source`."""
    return folder / f"ported-from-{source.version}.txt"


def record(source: Release) -> str:
    """The record of today's series, which git then stores. Empty outside a clone."""
    names = series.names(source)
    done = git.run(paths.ROOT, "hash-object", "-w", *(source.folder / n for n in names))
    rows = zip(done.stdout.decode().split(), names, strict=False)
    return "".join(f"{blob} {name}\n" for blob, name in rows)


def load(source: Release, target: Release, since: str) -> list[Patch]:
    """The source's patches at the commit `since`, or else as the target has recorded.

    Without a record, the commit is the last one that changed the target's patches.
    """
    if not git.resolve(paths.ROOT, "HEAD"):
        raise Failure("`make port` needs git's history. Run it in a git clone.")
    path = record_path(source, target.folder)
    if path.exists() and not since:
        rows = _rows(files.read_typed(path))
        return [_read(row[-1], row[0], paths.shown(path)) for row in rows]
    if not since:
        changed = f":(glob){paths.shown(target.folder)}/*.patch"
        since = (
            git.text(paths.ROOT, "log", "-1", "--format=%h", "--", changed) or "HEAD"
        )
        say(f"Porting what changed after {since}. SINCE= names another commit.")
    folder, origin = f"{since}:{paths.shown(source.folder)}", f"The commit {since}"
    rows = _rows(_blob(f"{folder}/series", origin).decode("utf-8-sig"))
    return [_read(row[0], f"{folder}/{row[0]}", origin) for row in rows]


def _rows(text: str) -> list[list[str]]:
    rows = (line.partition("#")[0].split() for line in text.splitlines())
    return list(filter(None, rows))


def _read(name: str, blob: str, origin: str) -> Patch:
    return Patch.parse(name, _blob(blob, origin))


def _blob(name: str, origin: str) -> bytes:
    done = git.run(paths.ROOT, "cat-file", "blob", "--end-of-options", name)
    if done.returncode:
        raise Failure(
            f"{origin} gives no base for the port, as this clone lacks {name}. Run "
            "`git fetch --unshallow`, or name the last commit ported in SINCE=."
        )
    return done.stdout
