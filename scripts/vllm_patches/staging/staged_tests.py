"""Copies a patch's tests, and the helpers that they use, into upstream's `tests/`."""

import ast
from pathlib import Path

from ..host import paths
from ..host.errors import Failure
from ..series import python_files
from ..series.patch import Patch
from ..series.sdist import File

_HEADER = (
    "# SPDX-License-Identifier: Apache-2.0\n"
    "# SPDX-FileCopyrightText: Copyright contributors to the vLLM project\n"
)


def place(patch: Patch, upstream: Path) -> Path:
    """Returns the new folder, relative to `upstream`."""
    folder = Path("tests", Path(patch.name).stem.replace("-", "_"))
    if (upstream / folder).exists():
        raise Failure(f"Upstream already has {folder}. Rename {patch.name}.")
    if not patch.tests:
        raise Failure(f"{patch.name} has no Test: line. Add one.")
    texts: dict[str, str] = {}
    helpers: dict[str, Path] = {}
    for name in patch.test_files:
        path = paths.ROOT / name
        named = [test.split("::")[1:] for test in patch.tests if test.startswith(name)]
        try:
            texts[path.name] = _only(path.read_text(), named)
        except (SyntaxError, LookupError) as error:
            raise Failure(f"{name}: {error}. Correct it, or the Test: line.") from None
        for parent in path.parents:
            if parent.is_relative_to(paths.ROOT / "tests"):
                helpers |= {
                    p.name: p
                    for p in parent.glob("*.py")
                    if not p.name.startswith("test_")
                }
    unread = list(texts)
    while unread:
        name = unread.pop()
        try:
            used = helpers.keys() & _mentioned(texts[name])
        except SyntaxError as error:
            raise Failure(f"{name}: {error}. Correct it.") from None
        texts |= {each: helpers.pop(each).read_text() for each in sorted(used)}
        unread += used
    (upstream / folder).mkdir(parents=True)
    for name, text in texts.items():
        (upstream / folder / name).write_text(_HEADER + text)
    return folder


def command(folder: Path) -> str:
    """The command that runs the staged tests.

    The folder has its own conftest.py, and needs nothing of upstream's.
    """
    return f"pytest --confcutdir={folder} {folder}"


def _mentioned(source: str) -> set[str]:
    """The files that the code may need: by import, or as "name.py" or "name:thing"."""
    names = {"conftest.py"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            module, colon, _ = node.value.partition(":")
            names.add(f"{module}.py" if colon else module)
    imported = python_files.imports("test.py", File(source.encode()))
    return names | {f"{each.module}.py" for each in imported}


def _only(source: str, named: list[list[str]]) -> str:
    """The source with only the `named` tests.

    Without the tests that are not named, which may need the rest of the series.
    """
    if [] in named:
        return source
    kept = {parts[0].partition("[")[0] for parts in named}
    lines = source.splitlines(keepends=True)
    nodes = ast.parse(source).body
    if missing := kept - {getattr(node, "name", None) for node in nodes}:
        raise LookupError(f"it has no {min(missing)}")
    for node in reversed(nodes):
        if (
            isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            and node.name.lower().startswith("test")
            and node.name not in kept
        ):
            start = min(part.lineno for part in [node, *node.decorator_list])
            del lines[start - 1 : node.end_lineno]
    return "".join(lines)
