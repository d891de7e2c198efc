"""A release's pin: `patches/<version>/release.toml`."""

import json
import re
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import Version

from ..host import files, paths
from ..host.errors import Failure

T = TypeVar("T")

_OPTIONAL = {
    "python": str,
    "version_file": str,
    "requirements_file": str,
    "compile_cpu": bool,
}
_KINDS = {
    str: "a quoted string",
    int: "a whole number",
    bool: "true or false",
    dict: "a table",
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
    revision: int
    sdist: Artifact
    wheels: dict[str, Artifact]
    python: str | None = None
    """The one Python version that the pinned wheels are for, if they are not abi3."""
    version_file: str = "vllm/_version.py"
    requirements_file: str | None = None
    """The file of the sdist that lists all of the wheel's dependencies, if one does."""
    compile_cpu: bool = True
    """If not, the CPU wheel is the official one less its compiled kernels."""

    @property
    def folder(self) -> Path:
        return paths.PATCHES / self.version

    @property
    def is_v1(self) -> bool:
        """Whether it has only the V1 engine, with its two model runners."""
        return Version(self.version) >= Version("0.11")

    @property
    def build_lock(self) -> Path:
        return self.folder / "requirements-build.txt"

    @property
    def engine_lock(self) -> Path:
        return self.folder / "requirements-engine.txt"

    def image_lock(self, device: str) -> Path:
        """A CPU wheel that is not compiled has the CUDA wheel's requirements."""
        device = device if self.compile_cpu else "cuda"
        return self.folder / f"requirements-image-{device}.txt"

    def wheel_for(self, arch: str) -> Artifact:
        if arch not in self.wheels:
            raise Failure(
                f"vLLM {self.version} has no pinned wheel for {arch}. "
                f"Choose ARCH= from: {', '.join(self.wheels)}."
            )
        return self.wheels[arch]


def versions() -> list[str]:
    return sorted(pin.parent.name for pin in paths.PATCHES.glob("*/release.toml"))


def load(version: str) -> Release:
    if version not in versions():
        raise Failure(
            f"Unknown release {version!r}. "
            f"Choose RELEASE= from: {', '.join(versions())}."
        )
    path = paths.PATCHES / version / "release.toml"
    try:
        release = _parse(tomllib.loads(files.read_typed(path)))
        if release.version != version:
            raise ValueError(f"version is {release.version}, unlike its folder's name")
    except ValueError as error:
        raise Failure(f"{paths.shown(path)}: {error}. Correct the pin.") from None
    return release


def render(release: Release) -> str:
    keys = ["version", "tag", "commit", "revision"]
    keys += [key for key in _OPTIONAL if getattr(release, key) != getattr(Release, key)]
    values = {key: getattr(release, key) for key in keys}
    lines = [f"{key} = {json.dumps(v)}" for key, v in values.items() if v is not None]
    wheels = {f"wheels.{arch}": wheel for arch, wheel in release.wheels.items()}
    for table, artifact in ({"sdist": release.sdist} | wheels).items():
        lines += [
            f"\n[{table}]",
            f'file = "{artifact.file}"',
            f'sha256 = "{artifact.sha256}"',
        ]
    return "\n".join(lines) + "\n"


def _parse(pin: dict[str, Any]) -> Release:
    known = {field.name for field in fields(Release)}
    if unknown := sorted(pin.keys() - known):
        raise ValueError(f"unknown key {unknown[0]!r}")
    revision = _field(pin, "revision", int)
    if revision < 1:
        raise ValueError("revision must be 1 or more")
    wheels = _field(pin, "wheels", dict)
    optional: dict[str, Any] = {
        key: _field(pin, key, kind) for key, kind in _OPTIONAL.items() if key in pin
    }
    return Release(
        version=_field(pin, "version", str),
        tag=_field(pin, "tag", str),
        commit=_field(pin, "commit", str) if "commit" in pin else None,
        revision=revision,
        sdist=_artifact(pin, "sdist"),
        wheels={arch: _artifact(wheels, arch) for arch in wheels},
        **optional,
    )


def _field(table: dict[str, Any], key: str, kind: type[T]) -> T:
    if type(table.get(key)) is not kind:
        raise ValueError(f"{key} must be given, as {_KINDS[kind]}")
    return table[key]


def _artifact(table: dict[str, Any], key: str) -> Artifact:
    entry = _field(table, key, dict)
    file = _field(entry, "file", str).strip()
    sha256 = _field(entry, "sha256", str).strip().lower()
    if "/" in file:
        raise ValueError(f"file of {key} must be a bare file name, not {file!r}")
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ValueError(f"sha256 of {key} must be 64 hex digits")
    return Artifact(file, sha256)
