"""Reads an upstream fix: a `format-patch` file, or GitHub's `.patch` or `.diff`."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from ..host import git, paths
from ..host.errors import Failure
from ..series import file_diffs, patch, reach
from ..series.patch import Patch
from . import commits

COMMIT = re.compile(rb"(?m)^From ([0-9a-f]{40}) ")


def read(file: Path, owner: str) -> tuple[list[Patch], list[str]]:
    """The fix's commits, less what no wheel holds, and the paths left out so.

    Each has the name and the header of the one patch that they will be.
    """
    data = patch.as_on_unix(file.read_bytes())
    mails = [replace(Patch.parse(file.name, mail), file=file) for mail in _mails(data)]
    if not (mails := [mail for mail in mails if mail.edits]):
        raise Failure(
            f"{paths.shown(file)} holds no diff. Save the pull request's or the "
            "commit's address with .patch at its end, or use `git format-patch`."
        )
    parts, left_out = [], set()
    for mail in mails:
        shipped = []
        for diff in file_diffs.of_patch(mail):
            if all(map(reach.is_never_shipped, named := file_diffs.named(diff))):
                left_out.add(named[-1])
            elif diff.is_binary_file:
                raise Failure(
                    f"{mail.where(named[-1])}: a patch cannot hold the binary file "
                    f"{named[-1]}. Take its part out, and put it in an overlay's "
                    "files/."
                )
            else:
                shipped.append(diff)
        if shipped:
            parts.append(file_diffs.joined(shipped))
    if not parts:
        raise Failure(
            f"{paths.shown(file)} changes only tests, docs and the like, which no "
            "wheel holds. There is nothing to backport."
        )
    first = mails[0].with_plain_subject(f"Backport {file.stem}")
    ids = [found[:12].decode() for found in COMMIT.findall(data)]
    origin = ids[-1] if ids else re.sub(r"\s+", "-", file.name)
    body = _description(first, mails[1:], origin, bool(left_out))
    name = commits.name_for(first.subject)
    name = name if name.startswith("backport-") else f"backport-{name}"
    header = Patch(name, first.author, first.subject, body, b"", owner, file=file)
    return [replace(header, diff=diff) for diff in parts], sorted(left_out)


def _mails(data: bytes) -> list[bytes]:
    """A pull request's `.patch` has one mail for each of its commits."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        git.output(folder, "mailsplit", "-b", "--keep-cr", "-o.", stdin=data)
        return [mail.read_bytes() for mail in sorted(folder.iterdir())]


def _description(first: Patch, later: list[Patch], origin: str, trimmed: bool) -> str:
    # Upstream's own "Test: ..." must not read as one of our fields.
    paragraphs = [re.sub(rf"(?m)^(?={patch.FIELDS})", "  ", first.body)]
    if later:
        subjects = (mail.with_plain_subject("A commit").subject for mail in later)
        paragraphs.append(
            "With its later commits:\n" + "\n".join(f"- {s}" for s in subjects)
        )
    if trimmed:
        paragraphs.append("Its tests, docs and tool settings are left out.")
    paragraphs.append(
        f"Upstream-Status: Backport {origin}\n"
        "Drop-When: the pinned release has this fix"
    )
    return "\n\n".join(filter(None, paragraphs))
