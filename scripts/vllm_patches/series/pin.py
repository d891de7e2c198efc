"""A release's pin: `patches/<version>/release.toml`."""

import json
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import InvalidVersion, Version

from ..host import files, paths
from ..host.errors import Failure
from . import old_pins

T = TypeVar("T")

FORMAT = 2
ENGINES = ("v0", "v1")
RUNNERS = ("cpu", "gpu")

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
    list: "a list",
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
    def own_files(self) -> Path:
        """The folder of the added files that this release does not share."""
        return self.folder / "files"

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
        """The official wheel for the architecture. Raises if none is pinned."""
        if arch not in self.wheels:
            raise Failure(
                f"vLLM {self.version} has no pinned wheel for {arch}. "
                f"Choose ARCH= from: {', '.join(self.wheels)}."
            )
        return self.wheels[arch]


def versions() -> list[str]:
    """The pinned versions, oldest first. A folder of another name is no release."""
    found = {}
    for path in paths.PATCHES.glob("*/release.toml"):
        with suppress(InvalidVersion):
            found[path.parent.name] = Version(path.parent.name)
    return sorted(found, key=found.__getitem__)


def load(version: str) -> Release:
    """The release's pin, in any format so far. Raises `Failure` for a wrong one."""
    if version not in versions():
        raise Failure(
            f"Unknown release {version!r}. "
            f"Choose RELEASE= from: {', '.join(versions())}."
        )
    path = paths.PATCHES / version / "release.toml"
    try:
        pin = tomllib.loads(files.read_typed(path))
        if (stated := _field(pin, "version", str)) != version:
            raise ValueError(f"version is {stated}, unlike its folder's name")
        return _parse(_in_current_format(pin))
    except ValueError as error:
        raise Failure(f"{paths.shown(path)}: {error}. Correct the pin.") from None


def load_all() -> list[Release]:
    """Every release, oldest first."""
    return [load(version) for version in versions()]


def render(release: Release) -> str:
    """The text of the release's pin, in the current format."""
    keys = ["version", "tag", "commit", "revision", "engine", "server", "runners"]
    keys += [key for key in _OPTIONAL if getattr(release, key) != getattr(Release, key)]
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
    stated = _field(pin, "format", int) if "format" in pin else 1
    if not 1 <= stated <= FORMAT:
        raise ValueError(
            f"format is {stated}, but this checkout reads 1 to {FORMAT}. If a newer "
            "checkout wrote it, update this one"
        )
    keys = {key: value for key, value in pin.items() if key != "format"}
    return old_pins.from_format_1(keys) if stated == 1 else keys


def _parse(pin: dict[str, Any]) -> Release:
    known = {field.name for field in fields(Release)}
    if unknown := sorted(pin.keys() - known):
        raise ValueError(f"unknown key {unknown[0]!r}")
    revision = _field(pin, "revision", int)
    if revision < 1:
        raise ValueError("revision must be 1 or more")
    if (engine := _field(pin, "engine", str)) not in ENGINES:
        raise ValueError(f"engine must be {' or '.join(ENGINES)}, not {engine!r}")
    if not (server := _field(pin, "server", str).strip()):
        raise ValueError('server must be a command, such as "vllm serve"')
    runners = _strings(pin, "runners")
    if not runners or not set(runners) <= set(RUNNERS):
        raise ValueError(f"runners must list one or both of {' and '.join(RUNNERS)}")
    wheels = _field(pin, "wheels", dict)
    optional: dict[str, Any] = {
        key: _field(pin, key, kind) for key, kind in _OPTIONAL.items() if key in pin
    }
    return Release(
        version=pin["version"],
        tag=_field(pin, "tag", str),
        commit=_field(pin, "commit", str) if "commit" in pin else None,
        revision=revision,
        engine=engine,
        server=server,
        runners=runners,
        upstream_tests=_strings(pin, "upstream_tests"),
        sdist=_artifact(pin, "sdist"),
        wheels={arch: _artifact(wheels, arch) for arch in wheels},
        **optional,
    )


def _field(table: dict[str, Any], key: str, kind: type[T]) -> T:
    if type(table.get(key)) is not kind:
        raise ValueError(f"{key} must be given, as {_KINDS[kind]}")
    return table[key]


def _strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    """A list of strings, without repeats."""
    values = _field(table, key, list)
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"{key} must list quoted strings")
    return tuple(dict.fromkeys(values))


def _artifact(table: dict[str, Any], key: str) -> Artifact:
    entry = _field(table, key, dict)
    file = _field(entry, "file", str).strip()
    sha256 = _field(entry, "sha256", str).strip().lower()
    if "/" in file:
        raise ValueError(f"file of {key} must be a bare file name, not {file!r}")
    if not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ValueError(f"sha256 of {key} must be 64 hex digits")
    return Artifact(file, sha256)
