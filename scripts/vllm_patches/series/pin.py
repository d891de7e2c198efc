"""A release's pin: `patches/<version>/release.toml`."""

import json
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from ..host import files, paths
from ..host.errors import Failure
from . import old_pins, toml_keys
from .overlay import Overlay

FORMAT = 2
ENGINES = ("v0", "v1")
RUNNERS = ("cpu", "gpu")

_OPTIONAL = {
    "python": str,
    "version_file": str,
    "requirements_file": str,
    "compile_cpu": bool,
}


@dataclass(frozen=True)
class Artifact:
    file: str
    sha256: str


@dataclass(frozen=True)
class Release:
    version: str
    tag: str
    commit: str | None
    engine: str
    """Upstream's engine generation. It selects tests, their packages and the demo."""
    server: str
    """The command that starts the OpenAI-compatible server."""
    runners: tuple[str, ...]
    """The model runners on which the engine's tests run."""
    upstream_tests: tuple[str, ...]
    """What `make test-upstream` runs, as paths below the sdist's `tests/`."""
    sdist: Artifact
    wheels: dict[str, Artifact]
    revision: int = 1
    """The lowest number that `make release` may give."""
    python: str | None = None
    """The one Python version that the pinned wheels are for, if they are not abi3."""
    version_file: str = "vllm/_version.py"
    requirements_file: str | None = None
    """The file of the sdist that lists all of the wheel's dependencies, if one does."""
    compile_cpu: bool = True
    """If not, the CPU wheel is the official one less its compiled kernels."""
    companions: tuple[str, ...] = ()
    """Requirements that suit only this release, for its environment and its images."""
    overlay: Overlay | None = None
    """The team's overlay that a command was given. It is no part of the pin."""

    @property
    def ours(self) -> "Release":
        """The same release without an overlay."""
        return replace(self, overlay=None)

    @property
    def title(self) -> str:
        """Its series' name in messages. A wheel's version also depends on content."""
        theirs = f" with {self.overlay.label}'s overlay" if self.overlay else ""
        return f"{self.version}+patched{theirs}"

    @property
    def folder(self) -> Path:
        """The folder of the pin and of our series."""
        return paths.PATCHES / self.version

    @property
    def top_folder(self) -> Path:
        """The folder of the series that a user edits: the overlay's, or else ours."""
        return self.overlay.folder / self.version if self.overlay else self.folder

    @property
    def own_files(self) -> Path:
        """The folder of the added files that this release does not share."""
        return self.folder / "files"

    @property
    def shared_files(self) -> list[Path]:
        """The folders of those that it shares: with its engine's releases, with all."""
        return [paths.PATCHES / f"files-{self.engine}", paths.SHARED_FILES]

    @property
    def build_lock(self) -> Path:
        """The lock of the CPU build: its own if it has one, or else the shared one."""
        own = self.folder / paths.BUILD_LOCK.name
        return own if own.exists() else paths.BUILD_LOCK

    @property
    def engine_lock(self) -> Path:
        return self.folder / "requirements-engine.txt"

    def image_lock(self, device: str) -> Path:
        """A CPU wheel that is not compiled has the CUDA wheel's requirements."""
        device = device if self.compile_cpu else "cuda"
        return self.folder / f"requirements-image-{device}.txt"

    def wheel_for(self, arch: str) -> Artifact:
        """The official wheel for the architecture. Raises if none is pinned."""
        if arch not in self.wheels:
            raise Failure(
                f"vLLM {self.version} has no pinned wheel for {arch}. "
                f"Choose ARCH= from: {', '.join(self.wheels)}."
            )
        return self.wheels[arch]


def versions() -> list[str]:
    """The pinned versions, oldest first."""
    return _versions(path.parent for path in paths.PATCHES.glob("*/release.toml"))


def versions_in(overlay: Overlay) -> list[str]:
    """The versions that the overlay has patches or files for, oldest first."""
    found = [*overlay.folder.glob("*/series"), *overlay.folder.glob("*/files")]
    return _versions(path.parent for path in found)


def _versions(folders: Iterable[Path]) -> list[str]:
    """A folder whose name is no version is no release."""
    found = {}
    for folder in folders:
        with suppress(InvalidVersion):
            found[folder.name] = Version(folder.name)
    return sorted(found, key=found.__getitem__)


def load(version: str, overlay: Overlay | None = None) -> Release:
    """The release's pin, in any format so far. Raises `Failure` for a wrong one."""
    if version not in versions():
        raise Failure(
            f"Unknown release {version!r}. "
            f"Choose RELEASE= from: {', '.join(versions())}."
        )
    path = paths.PATCHES / version / "release.toml"
    try:
        pin = tomllib.loads(files.read_typed(path))
        if (stated := toml_keys.field(pin, "version", str)) != version:
            raise ValueError(f"version is {stated}, unlike its folder's name")
        return replace(_parse(_in_current_format(pin)), overlay=overlay)
    except ValueError as error:
        raise Failure(f"{paths.shown(path)}: {error}. Correct the pin.") from None


def load_all() -> list[Release]:
    """Every release, oldest first."""
    return [load(version) for version in versions()]


def render(release: Release) -> str:
    """The text of the release's pin, in the current format."""
    keys = ["version", "tag", "commit", "engine", "server", "runners"]
    optional = ["revision", *_OPTIONAL, "companions"]
    keys += [key for key in optional if getattr(release, key) != getattr(Release, key)]
    values = {"format": FORMAT} | {key: getattr(release, key) for key in keys}
    lines = [f"{key} = {json.dumps(v)}" for key, v in values.items() if v is not None]
    lines.append(f"upstream_tests = {json.dumps(release.upstream_tests, indent=4)}")
    wheels = {f"wheels.{arch}": wheel for arch, wheel in release.wheels.items()}
    for table, artifact in ({"sdist": release.sdist} | wheels).items():
        lines += [
            f"\n[{table}]",
            f'file = "{artifact.file}"',
            f'sha256 = "{artifact.sha256}"',
        ]
    return "\n".join(lines) + "\n"


def _in_current_format(pin: dict[str, Any]) -> dict[str, Any]:
    stated = toml_keys.field(pin, "format", int) if "format" in pin else 1
    if not 1 <= stated <= FORMAT:
        raise ValueError(
            f"format is {stated}, but this checkout reads 1 to {FORMAT}. If a newer "
            "checkout wrote it, update this one"
        )
    keys = {key: value for key, value in pin.items() if key != "format"}
    return old_pins.from_format_1(keys) if stated == 1 else keys


def _parse(pin: dict[str, Any]) -> Release:
    toml_keys.only(pin, {field.name for field in fields(Release)} - {"overlay"})
    revision = toml_keys.revision(pin) if "revision" in pin else Release.revision
    if (engine := toml_keys.field(pin, "engine", str)) not in ENGINES:
        raise ValueError(f"engine must be {' or '.join(ENGINES)}, not {engine!r}")
    if not (server := toml_keys.field(pin, "server", str).strip()):
        raise ValueError('server must be a command, such as "vllm serve"')
    runners = toml_keys.strings(pin, "runners")
    if not runners or not set(runners) <= set(RUNNERS):
        raise ValueError(f"runners must list one or both of {' and '.join(RUNNERS)}")
    wheels = toml_keys.field(pin, "wheels", dict)
    optional: dict[str, Any] = {
        key: toml_keys.field(pin, key, kind)
        for key, kind in _OPTIONAL.items()
        if key in pin
    }
    return Release(
        version=pin["version"],
        tag=toml_keys.field(pin, "tag", str),
        commit=toml_keys.field(pin, "commit", str) if "commit" in pin else None,
        revision=revision,
        engine=engine,
        server=server,
        runners=runners,
        upstream_tests=toml_keys.strings(pin, "upstream_tests"),
        sdist=_artifact(pin, "sdist"),
        wheels={arch: _artifact(wheels, arch) for arch in wheels},
        companions=_requirements(pin, "companions") if "companions" in pin else (),
        **optional,
    )


def _requirements(table: dict[str, Any], key: str) -> tuple[str, ...]:
    lines = toml_keys.strings(table, key)
    for line in lines:
        try:
            Requirement(line)
        except InvalidRequirement:
            raise ValueError(f"{key} lists {line!r}, which is no requirement") from None
    return lines


def _artifact(table: dict[str, Any], key: str) -> Artifact:
    entry = toml_keys.field(table, key, dict)
    file = toml_keys.field(entry, "file", str).strip()
    sha256 = toml_keys.field(entry, "sha256", str).strip().lower()
    if "/" in file:
        raise ValueError(f"file of {key} must be a bare file name, not {file!r}")
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ValueError(f"sha256 of {key} must be 64 hex digits")
    return Artifact(file, sha256)
