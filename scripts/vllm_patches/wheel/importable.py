"""Refuses a wheel whose changed files Python could not import."""

import operator
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from ..host.errors import Failure, indented
from ..series import python_files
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
        self._sources: dict[str, bytes] = {}
        paths = {p for p in {*base.namelist(), *changes} if changes.get(p, True)}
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

    def lacks(self, wanted: Import) -> str | None:
        """The dotted name that the import would not find, if any."""
        if not self._has(wanted.module):
            return wanted.module
        whole = f"{wanted.module}.{wanted.name}"
        if wanted.name is None or self._has(whole):
            return None
        return None if self._may_define(wanted.module, wanted.name) else whole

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
        if path not in self._sources:
            changed = self._changes.get(path)
            self._sources[path] = changed.data if changed else self._base.read(path)
        source = self._sources[path]
        if re.search(rb"%b\b(?<!\w%b)" % (name.encode(), name.encode()), source):
            return True
        # A package's __getattr__ lists its names, or a lost submodule would pass.
        makes_names = b"def __getattr__" in source and not path.endswith("__init__.py")
        return makes_names or b"import *" in source


def _unmet_imports(
    release: Release, applied: Applied, base: zipfile.ZipFile, changes: Changes
) -> Iterator[str]:
    """One line for each file and missing name."""
    patched, upstream = _Package(base, changes), _Package(base, {})
    unchanged = _mentioning_deleted(base, changes)
    originals = applied.originals | unchanged
    for path, file in (changes | unchanged).items():
        reported = set()
        for wanted in python_files.imports(path, file):
            if not wanted.required or wanted.modules[0] not in ("vllm", ""):
                continue
            if (missing := patched.lacks(wanted)) is None or missing in reported:
                continue
            if not upstream.lacks(wanted):
                cause = f"{_remover(applied, base, wanted).title} removes {missing}"
            elif wanted in python_files.imports(path, originals.get(path)):
                continue
            else:
                cause = f"{_importer(applied, path, wanted).title} needs {missing}"
                if provider := _provider(release, missing):
                    cause += f" from {provider}"
            reported.add(missing)
            yield f"{cause} ({path}, line {wanted.line})"


def _mentioning_deleted(base: zipfile.ZipFile, changes: Changes) -> dict[str, File]:
    """The unchanged Python files in which a deleted module's name occurs."""
    names = [
        python_files.module_name(path).rpartition(".")[2].encode()
        for path, file in changes.items()
        if file is None and path.endswith(".py")
    ]
    if not names:
        return {}
    paths = (p for p in base.namelist() if p.endswith(".py") and p not in changes)
    sources = ((path, base.read(path)) for path in paths)
    return {path: File(code) for path, code in sources if any(n in code for n in names)}


def _remover(applied: Applied, base: zipfile.ZipFile, wanted: Import) -> Patch:
    """The first patch after which an import that upstream can meet is unmet."""
    states = accumulate((step for _, step in applied.steps), operator.or_)
    return next(
        patch
        for (patch, _), so_far in zip(applied.steps, states, strict=True)
        if _Package(base, so_far).lacks(wanted)
    )


def _importer(applied: Applied, path: str, wanted: Import) -> Patch:
    """The first patch after which the file has the import."""
    return next(
        patch
        for patch, step in applied.steps
        if wanted in python_files.imports(path, step.get(path))
    )


def _provider(release: Release, module: str) -> str | None:
    """The name of a patch in the release's folder that adds the module."""
    for path in sorted(release.folder.glob("*.patch")):
        with suppress(Failure):  # Only a hint depends on it.
            adds = Patch.read(path).adds
            if module in map(python_files.module_name, adds):
                return path.name
    return None
