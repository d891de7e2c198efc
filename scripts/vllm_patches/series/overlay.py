"""A team's own folder of patches on top of ours, and its `overlay.toml`."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from ..host import files, paths
from ..host.errors import Failure
from . import patch, toml_keys
from .toml_keys import BadValue

SETTINGS = "overlay.toml"
_KEYS = ("label", "revision", "without", "requires")


@dataclass(frozen=True)
class Overlay:
    folder: Path
    label: str
    """Whose build it is, as a version spells that."""
    revision: int
    without: tuple[str, ...]
    """The file names of our patches that it leaves out."""
    requires: tuple[Requirement, ...]

    def where(self, text: str) -> str:
        """The settings' file, with the line on which `text` stands."""
        return _where(self.folder / SETTINGS, text)


def load(typed: str) -> Overlay | None:
    """The overlay in the folder that a user named, or None for no name."""
    if not typed:
        return None
    folder = paths.typed(typed)
    if not folder.is_dir():
        raise Failure(
            f"OVERLAY={typed} is no folder: there is none at {folder}. A relative "
            "path starts from this checkout."
        )
    if folder.is_relative_to(paths.PATCHES) or folder.is_relative_to(paths.TREE):
        raise Failure(f"Move {paths.shown(folder)} out of this checkout.")
    if not (path := folder / SETTINGS).exists():
        raise Failure(
            f"{paths.shown(path)} is missing. Write it, with your team's name:\n"
            '  label = "acme"\n  revision = 1'
        )
    try:
        return _parse(folder, tomllib.loads(files.read_typed(path)))
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"{paths.shown(path)}: {error}. Correct its TOML.") from None
    except BadValue as error:
        raise Failure(f"{_where(path, error.near)}: {error}.") from None


def _parse(folder: Path, settings: dict[str, Any]) -> Overlay:
    try:
        toml_keys.only(settings, _KEYS)
    except BadValue as error:
        remedy = f"The keys are {', '.join(_KEYS)}"
        raise BadValue(f"{error}. {remedy}", error.near) from None
    settings = {"without": [], "requires": []} | settings
    return Overlay(
        folder,
        label=_label(toml_keys.field(settings, "label", str)),
        revision=toml_keys.revision(settings),
        without=tuple(map(patch.file_name, toml_keys.strings(settings, "without"))),
        requires=tuple(map(_requirement, toml_keys.strings(settings, "requires"))),
    )


def _label(typed: str) -> str:
    try:
        label = Version(f"0+{typed.strip()}").local or ""
    except InvalidVersion:
        raise BadValue(
            f"the label {typed!r} cannot be part of a version. Use ASCII letters and "
            'digits, with single dots or dashes between them, as in "acme-ml"',
            "label",
        ) from None
    if "cpu" in label:
        raise BadValue(
            f'vLLM would not use a GPU, as "cpu" in a version such as +{label} makes '
            "it choose the CPU. Choose another label",
            "label",
        )
    return label


def _requirement(typed: str) -> Requirement:
    try:
        return Requirement(typed)
    except InvalidRequirement:
        raise BadValue(
            f'{typed!r} is no requirement. Write it as pip would: "aiohttp>=3.14.5"',
            typed,
        ) from None


def _where(path: Path, text: str) -> str:
    word = re.compile(rf"(?<![\w-]){re.escape(text)}(?![\w-])")
    for number, line in enumerate(files.read_typed(path).splitlines(), 1):
        if word.search(line.partition("#")[0]):
            return f"{paths.shown(path)}, line {number}"
    return paths.shown(path)
