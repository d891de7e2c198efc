"""The names that patches take from one release, and that another one lacks.

A merge cannot see these: added files never conflict, and Python lets a hook set an
attribute that nothing reads. Names are compared as words, without types. So one that
still occurs somewhere else in the package is noticed only if it is imported.
"""

import ast
import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from . import python_files, sdist
from .apply import Applied
from .pin import Release
from .python_files import Import
from .sdist import File


class _Upstream:
    """One release's Python package."""

    def __init__(self, release: Release) -> None:
        self._sources = {
            python_files.module_name(path): file.data
            for path, file in sdist.read(release)
            if path.startswith("vllm/") and path.endswith(".py")
        }
        self._words = {
            module: set(re.findall(r"\w+", code.decode(errors="replace")))
            for module, code in self._sources.items()
        }
        self.words = set[str]().union(*self._words.values())

    def defines(self, name: str) -> bool:
        """Whether it is its own name, rather than a library's that it uses."""
        users = (module for module, words in self._words.items() if name in words)
        return any(name in _defined(self._sources[module]) for module in users)

    def offers(self, wanted: Import) -> bool:
        words = self._words.get(wanted.module)
        if wanted.modules[-1] in self._words:
            return True
        return words is not None and wanted.name in words


def report(old: Release, new: Release, applied: Applied) -> str:
    """The lines that list them, patch by patch. Empty if there are none."""
    was, now = _Upstream(old), _Upstream(new)
    lines = []
    state: dict[str, File | None] = dict(applied.originals)
    for patch, step in applied.steps:
        found: dict[str, str] = {}
        for path, file in step.items():
            if file and path.startswith("vllm/") and path.endswith(".py"):
                for name in _lacking(was, now, path, file, state.get(path)):
                    found.setdefault(name, path)
        lines += [f"  {patch.title}"] if found else []
        lines += [f"    {name}  ({path})" for name, path in sorted(found.items())]
        state |= step
    heading = f"Names of {old.version} that the patches use, and {new.version} lacks:"
    return "\n".join([heading, *lines]) if lines else ""


def _lacking(
    was: _Upstream, now: _Upstream, path: str, file: File, before: File | None
) -> Iterator[str]:
    """The missing names in the lines that a patch writes into one file."""
    written = _written_lines(before, file)
    imported, known = set(), python_files.imports(path, before)
    for wanted in python_files.imports(path, file):
        if wanted not in known and was.offers(wanted) and not now.offers(wanted):
            imported.add(wanted.name)
            yield wanted.modules[-1]
    used = {name for name, line in _used(file.data, before is None) if line in written}
    for name in (used & was.words) - now.words - imported:
        if was.defines(name):
            yield name


def _written_lines(before: File | None, after: File) -> set[int]:
    old = before.data.splitlines() if before else []
    matcher = SequenceMatcher(None, old, after.data.splitlines())
    return {
        number
        for kind, _, _, start, end in matcher.get_opcodes()
        if kind != "equal"
        for number in range(start + 1, end + 1)
    }


def _used(code: bytes, is_new: bool) -> Iterator[tuple[str, int]]:
    """The names that may be upstream's, each with its line."""
    for node in _nodes(code):
        if isinstance(node, ast.Attribute):
            yield node.attr, node.end_lineno or node.lineno
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg, node.lineno
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value, node.lineno  # For getattr, or a call by name.
        elif isinstance(node, ast.Name) and not is_new:
            yield node.id, node.lineno
        elif isinstance(node, ast.ClassDef) and node.bases:
            for method in node.body:  # An override that nothing would call.
                if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield method.name, method.lineno


def _defined(code: bytes) -> Iterator[str]:
    for node in _nodes(code):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def _nodes(code: bytes) -> Iterator[ast.AST]:
    module = python_files.parsed(code)
    return ast.walk(module) if module else iter(())
