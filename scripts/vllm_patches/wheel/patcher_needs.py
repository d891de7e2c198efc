"""Which of the wheel's requirements a patcher checks.

A vendor's image has its own idea of most. So only those count that the series changes,
or that its code imports.
"""

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ..patcher.bundle import Need
from ..series import python_files, reach
from ..series.apply import Applied
from ..series.pin import Release
from .recipe import Recipe


def needs(release: Release, wheel: Recipe, applied: Applied) -> list[Need]:
    """A changed requirement must be met. Of the others, only the lower bound."""
    stated = {*changed_requirements(wheel)}
    if release.overlay:
        stated.update(canonicalize_name(r.name) for r in release.overlay.requires)
    imported, found = _imported(applied), []
    for line in wheel.requirements:
        if _name(line) in stated:
            found.append(Need(line, line))
        # A build's kernels decide its PyTorch, whichever upstream's wheel has.
        elif _name(line) in imported - {"torch"}:
            found.append(Need(_lower_bound(line), line))
    return found


def changed_requirements(wheel: Recipe) -> dict[str, list[str]]:
    """The wheel's lines for each package whose lines are not upstream's."""
    lines = wheel.requirements
    names = sorted(set(map(_name, set(lines) ^ set(wheel.base_requirements))))
    return {name: [line for line in lines if _name(line) == name] for name in names}


def _imported(applied: Applied) -> set[str]:
    """The top-level modules that the series' own lines import, named as packages."""
    return {
        canonicalize_name(new.modules[0])
        for path, file in reach.package_changes(applied).items()
        for new in set(python_files.imports(path, file)).difference(
            python_files.imports(path, applied.originals.get(path))
        )
        if new.required
    }


def _lower_bound(line: str) -> str:
    wanted = Requirement(line)
    wanted.specifier = SpecifierSet(
        ",".join(
            f">={clause.version.removesuffix('.*').partition('+')[0]}"
            for clause in wanted.specifier
            if clause.operator in (">=", ">", "==", "~=")
        )
    )
    return str(wanted)


def _name(line: str) -> str:
    return canonicalize_name(Requirement(line).name)
