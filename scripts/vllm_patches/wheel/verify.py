"""`make verify`: a wheel is its base plus exactly this series, or it fails.

Builds are reproducible, so the wheel is compared with a new one.
"""

import csv
import glob
import os
import re
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ..host import files
from ..host.errors import Failure, indented
from ..series import build_version, pin
from ..series.apply import Applied
from ..series.overlay import Overlay
from ..series.pin import Release
from ..series.sdist import is_executable
from . import recipe, repack

_MOST_SHOWN = 20


@dataclass(frozen=True)
class _Member:
    hash: str
    size: int
    executable: bool


def verify(name: str, overlay: Overlay | None) -> None:
    """Verify the wheel of that name, or else each one that it matches as a pattern."""
    if not name:
        raise Failure("Name the wheel: make verify WHEEL=dist/<name>.whl")
    name = os.path.expanduser(name)
    matches = [] if os.path.exists(name) else sorted(glob.glob(name))
    for path in matches or [name]:
        _verify(Path(path), overlay)


def _verify(path: Path, overlay: Overlay | None) -> None:
    release, device, arch = _identify(path, overlay)
    given = _members(path)
    planned = recipe.plan(release, device, arch)
    if not path.name.startswith(f"vllm-{planned.version}-"):
        raise Failure(
            f"{path.name} is of another series: this one gives {planned.version}. "
            "Check out the commit that built it."
        )
    with tempfile.TemporaryDirectory() as folder:
        rebuilt = planned.write(Path(folder))
        if rebuilt.name != path.name:
            raise Failure(f"{path.name} is misnamed: the pin gives {rebuilt.name}.")
        expected, sha256 = _members(rebuilt), files.sha256(rebuilt)
    problems = [
        *_differences(given, expected),
        *_record_problems(path, f"{planned.info}/RECORD", given),
    ]
    if not problems and files.sha256(path) != sha256:
        problems = [f"{path.name}: its files are right, but the archive was rewritten"]
    if problems:
        raise Failure(
            f"{path.name} is not what the pin and the series give:\n"
            + indented(problems, _MOST_SHOWN)
            + "Check out the commit that built it. If it fails there too, discard it."
        )

    base = planned.base.name + (", as compiled here" if planned.compiled else "")
    print(f"Files that differ from {base}:")
    original = _members(planned.base, info=planned.info)
    same = {name for name in given if given[name] == original.get(name)}
    for name in sorted((given.keys() | original.keys()) - same):
        verb = "changed" if name in original else "added"
        verb = verb if name in given else "removed"
        print(f"  {verb:8}{name}  ({_reason(name, planned.applied)})")
    print(f"The other {len(same):,} files are identical, and RECORD is right.")
    print(f"Series digest  sha256:{planned.applied.digest}")
    print(f"Wheel          sha256:{sha256}")


def _identify(path: Path, overlay: Overlay | None) -> tuple[Release, str, str]:
    """The release, device and architecture that the file's name claims."""
    if not path.is_file():
        raise Failure(f"No such file: {path}. Write: make verify WHEEL=dist/<name>.whl")
    try:
        name, version, _, tags = parse_wheel_filename(path.name)
    except InvalidWheelFilename:
        raise Failure(f"{path.name} is no wheel's name. Restore its name.") from None
    kind, *rest = (version.local or "").split(".")
    if name != "vllm" or kind != "patched" or not rest:
        raise Failure(f"{path.name} is no patched vLLM wheel. `make wheel` builds one.")
    release = pin.load(version.public, overlay)
    device = "cpu" if rest[-1] == "cpu" else "cuda"
    _check_owner(path, str(version).removesuffix(".cpu"), overlay)
    platform = next(iter(tags)).platform
    arch = next((arch for arch in release.wheels if platform.endswith(arch)), platform)
    return release, device, arch


def _check_owner(path: Path, version: str, overlay: Overlay | None) -> None:
    """Raise `Failure` if the version names another overlay than the given one."""
    ours = r".*\+patched\.\w+(\.1\b)?\.?"
    rest = build_version.without_digest(version)
    claimed = re.sub(ours, "", rest)
    given = f"{overlay.label}.{overlay.revision}" if overlay else ""
    if claimed == given or (given and rest.endswith(f".{given}")):
        return
    if not claimed:
        raise Failure(f"{path.name} was built without an overlay. Omit OVERLAY.")
    raise Failure(
        f"{path.name} was built with the overlay {claimed}"
        + (f", not {given}" if given else "")
        + ". Give OVERLAY= its folder, at the commit that built it."
    )


def _members(path: Path, info: str = "") -> dict[str, _Member]:
    """What is really in each file. `info` renames the dist-info folder."""
    members, name = {}, "its list of files"
    try:
        with zipfile.ZipFile(path) as archive:
            for name, count in Counter(archive.namelist()).items():
                if count > 1:
                    raise ValueError("it is there twice")
                if name.endswith("/"):
                    continue
                with archive.open(name) as file:
                    digest = repack.record_hash(file)
                entry = archive.getinfo(name)
                top, _, below = name.partition("/")
                key = f"{info}/{below}" if info and top.endswith(".dist-info") else name
                members[key] = _Member(digest, entry.file_size, is_executable(entry))
    except Exception as error:  # zipfile and its decompressors raise many kinds.
        raise Failure(
            f"{path.name} is damaged at {name}: {error}. Build or fetch it again."
        ) from None
    return members


def _differences(
    given: dict[str, _Member], expected: dict[str, _Member]
) -> Iterator[str]:
    for name in sorted(given.keys() | expected.keys()):
        if name not in expected:
            yield f"{name}: an extra file"
        elif name not in given:
            yield f"{name}: missing"
        elif given[name].hash != expected[name].hash:
            yield f"{name}: its bytes differ"
        elif given[name] != expected[name]:
            yield f"{name}: its mode differs"


def _record_problems(
    path: Path, record: str, given: dict[str, _Member]
) -> Iterator[str]:
    if record not in given:
        return
    with zipfile.ZipFile(path) as archive:
        lines = archive.read(record).decode(errors="replace").splitlines()
    try:
        listed = {row[0]: row[1:] for row in csv.reader(lines) if row}
    except csv.Error as error:
        yield f"{record}: {error}"
        return
    for name in sorted((given.keys() | listed.keys()) - {record}):
        if name not in listed:
            yield f"{name}: not in RECORD"
        elif name not in given:
            yield f"{name}: in RECORD, but not in the wheel"
        elif listed[name] != [given[name].hash, str(given[name].size)]:
            yield f"{name}: RECORD has another hash or size"


def _reason(name: str, applied: Applied) -> str:
    patches = [patch.title for patch, step in applied.steps if name in step]
    return ", ".join(patches) or ("CUDA kernels" if name.endswith(".so") else "stamp")
