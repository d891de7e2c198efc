"""One patch: a mail that `git am` and quilt both read."""

import codecs
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from ..host import git
from ..host.errors import Failure


@dataclass(frozen=True)
class Patch:
    name: str
    author: str
    subject: str
    body: str
    diff: bytes

    @classmethod
    def parse(cls, name: str, data: bytes) -> "Patch":
        """The patch in a file's bytes, as any editor saved it. Raises if none is."""
        data = data.removeprefix(codecs.BOM_UTF8).lstrip()
        # CRLF in the header means that an editor converted the whole file.
        # CRLF in the diff alone belongs to the patched file.
        if data.partition(b"\n")[0].endswith(b"\r"):
            data = data.replace(b"\r\n", b"\n")
        if not data.endswith(b"\n"):
            data += b"\n"
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            done = git.run(scratch, "mailinfo", "-k", "body", "diff", stdin=data)
            if done.returncode or b"\0" in data:
                raise Failure(f"{name} is not a patch. Save it as UTF-8 text.")
            body = (scratch / "body").read_text(errors="replace").strip()
            diff = (scratch / "diff").read_bytes().removeprefix(b"---\n")
        info = dict(re.findall(r"(?m)^(\w+): (.*)", done.stdout.decode()))
        author = f"{info['Author']} <{info['Email']}>" if "Email" in info else ""
        return cls(name, author, info.get("Subject", ""), body, diff)

    def render(self) -> bytes:
        """The bytes of the patch's file, as `make export` writes them."""
        head = f"From: {self.author}\nSubject: {self.subject}\n\n{self.body}\n---\n"
        return head.encode() + self.diff

    def field(self, key: str) -> list[str]:
        """The values of all `Key: value` lines of the description."""
        return re.findall(rf"(?m)^{key}:[ \t]*(.*?)[ \t]*$", self.body)

    @property
    def tests(self) -> list[str]:
        """What proves it, as pytest takes them: a file, or `file::test`."""
        return [test for test in self.field("Test") if test]

    @property
    def test_files(self) -> list[str]:
        return list(dict.fromkeys(test.partition("::")[0] for test in self.tests))

    @cached_property
    def line_counts(self) -> tuple[int, int]:
        """The lines that the diff adds and removes."""
        with tempfile.TemporaryDirectory() as folder:
            rows = git.output(Path(folder), "apply", "--numstat", stdin=self.diff)
        counts = re.findall(rb"(?m)^(\d+)\t(\d+)", rows)
        return sum(int(a) for a, _ in counts), sum(int(b) for _, b in counts)

    @cached_property
    def adds(self) -> list[str]:
        """The files that come whole from a `files/` folder."""
        values = " ".join(self.field("Adds")).replace(",", " ")
        return self._inside_tree(values.split())

    @cached_property
    def edits(self) -> list[str]:
        """The files that the diff touches. Reversed, it gives a rename's source."""
        if not self.diff.strip():
            return []
        paths: set[str] = set()
        with tempfile.TemporaryDirectory() as folder:
            for direction in ([], ["--reverse"]):
                args = ["apply", "--numstat", "-z", *direction]
                done = git.run(Path(folder), *args, stdin=self.diff)
                if done.returncode:
                    cause = done.stderr.decode().strip().removeprefix("error: ")
                    raise Failure(
                        f"{self.name} is damaged: {cause} (counted in its diff). "
                        "Restore it, and edit patches with `make tree`."
                    )
                rows = done.stdout.decode().split("\0")[:-1]
                paths.update(row.split("\t", 2)[2] for row in rows)
        return self._inside_tree(sorted(paths))

    def _inside_tree(self, paths: list[str]) -> list[str]:
        for path in paths:
            if path.startswith("/") or ".." in PurePosixPath(path).parts:
                raise Failure(
                    f"{self.name} names {path}. Paths must lie in upstream's tree."
                )
        return paths
