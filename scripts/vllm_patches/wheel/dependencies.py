"""A wheel's dependencies: upstream's, with the changes of the patches and the overlay.

Only the `Requires-Dist` lines of a changed package differ from upstream's.
"""

import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..host.errors import Failure
from ..series import reach
from ..series.apply import Applied
from ..series.pin import Release
from ..series.sdist import File


def of_wheel(
    upstream: list[str], release: Release, device: str, applied: Applied
) -> list[str]:
    """The wheel's `Requires-Dist` values, given those of its base."""
    lines = list(upstream)
    lists = {*reach.WHEEL_REQUIREMENTS[device], release.requirements_file}
    state: dict[str, File | None] = dict(applied.originals)
    for patch, step in applied.steps:
        for path in sorted(path for path in step if path in lists):
            where = patch.where(path)
            lines = _patched(
                lines, _entries(state.get(path)), _entries(step[path]), where
            )
            _check_torch(upstream, lines, where)
        state |= step
    if overlay := release.overlay:
        for name in dict.fromkeys(map(_name, overlay.requires)):
            wanted = [each for each in overlay.requires if _name(each) == name]
            lines = _required(lines, wanted)
            _check_torch(upstream, lines, overlay.where(wanted[0].name))
    return lines


def _entries(file: File | None) -> list[str]:
    """A requirements file's lines, less comments."""
    lines = file.data.decode().splitlines() if file else []
    return [text for line in lines if (text := re.sub(r"(^|\s)#.*", "", line).strip())]


def _patched(lines: list[str], old: list[str], new: list[str], where: str) -> list[str]:
    """The lines, with what a patch changes in one of upstream's lists."""
    removed = [_parsed(entry, where) for entry in old if entry not in new]
    added = [_parsed(entry, where) for entry in new if entry not in old]
    for name in dict.fromkeys(map(_name, removed + added)):
        places = [
            at for at in _places(lines, name) if Requirement(lines[at]) in removed
        ]
        lines = _put(lines, places, [each for each in added if _name(each) == name])
    return lines


def _required(lines: list[str], wanted: list[Requirement]) -> list[str]:
    """The lines, with an overlay's entries for one package in place of upstream's.

    An entry that states no extras or no marker keeps those of the line it replaces.
    One with a marker replaces only a line with the same: elsewhere, the old one holds.
    """
    places = _places(lines, _name(wanted[0]))
    old = [Requirement(lines[at]) for at in places]
    if all(markers := [entry.marker for entry in wanted]):
        places = [at for at in places if Requirement(lines[at]).marker in markers]
    new = []
    for entry in wanted:
        for marker in (
            [entry.marker] if entry.marker or not old else [r.marker for r in old]
        ):
            line = Requirement(str(entry))
            line.marker = marker
            line.extras = entry.extras or {extra for r in old for extra in r.extras}
            new.append(line)
    return _put(lines, places, new)


def _put(lines: list[str], places: list[int], new: list[Requirement]) -> list[str]:
    """The lines with `new` instead of those at `places`, or else at the end."""
    kept = [line for at, line in enumerate(lines) if at not in places]
    at = min(places, default=len(kept))
    return [*kept[:at], *dict.fromkeys(map(str, new)), *kept[at:]]


def _places(lines: list[str], name: str) -> list[int]:
    """Where the package is required by the wheel itself, rather than by an extra."""
    return [
        at
        for at, line in enumerate(lines)
        if _name(Requirement(line)) == name and "extra ==" not in line
    ]


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _parsed(entry: str, where: str) -> Requirement:
    try:
        return Requirement(entry)
    except InvalidRequirement:
        raise Failure(
            f"{where}: it adds or removes {entry!r}, which is no requirement and "
            "cannot be stated in a wheel. Correct that line, or drop it."
        ) from None


def _check_torch(upstream: list[str], lines: list[str], where: str) -> None:
    """Raise `Failure` if the lines allow another PyTorch than the kernels link to."""
    pinned = [
        specifier.version
        for at in _places(upstream, "torch")
        for specifier in Requirement(upstream[at]).specifier
        if specifier.operator == "=="
    ]
    for at in _places(lines, "torch"):
        wanted = Requirement(lines[at])
        exact = [s.version for s in wanted.specifier if s.operator in ("==", "===")]
        exact += re.findall(r"/torch-([\d.]+)[^/]*$", wanted.url or "")
        # A build from another index, such as 2.14.0+cu128, is still that version.
        is_same = any(version.partition("+")[0] in pinned for version in exact)
        if pinned and not is_same and lines[at] not in upstream:
            raise Failure(
                f"{where}: the wheel's kernels were compiled for torch {pinned[0]}, "
                f"and {lines[at]} allows another. Drop that change, or run "
                "`make tree` and build vllm/ as upstream describes."
            )
