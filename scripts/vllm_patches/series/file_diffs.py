"""A patch's diff file by file and hunk by hunk, as unidiff reads it."""

from collections.abc import Iterable

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from ..host.errors import Failure
from .patch import Patch

# A diff is bytes of any encoding. This one gives each byte a character, and back.
_BYTES = "latin-1"


def of_patch(patch: Patch) -> list[PatchedFile]:
    """The diff of each file. Raises `Failure` for a damaged one."""
    try:
        return list(PatchSet(patch.diff.decode(_BYTES)))
    except UnidiffParseError as error:
        raise Failure(
            f"{patch.title} is damaged: {str(error).strip()}. Save it again from its "
            "source, with no editor in between."
        ) from None


def joined(diffs: Iterable[PatchedFile | Hunk]) -> bytes:
    """The bytes of these files' diffs, or of these hunks."""
    return "".join(map(str, diffs)).encode(_BYTES)


def named(diff: PatchedFile) -> list[str]:
    """The file's paths in the tree: before the diff, then after it."""
    sides = (diff.source_file, diff.target_file)
    return [as_typed(side).partition("/")[2] for side in sides if side != "/dev/null"]


def as_typed(side: str) -> str:
    """A diff's `source_file` or `target_file`, as the patch spells it."""
    return side.encode(_BYTES).decode()


def source(diff: PatchedFile, patch: Patch) -> str:
    """The path of the file that git reads for this diff: never an `x.py.orig`."""
    return next((path for path in named(diff) if path in patch.edits), named(diff)[-1])


def moved(patch: Patch, starts: list[tuple[PatchedFile, list[int]]]) -> bytes:
    """The patch's diff, with the hunks of these files at other starts."""
    lines = patch.diff.split(b"\n")
    for diff, places in starts:
        for hunk, place in zip(diff, places, strict=True):
            shift = place - start(hunk)
            lines[(hunk[0].diff_line_no or 0) - 2] = b"@@ -%d,%d +%d,%d @@" % (
                hunk.source_start + shift,
                hunk.source_length,
                max(hunk.target_start + shift, 0),
                hunk.target_length,
            )
    return b"\n".join(lines)


def start(hunk: Hunk) -> int:
    """How many lines of the old file come before the hunk."""
    # A hunk without old lines states the line before it, and any other its first.
    return int(hunk.source_start - 1 if hunk.source_length else hunk.source_start)


def heading(hunk: Hunk) -> bytes:
    """The start of the line that the hunk names as its class or function, if any."""
    return bytes(hunk.section_header.strip(), _BYTES)


def before(hunk: Hunk) -> list[bytes]:
    """The lines that the hunk expects."""
    return _side(hunk, " -")


def after(hunk: Hunk) -> list[bytes]:
    """The lines that the hunk leaves."""
    return _side(hunk, " +")


def ends_file(hunk: Hunk) -> bool:
    """Whether one of its sides lacks a final newline, so that no line can follow."""
    return any(line.line_type == "\\" for line in hunk)


def _side(hunk: Hunk, kinds: str) -> list[bytes]:
    lines, wanted = list[bytes](), False
    for line in hunk:
        if line.line_type == "\\":  # No newline at the end of the file.
            if wanted:
                lines[-1] = lines[-1].removesuffix(b"\n")
        elif wanted := line.line_type in tuple(kinds):
            lines.append(line.value.encode(_BYTES))
    return lines
