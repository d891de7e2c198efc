"""`make verify`: a wheel is its base plus exactly this series, or it fails.

Builds are reproducible, so the wheel is compared with a new one, RECORD and all.
"""

import glob
import os
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ..host import files
from ..host.errors import Failure, indented
from ..series import pin
from ..series.apply import Applied
from ..series.overlay import Overlay
from ..series.pin import Release
from ..series.sdist import is_executable
from . import recipe, repack

_MOST_SHOWN = 20


@dataclass(frozen=True)
class _Member:
    hash: str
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
            "Check out the commit that built it. Give OVERLAY= if its version has a "
            "team's label, and only then."
        )
    with tempfile.TemporaryDirectory() as folder:
        rebuilt = planned.write(Path(folder))
        if rebuilt.name != path.name:
            raise Failure(f"{path.name} is misnamed: the pin gives {rebuilt.name}.")
        expected, sha256 = _members(rebuilt), files.sha256(rebuilt)
    problems = list(_differences(given, expected))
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
    print(f"The other {len(same):,} files are identical.")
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
    platform = next(iter(tags)).platform
    arch = next((arch for arch in release.wheels if platform.endswith(arch)), platform)
    return release, device, arch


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
                members[key] = _Member(digest, is_executable(entry))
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


def _reason(name: str, applied: Applied) -> str:
    patches = [patch.title for patch, step in applied.steps if name in step]
    return ", ".join(patches) or ("CUDA kernels" if name.endswith(".so") else "stamp")
