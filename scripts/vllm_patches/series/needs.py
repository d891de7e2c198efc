"""Which patches of a series build on which."""

from collections.abc import Iterable

from . import python_files, subset
from .apply import Applied
from .patch import Patch


def of_series(applied: Applied) -> dict[Patch, set[Patch]]:
    """For each patch, those that it cannot go without.

    It imports their added files, builds on their lines, or names them in `Needs:`.
    An `__init__.py` without code is never needed: Python imports the folder without it.
    """
    patches = [patch for patch, _ in applied.steps]
    adder = {
        python_files.module_name(path): patch
        for patch, step in applied.steps
        for path in patch.adds
        if path.endswith(".py")
        and not python_files.only_marks_package(path, step[path])
    }
    known = {
        path: set(python_files.imports(path, file))
        for path, file in applied.originals.items()
    }
    needs = subset.builds_on(applied)
    for patch, changes in applied.steps:
        needed = {other for other in patches if other.name in patch.field("Needs")}
        for path, file in changes.items():
            before = known.get(path, set())
            known[path] = set(python_files.imports(path, file))
            modules = {m for new in known[path] - before for m in new.modules}
            needed.update(adder[module] for module in modules & adder.keys())
        needs[patch] |= needed - {patch}
    return needs


def with_all_needed(
    wanted: Iterable[Patch], needs: dict[Patch, set[Patch]]
) -> list[Patch]:
    """These patches and all that they need, however indirectly, in series order."""
    found, unread = set(), list(wanted)
    while unread:
        if (patch := unread.pop()) not in found:
            found.add(patch)
            unread += needs[patch]
    return [patch for patch in needs if patch in found]
