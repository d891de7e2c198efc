"""One patch: a mail that `git am` and quilt both read."""

import codecs
import dataclasses
import re
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from ..host import git, paths
from ..host.errors import Failure

FIELDS = (
    r"(Upstream-Status|Bug|Duplicates|Test|Needs|Replaces|Goes-With|Adds|Drop-When"
    r"|Patch-Name):"
)
"""Matches the start of a line that the tooling reads."""
_NAMING_A_FILE = (b"diff ", b"--- ", b"+++ ", b"Adds:")
_COLOUR = rb"\x1b\[[0-9;]*m"
_WIDE = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def file_name(typed: str) -> str:
    """The patch that a user means by a name, with or without folder and suffix."""
    name = Path(typed).name
    return name if name.endswith((".patch", ".diff")) else f"{name}.patch"


def as_on_unix(data: bytes) -> bytes:
    """A patch's bytes before git coloured them, or a program on Windows saved them."""
    if data.startswith(_WIDE):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    if re.search(rb"(?m)^%b(diff|---) " % _COLOUR, data):
        data = re.sub(_COLOUR, b"", data)
    data = data.lstrip()
    # CRLF in the header means that an editor converted the whole file.
    # CRLF in the diff alone belongs to the patched file.
    if data.partition(b"\n")[0].endswith(b"\r"):
        data = data.replace(b"\r\n", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"


@dataclass(frozen=True)
class Patch:
    name: str
    author: str
    subject: str
    body: str
    diff: bytes
    owner: str = ""
    """The label of the overlay that it belongs to. Empty for one of ours."""
    header: bytes = dataclasses.field(default=b"", compare=False)
    """All that its file has before the diff, as it was written."""
    file: Path | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def read(cls, file: Path) -> "Patch":
        """As `parse`, from a file."""
        return replace(cls.parse(file.name, file.read_bytes()), file=file)

    @classmethod
    def parse(cls, name: str, data: bytes) -> "Patch":
        """The patch in a file's bytes, as any editor saved it. Raises if none is."""
        data = as_on_unix(data)
        # Without a mail's header, git would take a line such as `Origin: x` for one.
        is_mail = re.search(rb"(?im)^(From|Subject):", data.partition(b"\n\n")[0])
        mail = data if is_mail else b"Subject: \n\n" + data
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            done = git.run(scratch, "mailinfo", "-k", "body", "diff", stdin=mail)
            if done.returncode or b"\0" in data:
                raise Failure(f"{name} is not a patch. Save it as UTF-8 text.")
            body = (scratch / "body").read_text(errors="replace").strip()
            diff = (scratch / "diff").read_bytes().removeprefix(b"---\n")
        shown = done.stdout.decode(errors="replace")
        info = dict(re.findall(r"(?m)^(\w+): (.*)", shown))
        author = f"{info['Author']} <{info['Email']}>" if "Email" in info else ""
        header = data.removesuffix(diff) if data.endswith(diff) else b""
        return cls(name, author, info.get("Subject", ""), body, diff, header=header)

    def render(self) -> bytes:
        """The bytes of the patch's file, as `make export` writes them."""
        author = f"From: {self.author}\n" if self.author else ""
        head = f"{author}Subject: {self.subject}\n\n{self.body}\n---\n"
        return head.encode() + self.diff

    def with_plain_subject(self, default: str) -> "Patch":
        """The patch with a subject, and without the `[PATCH 1/2]` of a mail.

        One that has none takes the first line of its description, or else `default`.
        """
        if self.subject:
            return replace(self, subject=re.sub(r"^\[PATCH.*?\] *", "", self.subject))
        first, _, rest = self.body.removeprefix("Description:").partition("\n")
        if not first.strip() or re.match(FIELDS, first):
            return replace(self, subject=default)
        return replace(self, subject=first.strip(), body=rest.strip())

    @property
    def title(self) -> str:
        """Its name in messages, which tells an overlay's patch from ours."""
        return f"{self.owner}/{self.name}" if self.owner else self.name

    def where(self, path: str) -> str:
        """Its file, with the line at which its diff comes to `path`."""
        if self.file is None:
            return self.title
        lines = as_on_unix(self.file.read_bytes()).split(b"\n")
        for number, line in enumerate(lines, 1):
            if line.startswith(_NAMING_A_FILE) and path.encode() in line:
                return f"{paths.shown(self.file)}, line {number}"
        return paths.shown(self.file)

    @property
    def is_backport(self) -> bool:
        return any(s.startswith("Backport") for s in self.field("Upstream-Status"))

    @property
    def is_inappropriate(self) -> bool:
        """Whether its status says that it is not for upstream."""
        return any(s.startswith("Inappropriate") for s in self.field("Upstream-Status"))

    def field(self, key: str) -> list[str]:
        """The values of all `Key: value` lines of the description."""
        return re.findall(rf"(?m)^{key}:[ \t]*(.*?)[ \t]*$", self.body)

    @property
    def replaces(self) -> list[str]:
        """The file names of the former patches that were merged into this one."""
        return self.field("Replaces")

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
        if not self.edits:
            return 0, 0
        with tempfile.TemporaryDirectory() as folder:
            rows = git.output(Path(folder), "apply", "--numstat", stdin=self.diff)
        counts = re.findall(rb"(?m)^(\d+)\t(\d+)", rows)
        return sum(int(a) for a, _ in counts), sum(int(b) for _, b in counts)

    @cached_property
    def adds(self) -> list[str]:
        """The files that come whole from a `files/` folder."""
        listed = " ".join(self.field("Adds"))
        # A team's tuned kernel settings have names such as `E=8,N=1792.json`.
        between = r"[\s,]+(?=[\w.-]+/)" if self.owner else r"[\s,]+"
        return self._inside_tree(list(filter(None, re.split(between, listed))))

    @cached_property
    def edits(self) -> list[str]:
        """The files that the diff touches. Reversed, it gives a rename's source."""
        if not self.diff.strip():
            return []
        touched: set[str] = set()
        with tempfile.TemporaryDirectory() as folder:
            for direction in ([], ["--reverse"]):
                args = ["apply", "--numstat", "-z", *direction]
                done = git.run(Path(folder), *args, stdin=self.diff)
                if done.returncode:
                    cause = done.stderr.decode().strip().removeprefix("error: ")
                    raise Failure(
                        f"{self.title} is damaged: {cause} (counted in its diff). "
                        "Restore it, and edit patches with `make tree`."
                    )
                rows = done.stdout.decode().split("\0")[:-1]
                touched.update(row.split("\t", 2)[2] for row in rows)
        return self._inside_tree(sorted(touched))

    def _inside_tree(self, named: list[str]) -> list[str]:
        for path in named:
            if path.startswith("/") or ".." in PurePosixPath(path).parts:
                raise Failure(
                    f"{self.title} names {path}. Paths must lie in upstream's tree."
                )
        return named
