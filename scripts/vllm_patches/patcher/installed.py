"""An installed vLLM: where it is, and its files as they would be after changes."""

import email
import glob
import stat
import sys
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from ..host.errors import Failure

INIT = "vllm/__init__.py"


@dataclass(frozen=True)
class File:
    data: bytes
    mode: int
    mtime_ns: int | None = None
    """None for the time at which it is written."""
    link: str | None = None
    """If it is a symlink, its target. The rest then describes that."""


@dataclass(frozen=True)
class Folder:
    mode: int


# By their paths below site-packages. None for what is removed.
Changes = dict[str, File | Folder | None]


@dataclass(frozen=True)
class Installed:
    site: Path
    info: str
    """The name of its dist-info folder."""
    pending: Changes = field(default_factory=dict)
    """What differs from the disk, until `transaction.commit` writes it."""

    def read(self, path: str) -> File | Folder | None:
        return self.pending[path] if path in self.pending else read(self.site / path)

    def file(self, path: str) -> File:
        """As `read`. Raises `Failure` if that is no file."""
        if not isinstance(found := self.read(path), File):
            raise Failure(f"{self.site / path} is missing. Reinstall vLLM.")
        return found

    @property
    def version(self) -> str:
        metadata = email.message_from_bytes(self.file(f"{self.info}/METADATA").data)
        return str(metadata["Version"]).strip()

    def below(self, folder: str) -> list[str]:
        """The folder, and all that it holds."""
        return self._matching(f"{glob.escape(folder)}/**", f"{folder}/")

    def bytecode(self, path: str) -> list[str]:
        """The files in which any Python has cached that source file."""
        if not path.endswith(".py"):
            return []
        start = cache_of(path, "").removesuffix(".pyc")
        return self._matching(f"{glob.escape(start)}*.pyc", start)

    def changed(self, changes: Changes) -> "Installed":
        """The copy with these changes too."""
        return replace(self, pending=self.pending | changes)

    def with_info(self, info: str) -> "Installed":
        """The copy with its dist-info under that name, where installers read versions.

        It moves file by file, as a container cannot rename a folder of its image.
        """
        old = {path: self.read(path) for path in self.below(self.info)}
        new = {info + path.removeprefix(self.info): old[path] for path in old}
        return replace(self.changed(dict.fromkeys(old) | new), info=info)

    def _matching(self, pattern: str, start: str) -> list[str]:
        """The paths on the disk that match, and the pending ones with that start."""
        on_disk = glob.glob(
            pattern, root_dir=self.site, recursive=True, include_hidden=True
        )
        paths = {path.rstrip("/") for path in on_disk}
        paths.update(path for path in self.pending if f"{path}/".startswith(start))
        return sorted(path for path in paths if self.pending.get(path, True))


def cache_of(path: str, tag: str) -> str:
    """Where the Python with that cache tag keeps a source file's bytecode."""
    source = PurePosixPath(path)
    return f"{source.parent}/__pycache__/{source.stem}.{tag}.pyc"


def read(path: Path) -> File | Folder | None:
    """What is on the disk at that path."""
    link = str(path.readlink()) if path.is_symlink() else None
    if path.is_file():
        status = path.stat()
        mode = stat.S_IMODE(status.st_mode)
        return File(path.read_bytes(), mode, status.st_mtime_ns, link)
    if link:
        return File(b"", 0o644, link=link)
    return Folder(stat.S_IMODE(path.stat().st_mode)) if path.is_dir() else None


def find_site() -> Path:
    """The folder from which this Python would import vLLM. It does not import it."""
    spec = find_spec("vllm")
    if not spec or not (spec.origin or "").endswith(INIT):
        raise Failure(
            f"{sys.executable} has no vLLM. Install it, or run this file with the "
            "Python that has it."
        )
    return Path(str(spec.origin)).parents[1]


def at(site: Path) -> Installed:
    """The vLLM in that folder. Raises `Failure` unless an installer put it there."""
    infos = sorted(path.name for path in site.glob("vllm-[0-9]*.dist-info"))
    infos = infos or _renamed_builds(site)
    if not infos:
        raise Failure(
            f"{site / 'vllm'} has no dist-info folder beside it, so it is a source "
            "checkout or an editable install. Install vLLM from a wheel, or take the "
            "patches as commits with `make tree`."
        )
    if infos[1:]:
        raise Failure(
            f"{site} has {' and '.join(infos)}, so it is unclear which vLLM this is. "
            "Uninstall vLLM until none is left, and install it again."
        )
    if not (site / infos[0] / "RECORD").is_file():
        raise Failure(
            f"{site / infos[0]} has no RECORD, so another package manager owns these "
            "files. Install vLLM with pip or uv."
        )
    return Installed(site, infos[0])


def _renamed_builds(site: Path) -> list[str]:
    """The dist-info folders of builds such as `vllm-tpu`, and not those of plugins."""
    return sorted(
        path.parent.name
        for path in site.glob("*.dist-info/RECORD")
        if f"\n{INIT},".encode() in b"\n" + path.read_bytes()
    )
