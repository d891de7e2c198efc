"""Refuses a wheel whose changed files Python could not import.

It runs in every build, also under pip, so it cannot wait for mypy or install it.
"""

import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from ..host.errors import Failure, indented
from ..series import moved, python_files
from ..series.apply import Applied
from ..series.patch import Patch
from ..series.pin import Release
from ..series.python_files import Import
from ..series.sdist import Changes, File

_MOST_SHOWN = 5


def check(
    release: Release, applied: Applied, base: zipfile.ZipFile, changes: Changes
) -> None:
    """Raise `Failure` unless each changed file parses and finds what it imports.

    The wheel is `base` with `changes`. Files that may import a deleted one are checked
    too. An import that upstream's own file cannot meet in `base` either, such as
    another platform's kernels, is not the series' fault.
    """
    for path, file in changes.items():
        original = applied.originals.get(path)
        if problem := python_files.syntax_problem(path, file, original):
            culprit = next(
                patch
                for patch, step in applied.steps
                if python_files.syntax_problem(path, step.get(path), original)
            )
            raise Failure(
                f"{culprit.title} leaves invalid Python:\n  {problem}\nRun `make tree "
                f"RELEASE={release.version}`, correct that commit in vllm/, and export."
            )

    problems = list(_unmet_imports(release, applied, base, changes))
    if problems:
        raise Failure(
            "The wheel would lack what it imports:\n"
            + indented(problems, _MOST_SHOWN)
            + "Put the patch that provides it into the series, take out those that "
            "need it, or correct the import."
        )


class _Package:
    """The modules of a wheel that is not written yet."""

    def __init__(self, base: zipfile.ZipFile, changes: Changes) -> None:
        self._base, self._changes = base, changes
        paths = {p for p in {*base.namelist(), *changes} if changes.get(p, True)}
        self._paths, self._read = paths, cache(self._source)
        self._folders = {path.rpartition("/")[0].replace("/", ".") for path in paths}
        for folder in list(self._folders):  # One may hold only other folders.
            self._folders.update(Import(folder, None, 0, True).modules)
        # As in Python, a package hides a module, and compiled code hides source.
        self._files = {
            python_files.module_name(path): path
            for suffix in (".py", ".so", "/__init__.py")
            for path in paths
            if path.endswith(suffix)
        }

    def unmet(self, paths: Iterable[str]) -> dict[tuple[str, str], Import]:
        """The imports in these files that would fail, by path and missing name."""
        found: dict[tuple[str, str], Import] = {}
        for path in filter(self._paths.__contains__, paths):
            for wanted in python_files.imports(path, File(self._read(path))):
                checked = wanted.required and wanted.modules[0] in ("vllm", "")
                if checked and (missing := self.lacks(wanted)):
                    found.setdefault((path, missing), wanted)
        return found

    def lacks(self, wanted: Import) -> str | None:
        """The dotted name that the import would not find, if any."""
        if not self._has(wanted.module):
            return wanted.module
        whole = f"{wanted.module}.{wanted.name}"
        if wanted.name is None or self._has(whole):
            return None
        return None if self._may_define(wanted.module, wanted.name) else whole

    def _source(self, path: str) -> bytes:
        changed = self._changes.get(path)
        return changed.data if changed else self._base.read(path)

    def _has(self, module: str) -> bool:
        return module in self._files or module in self._folders

    def _may_define(self, module: str, name: str) -> bool:
        """Whether the module may have that name.

        Names can be made at run time, so any mention counts.
        """
        if (path := self._files.get(module)) is None:
            return False
        if path.endswith(".so"):
            return True
        source = self._read(path)
        if re.search(rb"%b\b(?<!\w%b)" % (name.encode(), name.encode()), source):
            return True
        # A package's __getattr__ lists its names, or a lost submodule would pass.
        makes_names = b"def __getattr__" in source and not path.endswith("__init__.py")
        return makes_names or b"import *" in source


def _unmet_imports(
    release: Release, applied: Applied, base: zipfile.ZipFile, changes: Changes
) -> Iterator[str]:
    """A line for each file and missing name, with the first patch that breaks it."""
    found = _Package(base, changes).unmet([*changes, *_may_use_deleted(base, changes)])
    if not found:
        return
    paths, upstream = {path for path, _ in found}, _Package(base, {})
    new = found.keys() - upstream.unmet(paths).keys()
    so_far: Changes = {}
    before = upstream
    for patch, step in applied.steps if new else []:
        so_far = so_far | step
        after = _Package(base, so_far)
        for key in sorted(new.intersection(after.unmet(paths))):
            new.remove(key)
            (path, missing), wanted = key, found[key]
            if before.lacks(wanted):
                cause = f"needs {missing}{_provider(release, missing)}"
                if wanted.module in map(python_files.module_name, moved.load()):
                    cause += ", which has moved: run `make refresh`, or see "
                    cause += "patches/moved.txt"
            else:
                cause = f"removes {missing}"
            yield f"{patch.title} {cause} ({path}, line {wanted.line})"
        before = after


def _may_use_deleted(base: zipfile.ZipFile, changes: Changes) -> list[str]:
    """Upstream's Python files in which a deleted module's name occurs."""
    names = [
        python_files.module_name(path).rpartition(".")[2].encode()
        for path, file in changes.items()
        if file is None and path.endswith(".py")
    ]
    paths = (path for path in base.namelist() if path.endswith(".py"))
    return [path for path in paths if any(name in base.read(path) for name in names)]


def _provider(release: Release, module: str) -> str:
    """Words that name the patch in the release's folder that adds it, if one does."""
    for path in sorted(release.folder.glob("*.patch")):
        with suppress(Failure):  # Only a hint depends on it.
            if module in map(python_files.module_name, Patch.read(path).adds):
                return f" from {path.name}"
    return ""
