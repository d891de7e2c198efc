"""Resolves conflicts that are only import statements.

git runs this on the three versions of a Python file, before it merges them.
"""

import ast
import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from . import three_way
from .three_way import Piece

_WIDTH = 88
_LONGEST = 100
"""How many lines of a statement may follow a conflict within it."""


@dataclass(frozen=True)
class _Statement:
    above: bytes = b""
    """The comments and blank lines before it."""
    text: bytes = b""
    names: tuple[str, ...] = ()
    """What it imports, each as `a` or `a as b`."""


_Block = dict[str, _Statement]
"""Statements by how they start, as in `from a`. The key "" holds what follows them."""


def merge(files: Piece) -> list[Piece]:
    """As `three_way.merge`, less the conflicts between imports."""
    plain = three_way.merge(files)
    pieces, at = list(plain), 0
    while at < len(pieces):
        if pieces[at].is_conflict:
            start = _statement_start(pieces, at)
            for end in range(at + 1, min(at + _LONGEST, len(pieces)) + 1):
                if None not in (
                    blocks := list(map(_block, Piece.joined(pieces[start:end])))
                ):
                    if (text := _merged([b or {} for b in blocks], files)) is not None:
                        pieces[start:end], at = [Piece.agreed(text)], start
                    break
        at += 1
    result = Piece.joined(pieces)
    can_check = not result.is_conflict and _parsed(files.ours)
    return plain if can_check and not _is_right(result.ours, files) else pieces


def _is_right(code: bytes, files: Piece) -> bool:
    """Whether the code is valid, and has both sides' changes to the imports.

    git may take one statement's `)` for another's, and so cut a conflict short.
    """
    found, *sides = (
        [
            (_key(node), ast.unparse(name))
            for node in _imports(text)
            for name in node.names
        ]
        for text in (code, *files)
    )
    wanted = set(three_way.members(*sides))
    extra = {_bound(name) for _, name in set(found) - wanted}
    return (
        bool(_parsed(code)) and wanted <= set(found) and extra <= _still_needed(files)
    )


def _statement_start(pieces: list[Piece], at: int) -> int:
    """The line of the `from a import (` that the piece lies in, or else `at`."""
    for earlier in reversed(range(at)):
        code = pieces[earlier].ours.partition(b"#")[0]
        if b"(" in code or b")" in code:
            return earlier if re.fullmatch(rb"\s*from \S+ import \([^)]*", code) else at
    return at


def _block(text: bytes) -> _Block | None:
    """The text's statements, or None unless each is an import on lines of its own."""
    head = b"if 1:\n" if re.match(rb"([ \t]*(#.*|\r)?\n)*[ \t]+[^\s#]", text) else b"\n"
    try:
        nodes = ast.parse(head + text).body
    except (SyntaxError, ValueError):
        return None
    if nodes and head.strip() and isinstance(nodes[0], ast.If):
        nodes = nodes[0].body + nodes[1:]
    block, lines, done = _Block(), text.splitlines(keepends=True), 0
    for node in nodes:
        start, end = node.lineno - 2, (node.end_lineno or 0) - 1
        if not isinstance(node, ast.Import | ast.ImportFrom) or start < done:
            return None
        if (key := _key(node)) in block:
            return None
        names = tuple(map(ast.unparse, node.names))
        block[key] = _Statement(
            b"".join(lines[done:start]), b"".join(lines[start:end]), names
        )
        done = end
    return block | {"": _Statement(b"".join(lines[done:]))}


def _key(node: ast.Import | ast.ImportFrom) -> str:
    """`from a` where names may join the statement, and otherwise all of it."""
    code = ast.unparse(node)
    return code if " as " in code or "*" in code else code.partition(" import ")[0]


def _merged(blocks: list[_Block], files: Piece) -> bytes | None:
    """One text with both sides' changes, or None if that takes a person."""
    ours, base, theirs = blocks
    indents = {_indent(each.text) for b in blocks for each in b.values() if each.text}
    real = {_key(node) for text in files[1:] for node in _imports(text)}
    if len(indents) != 1 or (base.keys() | theirs.keys()) - real - {""}:
        return None  # They lie in different blocks, or in a string.
    bound = {_bound(name) for key in ours for name in _kept(key, blocks)}
    bound |= {_bound(name) for key in theirs for name in _kept(key, blocks)}
    needed = _still_needed(files) - bound
    text, sources = b"", dict[str, tuple[str, str]]()
    for key in _order(ours, theirs):
        sides = [block.get(key, _Statement()) for block in blocks]
        names = _kept(key, blocks)
        names += [name for name in sides[1].names if _bound(name) in needed]
        for name in names:
            is_package = key.startswith("import") and " as " not in name
            source = ("", "") if is_package else (key, name)
            if sources.setdefault(_bound(name), source) != source:
                return None
        statement = _statement(key, names, sides)
        if statement is None or len({side.above for side in sides}) == 3:
            return None
        text += three_way.value(*(side.above for side in sides)) + statement
    return text


def _kept(key: str, blocks: list[_Block]) -> list[str]:
    return three_way.members(*(list(b.get(key, _Statement()).names) for b in blocks))


def _order(ours: _Block, theirs: _Block) -> list[str]:
    """Both sides' keys. Where both add at one place, they are sorted as isort would."""
    order = three_way.woven(list(ours)[:-1], list(theirs)[:-1])
    for key in reversed([key for key in order if key not in ours]):
        at = order.index(key)
        for other in order[at + 1 :]:
            if other in theirs or ours[other].above or _rank(other) > _rank(key):
                break
            order[at : at + 2], at = [other, key], at + 1
    return [*order, ""]


def _rank(key: str) -> tuple[bool, bool, str]:
    return key != "from __future__", key.startswith("from"), key.lower()


def _statement(key: str, names: list[str], sides: list[_Statement]) -> bytes | None:
    """The statement that imports the names. None if a comment in it would be lost."""
    texts = [side.text for side in sides]
    if len(set(texts)) < 3:
        chosen = sides[texts.index(three_way.value(*texts))]
        if set(chosen.names) == set(names):
            return chosen.text
    if any(b"#" in text for text in texts):
        return None
    if not names:
        return b""
    model = max(texts, key=len)
    indent = _indent(model).decode()
    names = sorted(
        names, key=lambda n: (not n.isupper(), not n[0].isupper(), n.lower())
    )
    start = (
        f"{key.partition(' import ')[0]} import" if key.startswith("from") else "import"
    )
    line = f"{indent}{start} {', '.join(names)}\n"
    if key.startswith("from") and (len(line) > _WIDTH + 1 or b"(" in model):
        listed = "".join(f"{indent}    {name},\n" for name in names)
        line = f"{indent}{start} (\n{listed}{indent})\n"
    return line.encode().replace(b"\n", b"\r\n" if b"\r" in model else b"\n")


def _still_needed(files: Piece) -> set[str]:
    """The words in one side's new lines that the other side does not define."""
    needed, old = set(), set(files.base.splitlines())
    for user, other in ((files.ours, files.theirs), (files.theirs, files.ours)):
        lines = user.splitlines()
        for node in _imports(user):
            for at in range(node.lineno - 1, node.end_lineno or 0):
                lines[at] = b""
        new = b"\n".join(line.partition(b"#")[0] for line in lines if line not in old)
        words = re.findall(r"(?<![\w.])\w+", new.decode(errors="replace"))
        needed |= set(words) - _defined(other)
    return needed


def _defined(code: bytes) -> set[str]:
    """The names that a module binds at its top level, outside any `if`."""
    found = re.findall(
        rb"(?m)^(?:(?:async )?def |class |(?=\w+(?::.+)? = ))(\w+)", code
    )
    imported = (a for node in _imports(code) if not node.col_offset for a in node.names)
    return {*map(bytes.decode, found), *(_bound(ast.unparse(a)) for a in imported)}


def _bound(name: str) -> str:
    """The name that `a.b` or `a as b` gives the module."""
    return name.rpartition(" ")[2].partition(".")[0]


def _indent(text: bytes) -> bytes:
    return text.removesuffix(text.lstrip())


def _imports(code: bytes) -> list[ast.Import | ast.ImportFrom]:
    nodes = ast.walk(_parsed(code) or ast.Pass())
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


@lru_cache(8)
def _parsed(code: bytes) -> ast.Module | None:
    try:
        compile(code, "<merged>", "exec", dont_inherit=True)
        return ast.parse(code)
    except (SyntaxError, ValueError):
        return None


if __name__ == "__main__":
    _paths = [Path(argument) for argument in sys.argv[1:]]
    _result = Piece.joined(merge(Piece(*map(Path.read_bytes, _paths))))
    for _path, _text in zip(_paths, _result, strict=True):
        _path.write_bytes(_text)
