"""What Python's own parser says of a file: whether it is valid, and what it imports."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import resolve_name
from pathlib import PurePosixPath

from .sdist import File

_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception"}


@dataclass(frozen=True)
class Import:
    """`import module`, or `from module import name`."""

    module: str
    name: str | None
    line: int = field(compare=False)
    required: bool
    """False if the file runs without it: in a `try`, or under `TYPE_CHECKING`."""

    @property
    def modules(self) -> list[str]:
        """All that it may load: its packages, the module, and `name` as a module."""
        parts = [*self.module.split("."), *filter(None, [self.name])]
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def module_name(path: str) -> str:
    """`vllm.a` for each of `vllm/a.py`, `vllm/a/__init__.py` and `vllm/a.abi3.so`."""
    file = PurePosixPath(path)
    parts = [*file.parent.parts, file.name.partition(".")[0]]
    return ".".join(parts).removesuffix(".__init__")


def only_marks_package(path: str, file: File | None) -> bool:
    """Whether it is an `__init__.py` that holds a docstring at most."""
    if not file or not path.endswith("/__init__.py"):
        return False
    module = parsed(file.data)
    return module is not None and len(module.body) <= bool(ast.get_docstring(module))


def syntax_problem(path: str, file: File | None, original: File | None) -> str | None:
    """`path, line N: cause` if a Python file has become invalid.

    None if upstream's `original` is invalid too: it may be written for a newer Python.
    """
    if file is None or not path.endswith(".py"):
        return None
    error = _syntax_error(file.data)
    if error is None or (original and _syntax_error(original.data)):
        return None
    return f"{path}, line {error.lineno or 1}: {error.msg}"


def imports(path: str, file: File | None) -> list[Import]:
    """A Python file's imports, relative ones resolved. Empty for any other file."""
    if file is None or not path.endswith(".py"):
        return []
    if (module := parsed(file.data)) is None:
        return []
    package = ".".join(PurePosixPath(path).parent.parts)
    return list(_imports_in(module, package, required=True))


def parsed(code: bytes) -> ast.Module | None:
    """The code's syntax tree, or None if this Python cannot read it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError):
        return None


def _syntax_error(code: bytes) -> SyntaxError | None:
    """The first error in compiling, which finds more than parsing does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code, "<patched>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return error
    except ValueError as error:  # A null byte, before Python 3.11.4.
        return SyntaxError(str(error))
    return None


def _imports_in(node: ast.AST, package: str, required: bool) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield Import(alias.name, None, node.lineno, required)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        with suppress(ImportError):  # With too many dots, it stays as written.
            module = resolve_name(module, package)
        for alias in node.names:
            name = None if alias.name == "*" else alias.name
            yield Import(module, name, node.lineno, required)
    else:
        for block in ("body", "handlers", "cases", "orelse", "finalbody"):
            optional = block == "body" and _may_be_passed_over(node)
            for child in getattr(node, block, ()):
                yield from _imports_in(child, package, required and not optional)


def _may_be_passed_over(node: ast.AST) -> bool:
    """Whether the code goes on if an import in this statement's body would fail."""
    if isinstance(node, ast.If):
        is_name = isinstance(node.test, ast.Name | ast.Attribute)
        return is_name and "TYPE_CHECKING" in _names(node.test)
    if isinstance(node, ast.Try):
        return any(
            handler.type is None or _names(handler.type) & _CATCH_IMPORT_ERRORS
            for handler in node.handlers
        )
    if isinstance(node, ast.With):
        named = set().union(*(_names(item.context_expr) for item in node.items))
        return "suppress" in named and bool(named & _CATCH_IMPORT_ERRORS)
    return False


def _names(expression: ast.expr) -> set[str]:
    return {
        part.id if isinstance(part, ast.Name) else part.attr
        for part in ast.walk(expression)
        if isinstance(part, ast.Name | ast.Attribute)
    }
