"""The names that patches take from one release, and that another one lacks.

A merge cannot see these: added files never conflict, and Python lets a hook set an
attribute that nothing reads. Names are compared as words, without types. So one that
still occurs elsewhere in the package is noticed only if it is imported or overridden.

mypy cannot stand in. It passes a name in `vllm.envs`, in a string or on an untyped
object, an attribute that a hook sets, and a method that no longer overrides one.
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

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Upstream:
    """One release's Python package."""

    def __init__(self, release: Release) -> None:
        self._sources = {
            python_files.module_name(path): file.data
            for path, file in sdist.read(release)
            if _is_module(path)
        }
        self._words = {
            module: set(re.findall(r"\w+", code.decode(errors="replace")))
            for module, code in self._sources.items()
        }
        self.words = set[str]().union(*self._words.values())

    def defines(self, name: str) -> bool:
        """Whether the name is its own, rather than that of a library that it uses."""
        users = (module for module, words in self._words.items() if name in words)
        return any(name in _bound(self._sources[module]) for module in users)

    def offers(self, wanted: Import) -> bool:
        is_module = wanted.modules[-1] in self._words
        return is_module or wanted.name in self._words.get(wanted.module, ())


def report(old: Release, new: Release, applied: Applied) -> str:
    """A list of the names that `applied` uses and `new` lacks. Empty if none."""
    was, now = _Upstream(old), _Upstream(new)
    gone = was.words - now.words - _own_names(applied)
    lines = []
    state: dict[str, File | None] = dict(applied.originals)
    for patch, step in applied.steps:
        found: dict[str, str] = {}
        for path, file in step.items():
            if not file or not _is_module(path):
                continue
            before = state.get(path)
            imported = _imported(path, file) - _imported(path, before)
            lost = [
                each for each in imported if was.offers(each) and not now.offers(each)
            ]
            used = _used(before, file) & gone - {each.name for each in lost}
            for name in [
                *(each.modules[-1] for each in lost),
                *filter(was.defines, used),
            ]:
                found.setdefault(name, path)
        lines += [f"  {patch.title}"] if found else []
        lines += [f"    {name}  ({path})" for name, path in sorted(found.items())]
        state |= step
    heading = f"Names of {old.version} that the patches use, and {new.version} lacks:"
    return "\n".join([heading, *lines]) if lines else ""


def _own_names(applied: Applied) -> set[str]:
    """The functions and classes of the added files, and what hooks add to a class."""
    names = set()
    for path, file in applied.changes.items():
        if not _is_module(path):
            continue
        if original := applied.originals.get(path):
            names |= _members(file) - _members(original)
        else:
            names |= {n.name for n in _nodes(file) if isinstance(n, _DEFINITIONS)}
    return names


def _members(file: File | None) -> set[str]:
    """The methods of the file's classes, and the fields that they declare."""
    bodies = (node.body for node in _nodes(file) if isinstance(node, ast.ClassDef))
    return {
        ast.unparse(each.target) if isinstance(each, ast.AnnAssign) else each.name
        for body in bodies
        for each in body
        if isinstance(each, (ast.AnnAssign, *_DEFINITIONS))
    }


def _imported(path: str, file: File | None) -> set[Import]:
    """A file's imports, and each method that may override an imported class's."""
    found = set(python_files.imports(path, file))
    homes = {each.name: each.module for each in found}
    for node in _nodes(file):
        if isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, _DEFINITIONS)]
            for base in filter(homes.__contains__, map(ast.unparse, node.bases)):
                found |= {Import(homes[base], m.name, m.lineno, True) for m in methods}
    return found


def _used(before: File | None, after: File) -> set[str]:
    """The names that may be upstream's, in the lines that a patch writes."""
    old = before.data.splitlines() if before else []
    changes = SequenceMatcher(None, old, after.data.splitlines()).get_opcodes()
    written = {
        line
        for kind, _, _, start, end in changes
        if kind != "equal"
        for line in range(start + 1, end + 1)
    }
    used, own = set[str](), set[str]()
    for node in _nodes(after):
        if getattr(node, "end_lineno", None) not in written:
            continue
        if isinstance(node, ast.Attribute):
            sets_own = (
                isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            )
            (own if sets_own and not before else used).add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:
            used.add(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)  # For getattr, or a call by name.
        elif isinstance(node, ast.Name) and before:
            used.add(node.id)
    return used - own


def _bound(code: bytes) -> Iterator[str]:
    """Every name that the code defines, assigns or takes as an argument."""
    for node in _nodes(File(code)):
        if isinstance(node, _DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def _nodes(file: File | None) -> Iterator[ast.AST]:
    module = file and python_files.parsed(file.data)
    return ast.walk(module) if module else iter(())


def _is_module(path: str) -> bool:
    return path.startswith("vllm/") and path.endswith(".py")
