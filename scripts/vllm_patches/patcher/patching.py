"""Works out what a series makes of an unpatched copy. It writes nothing."""

import marshal
import sys
import warnings
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, source_hash
from types import CodeType

from ..host.errors import Failure, indented
from . import hunks, packages, record, state, versions
from .bundle import Bundle, Change
from .hunks import Mismatch
from .installed import INIT, Changes, File, Folder, Installed, cache_of

# PEP 552: bytecode that Python checks against its source's hash, and not its time.
_CHECKED_BY_HASH = MAGIC_NUMBER + (0b11).to_bytes(4, "little")


def patched(original: Installed, bundle: Bundle, dev_build: bool) -> Installed:
    """The patched copy. Raises `Failure` with all that stands in its way."""
    version = versions.patched(original.version, bundle.series, dev_build)
    usual = original.file(INIT).mode & 0o666
    tag = str(sys.implementation.cache_tag)
    # As the installer chose: a container may be unable to write bytecode later.
    compiles = cache_of(INIT, tag) in original.bytecode(INIT)
    changes: Changes = {}
    conflicts = []
    for path in dict.fromkeys([*bundle.changes, bundle.version_file]):
        try:
            changes[path] = file = _file(original, bundle, path, version, usual)
            changes |= dict.fromkeys(original.bytecode(path))
            if file and path.endswith(".py"):
                code = _compiled(file, str(original.site / path))
                if compiles:
                    cached = _CHECKED_BY_HASH + source_hash(file.data)
                    cached += marshal.dumps(code)
                    changes[cache_of(path, tag)] = File(cached, usual)
        except Mismatch as cause:
            change = bundle.changes.get(path)
            whose = f" ({', '.join(change.patches)})" if change else ""
            conflicts.append(f"{path}: {cause}{whose}")
    _refuse(original, packages.problems(bundle.needs), conflicts)

    info = f"{original.info.partition('-')[0]}-{version}.dist-info"
    old = original.file(f"{original.info}/METADATA")
    metadata = versions.in_metadata(old.data, version, bundle.requirements)
    changes[f"{info}/METADATA"] = File(metadata, old.mode)
    changes[f"{info}/{state.FOLDER}/NOTICE"] = File(bundle.notice, old.mode)
    return state.recorded(original, info, changes, bundle.series)


def _file(
    original: Installed, bundle: Bundle, path: str, version: str, usual_mode: int
) -> File | None:
    """The patched file, or None if it is removed. Raises `Mismatch`."""
    old, change = original.read(path), bundle.changes.get(path)
    if isinstance(old, Folder):
        raise Mismatch("it is a folder")
    if path in bundle.added:
        data, mode = bundle.added[path], usual_mode
        if old and old.data != data:
            raise Mismatch("the patches add it, and another file is there")
    elif change and change.removes:
        if old and record.digest(old.data) != change.removes:
            raise Mismatch("the patches remove it, and it differs")
        return None
    elif old:
        data, mode = old.data, old.mode
        if path == bundle.version_file:  # A vendor's label is no conflict.
            data = versions.in_source(data, bundle.series.release)
        data = _edited(data, change) if change else data
    else:
        raise Mismatch("it is missing")
    if path == bundle.version_file:
        data = versions.in_source(data, version)
    if change and change.executable is not None:
        mode = mode | (mode & 0o444) >> 2 if change.executable else mode & 0o666
    return File(data, mode)


def _edited(data: bytes, change: Change) -> bytes:
    try:
        return hunks.apply(change.hunks, data)
    except Mismatch:
        if change.hunks_on_cpu:
            with suppress(Mismatch):
                return hunks.apply(change.hunks_on_cpu, data)
        raise


def _compiled(file: File, name: str) -> CodeType:
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(file.data, name, "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError) as error:
        raise Mismatch(f"patched, it would be invalid Python: {error}") from None


def _refuse(original: Installed, unmet: str, conflicts: list[str]) -> None:
    if conflicts:
        unmet += (
            f"These files in {original.site} are not upstream's where it matters:\n"
            + indented(conflicts)
            + "Restore upstream's code there, or leave those patches out with an "
            "overlay's `without`.\n"
        )
    if unmet:
        raise Failure(f"{unmet}Nothing was changed.")
