"""What a patched copy keeps in its dist-info, so that any later patcher can undo it."""

import io
import json
import zipfile
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..host.errors import Failure
from . import record
from .bundle import Series
from .installed import Changes, File, Installed

# Users' images hold it. Raise it for any change, and keep reading the earlier ones.
FORMAT = 1
FOLDER = "patcher"
_STATE, _ORIGINALS = f"{FOLDER}/state.json", f"{FOLDER}/originals.zip"


@dataclass(frozen=True)
class State:
    series: Series
    original_info: str
    files: dict[str, str | None]
    """The hash of each file that was written, less bytecode. None for a removed one."""
    originals: dict[str, dict[str, Any]]
    """For each file in the archive of originals, all of `File` but its data."""

    def altered(self, copy: Installed) -> list[str]:
        """The files that are no longer as the patcher left them."""
        return [path for path, was in self.files.items() if _hash(copy, path) != was]

    def reverted(self, copy: Installed) -> Installed:
        """The copy as it was before. Raises `Failure` if the originals are lost."""
        archive = f"{copy.info}/{_ORIGINALS}"
        if _hash(copy, archive) != self.files.get(archive, ""):
            raise Failure(
                f"{copy.site / archive}, which held the original files, is missing or "
                "damaged. Reinstall vLLM."
            )
        with zipfile.ZipFile(io.BytesIO(copy.file(archive).data)) as kept:
            originals: Changes = {
                path: File(kept.read(path), **rest)
                for path, rest in self.originals.items()
            }
        ours = [*self.files, *copy.below(f"{copy.info}/{FOLDER}")]
        ours += [cached for path in self.files for cached in copy.bytecode(path)]
        bare = copy.changed(dict.fromkeys(ours))
        return bare.with_info(self.original_info).changed(originals)


def load(copy: Installed) -> State | None:
    """The state of a patched copy, or None for any other."""
    path = f"{copy.info}/{_STATE}"
    if not copy.read(f"{copy.info}/{FOLDER}"):
        return None
    try:
        stored = json.loads(copy.file(path).data)
        if stored.pop("format") > FORMAT:
            raise Failure(
                f"A newer patcher made this vLLM {copy.version}, and this one cannot "
                "read its notes. Use that one, or a later one."
            )
        return State(**stored | {"series": Series(**stored["series"])})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Failure(f"{copy.site / path} is damaged. Reinstall vLLM.") from None


def recorded(
    original: Installed, info: str, changes: Changes, series: Series
) -> Installed:
    """The copy with these changes, its state and a true RECORD.

    `info` is the new name of its dist-info, which the paths in `changes` use.
    """
    listing, mode = f"{info}/RECORD", original.file(f"{original.info}/METADATA").mode
    replaced = {
        path: file
        for path in (p.replace(info, original.info, 1) for p in [*changes, listing])
        if isinstance(file := original.read(path), File)
    }
    changes = changes | {f"{info}/{_ORIGINALS}": File(_archive(replaced), mode)}
    old = original.file(f"{original.info}/RECORD")

    def with_record(changes: Changes) -> Installed:
        rows = File(record.updated(old.data, original.info, info, changes), old.mode)
        return original.with_info(info).changed(changes | {listing: rows})

    copy = with_record(changes)
    state = State(
        series,
        original.info,
        {p: _hash(copy, p) for p in [*changes, listing] if not p.endswith(".pyc")},
        {path: _without_data(file) for path, file in replaced.items()},
    )
    text = json.dumps({"format": FORMAT} | asdict(state), indent=1)
    return with_record(changes | {f"{info}/{_STATE}": File(text.encode(), mode)})


def _hash(copy: Installed, path: str) -> str | None:
    """RECORD's leaves out the line with the state's hash, as the state holds this."""
    if not isinstance(file := copy.read(path), File):
        return None
    if path == f"{copy.info}/RECORD":
        own, lines = f"{copy.info}/{_STATE},".encode(), file.data.splitlines(True)
        file = replace(file, data=b"".join(x for x in lines if not x.startswith(own)))
    return record.digest(file.data)


def _without_data(file: File) -> dict[str, Any]:
    return {"mode": file.mode, "mtime_ns": file.mtime_ns, "link": file.link}


def _archive(files: dict[str, File]) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for path, file in files.items():
            archive.writestr(zipfile.ZipInfo(path), file.data, zipfile.ZIP_DEFLATED, 1)
    return out.getvalue()
