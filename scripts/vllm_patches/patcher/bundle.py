"""What a patcher carries: a series' changes, and what they need."""

import json
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..host.errors import Failure
from .hunks import Hunk

_MANIFEST = "manifest.json"
_ADDED = "files/"
_NOTICE = "NOTICE"


@dataclass(frozen=True)
class Series:
    """Which patches these are. Patched copies store it: see `state.FORMAT`."""

    version: str
    """That of the same series' CUDA wheel."""
    revision: list[int]
    overlay: str
    """Its label, or nothing."""
    overlay_revision: int
    patches: list[str]

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]


@dataclass(frozen=True)
class Change:
    """What the series does to one file."""

    patches: list[str]
    hunks: list[Hunk]
    hunks_on_cpu: list[Hunk]
    """The same edits to the stock CPU build's file, if that is not upstream's."""
    executable: bool | None
    """None if that stays as it is."""
    removes: str | None
    """If it deletes the file, the hash of upstream's."""


@dataclass(frozen=True)
class Need:
    """A package that the patched code uses, as two requirements."""

    required: str
    tested: str


@dataclass(frozen=True)
class Bundle:
    series: Series
    version_file: str
    changes: dict[str, Change]
    needs: list[Need]
    requirements: dict[str, list[str]]
    """For each package whose `Requires-Dist` lines change, the new ones."""
    added: dict[str, bytes]
    notice: bytes

    def members(self) -> dict[str, bytes]:
        """The files that hold it in the patcher's archive."""
        manifest = asdict(self)
        del manifest["added"], manifest["notice"]
        return {
            _MANIFEST: json.dumps(manifest, indent=1, sort_keys=True).encode(),
            _NOTICE: self.notice,
        } | {_ADDED + path: data for path, data in self.added.items()}


def load(patcher: Path) -> Bundle:
    """The bundle in a patcher's file. Raises `Failure` if that is damaged."""
    try:
        with zipfile.ZipFile(patcher) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise Failure(f"{patcher} is damaged: {error}. Copy it again.") from None
    manifest = json.loads(members[_MANIFEST])
    return Bundle(
        Series(**manifest["series"]),
        manifest["version_file"],
        {path: _change(each) for path, each in manifest["changes"].items()},
        [Need(**need) for need in manifest["needs"]],
        manifest["requirements"],
        {
            name.removeprefix(_ADDED): data
            for name, data in members.items()
            if name.startswith(_ADDED)
        },
        members[_NOTICE],
    )


def _change(stored: dict[str, Any]) -> Change:
    for key in ("hunks", "hunks_on_cpu"):
        stored[key] = [Hunk(**hunk) for hunk in stored[key]]
    return Change(**stored)
