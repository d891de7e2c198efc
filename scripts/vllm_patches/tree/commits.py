"""Reads the commits in `vllm/` as patches and added files."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ..host import git
from ..host.errors import Failure
from ..series import python_files, series
from ..series.apply import exact_result
from ..series.patch import Patch, file_name
from ..series.sdist import File
from . import checkout, state

# Spelled out, so that settings in vllm/.git/config cannot change a patch's bytes.
_DIFF = ["diff-tree", "-r", "--no-renames", "--no-commit-id"]


def read(
    tree: Path, base: str, head: str, stored: Sequence[Patch] = (), owner: str = ""
) -> tuple[list[Patch], dict[str, File]]:
    """The patches, and the files that the commits add, by path.

    `git am` applies a patch without its added files, and knows no file names. Such a
    commit keeps its `Adds:` lines, and takes the name of the `stored` patch that has
    its subject. `owner` is the label of the overlay that the commits are for.
    """
    if git.text(tree, "rev-list", "--merges", f"{base}..{head}"):
        raise Failure(f"vllm/ has merge commits. Run `git -C vllm rebase {base[:12]}`.")
    patches: dict[str, Patch] = {}
    added: dict[str, File] = {}
    for commit in git.text(tree, "rev-list", "--reverse", f"{base}..{head}").split():
        patch = _patch(tree, base, commit, added, stored, owner)
        if patch.name in patches:
            raise Failure(
                f"Two commits would be {patch.name}. "
                f"Give one a `{state.NAME_FIELD}:` line of its own."
            )
        for other in patches.values():
            if twice := set(other.adds) & set(patch.adds):
                raise Failure(
                    f"{other.name} and {patch.name} would both add {min(twice)}. "
                    "Remove that `Adds:` line from the commit that lacks the file."
                )
        patches[patch.name] = patch
    return list(patches.values()), added


def check_syntax(tree: Path, base: str, head: str) -> None:
    """Raise `Failure` if the commits leave invalid Python or a conflict's marks."""
    changed = git.output(tree, *_DIFF, "--name-only", "-z", base, head)
    for path in changed.decode().split("\0")[:-1]:
        file = checkout.blob(tree, f"{head}:{path}")
        original = checkout.blob(tree, f"{base}:{path}")
        if problem := python_files.syntax_problem(path, file, original):
            raise Failure(
                f"The commits in vllm/ leave invalid Python:\n  {problem}\n"
                "Nothing was written. Correct the commit that broke it, and export "
                "again."
            )
        if (line := _conflict_line(file)) and not _conflict_line(original):
            raise Failure(
                f"The commits in vllm/ leave a conflict in {path}, line {line}. "
                "Nothing was written. Resolve it in that commit, and export again."
            )


def _conflict_line(file: File | None) -> int:
    """The number of the first line that git has marked, or 0."""
    found = file and re.search(rb"(?m)^(<{7}|>{7}) ", file.data)
    return found.string.count(b"\n", 0, found.start()) + 1 if found else 0


def _patch(
    tree: Path,
    base: str,
    commit: str,
    added: dict[str, File],
    stored: Sequence[Patch],
    owner: str,
) -> Patch:
    """The commit as a patch. The files that it adds whole go into `added`."""
    shown = git.output(tree, "show", "-s", "--format=%an <%ae>%x00%s%x00%b", commit)
    author, subject, body = shown.decode().split("\0")
    where = f"Commit {commit[:10]} ({subject})"
    if re.match("(fixup|squash|amend)! ", subject):
        raise Failure(
            f"{where} is not folded in yet. "
            f"Run `git -C vllm rebase -i --autosquash {base[:12]}`."
        )
    name = _name(subject, body, stored)
    if f"{state.NAME_FIELD}:" not in body:  # `git am` drops a tag such as [Bugfix].
        tagged = (p.subject for p in stored if p.subject.endswith(f"] {subject}"))
        subject = next(tagged, subject)
    author = "" if author == checkout.NO_AUTHOR else author
    message = Patch(name, author, subject, body, b"", owner)
    former = next((patch for patch in stored if patch.name == name), None)

    new = _new_files(tree, commit, where, () if owner else added)
    whole = {path: new[path] for path in new if _is_stored_whole(path, message, former)}
    for path in whole:
        if replace(message, body=f"Adds: {path}").adds != [path]:
            raise Failure(f"{where} adds {path!r}. Name it without space or comma.")
    added |= whole
    adds = sorted({*whole, *message.adds})
    diff = _diff(tree, commit, where, leaving_out=whole)
    if not diff and not (owner and adds):
        raise Failure(
            f"{where} edits no file of upstream's, and quilt refuses an empty diff. "
            "Fold it into the commit that uses its files, or drop it."
        )
    if diff and owner and name == series.LOOSE_FILES:
        raise Failure(f"{where} may only add files. Commit its edits on their own.")
    patch = replace(message, body=_body(body, adds), diff=diff)
    if Patch.parse(patch.name, patch.render()).diff != diff:
        raise Failure(
            f"{where} has a message line that starts like a diff (`---`, `diff -`, "
            "`Index:`). Indent that line."
        )
    return _as_written(tree, commit, patch, former) if owner and former else patch


def _new_files(
    tree: Path, commit: str, where: str, untouchable: Collection[str]
) -> dict[str, File]:
    """The files that the commit creates. Raises for a change that no patch can hold."""
    new = {}
    fields = git.output(tree, *_DIFF, "--raw", "-z", commit).decode().split("\0")
    for status, path in zip(fields[::2], fields[1::2], strict=False):
        _, mode, _, blob, kind = status.split()
        if path in untouchable:
            raise Failure(
                f"{where} changes {path}, which an earlier patch adds whole. "
                "Move that change into the commit that adds the file."
            )
        if mode not in ("100644", "100755", "000000"):
            raise Failure(f"{where} makes {path} a link. Commit a plain file instead.")
        if kind == "A":
            content = git.output(tree, "cat-file", "blob", blob)
            new[path] = File(content, executable=mode == "100755")
    return new


def _is_stored_whole(path: str, message: Patch, former: Patch | None) -> bool:
    """Whether a new file goes to `files/`, rather than into the diff.

    It stays where it was. A backport's are upstream's code, which we do not lint.
    """
    if former and path in former.adds + former.edits:
        return path in former.adds
    return not message.is_backport


def _diff(tree: Path, commit: str, where: str, leaving_out: Collection[str]) -> bytes:
    skipped = [f":(exclude,literal){path}" for path in leaving_out]
    diff = git.output(tree, *_DIFF, "--patch", "--unified=3", commit, "--", *skipped)
    if re.search(rb"(?m)^Binary files ", diff):
        raise Failure(f"{where} changes a binary file, which quilt cannot. Drop that.")
    # Blob ids would change whenever an earlier patch touches the same file.
    return re.sub(rb"(?m)^index [0-9a-f]+\.\.[0-9a-f]+.*\n", b"", diff)


def _as_written(tree: Path, commit: str, patch: Patch, former: Patch) -> Patch:
    """The patch, with all of a team's own file that is still true, or its header."""
    said = replace(
        former, body=_body(former.body, sorted(former.adds)), diff=patch.diff
    )
    # When a rebase goes on after a conflict, git takes `#` lines for comments.
    uncommented = git.output(tree, "stripspace", "-s", stdin=said.body.encode())
    if patch not in (said, replace(said, body=uncommented.decode().strip())):
        return patch
    before = checkout.files_at(tree, f"{commit}^", {*former.edits, *patch.edits})
    after = checkout.files_at(tree, commit, patch.edits)
    if exact_result(former, before) == {path: after.get(path) for path in patch.edits}:
        return former
    notes = re.split(rb"(?m)^(?:diff |--- |Index: )", former.diff)[0]
    notes = re.sub(rb"(?m)^ (.* \| .*|\d+ files? changed.*)\n", b"", notes)
    return replace(patch, header=former.header + notes)


def name_for(subject: str) -> str:
    """The file name of a new patch with that subject."""
    return "-".join(_words(subject)[:8] or ["change"]) + ".patch"


def _name(subject: str, body: str, stored: Sequence[Patch]) -> str:
    if stated := re.search(rf"(?m)^{state.NAME_FIELD}:[ \t]*(.*?)[ \t]*$", body):
        if stated[1] in [patch.name for patch in stored]:
            return stated[1]
        if not re.fullmatch(r"\w[\w.+-]*", stated[1]):
            raise Failure(f"{stated[0]!r} is no plain file name. Reword that commit.")
        return file_name(stated[1])
    words = _words(subject)
    known = (p.name for p in stored if words and _words(p.subject) == words)
    return next(known, name_for(subject))


def _words(subject: str) -> list[str]:
    """A subject's words, less tags such as [Bugfix], which `git am` drops."""
    return re.findall("[a-z0-9]+", re.sub(r"\[.*?\]", "", subject.lower()))


def _body(body: str, adds: list[str]) -> str:
    """The description without its name, and with true `Adds:` lines."""
    lines = (
        re.sub(rf"(?m)^({state.NAME_FIELD}|Adds):.*\n?", "", body).strip().split("\n")
    )
    later = [i for i, line in enumerate(lines) if line.startswith("Drop-When:")]
    at = later[0] if later else len(lines)
    lines[at:at] = [f"Adds: {path}" for path in adds]
    return "\n".join(lines).strip()
