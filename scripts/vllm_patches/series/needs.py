"""Which patches of a series build on which."""

from . import python_files
from .apply import Applied
from .patch import Patch


def of_series(applied: Applied) -> dict[Patch, set[Patch]]:
    """For each patch, those whose added files it imports or that `Needs:` names."""
    patches = [patch for patch, _ in applied.steps]
    adder = {
        python_files.module_name(path): patch
        for patch in patches
        for path in patch.adds
        if path.endswith(".py")
    }
    known = {
        path: set(python_files.imports(path, file))
        for path, file in applied.originals.items()
    }
    needs = {}
    for patch, changes in applied.steps:
        needed = {other for other in patches if other.name in patch.field("Needs")}
        for path, file in changes.items():
            before = known.get(path, set())
            known[path] = set(python_files.imports(path, file))
            modules = {m for new in known[path] - before for m in new.modules}
            needed.update(adder[module] for module in modules & adder.keys())
        needs[patch] = needed - {patch}
    return needs
