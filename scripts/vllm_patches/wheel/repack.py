"""Copies a wheel with some members changed, without recompressing the others."""

import base64
import csv
import hashlib
import io
import stat
import struct
import zipfile
from pathlib import Path
from typing import IO

from ..series.sdist import Changes, File, is_executable

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of name and extra field


def dist_info(wheel: zipfile.ZipFile) -> str:
    """The name of the wheel's dist-info folder."""
    tops = {name.partition("/")[0] for name in wheel.namelist()}
    (name,) = (top for top in tops if top.endswith(".dist-info"))
    return name


def dist_info_for(version: str) -> str:
    """The name of the dist-info folder in a wheel of that version."""
    return f"vllm-{version}.dist-info"


def repack(base: Path, target: Path, changes: Changes, new_info: str) -> None:
    """Write `base` with `changes` to `target`, its dist-info renamed to `new_info`.

    The bytes depend on the arguments alone: dates and modes are fixed, and changed
    members are stored, since zlib builds differ in how they compress.
    """
    with (
        zipfile.ZipFile(base) as old,
        base.open("rb") as raw,
        zipfile.ZipFile(target, "w") as new,
    ):
        old_info = dist_info(old)
        old_record = old.read(f"{old_info}/RECORD").decode().splitlines()
        hashes = {row[0]: row[1:] for row in csv.reader(old_record) if row}
        record_name = f"{new_info}/RECORD"
        members: dict[str, zipfile.ZipInfo | File | None] = {
            member.filename.replace(f"{old_info}/", f"{new_info}/", 1): member
            for member in old.infolist()
            if not member.is_dir()
        }
        members |= changes | {record_name: None}

        record = io.StringIO()
        rows = csv.writer(record, lineterminator="\n")
        for name in sorted(members, key=lambda name: (name.startswith(new_info), name)):
            member = members[name]
            if isinstance(member, File):
                new.writestr(entry_for(name, member.executable), member.data)
                digest = record_hash(io.BytesIO(member.data))
                rows.writerow([name, digest, len(member.data)])
            elif member is not None:
                _copy_compressed(member, raw, name, new)
                rows.writerow([name, *hashes[member.filename]])
        rows.writerow([record_name, "", ""])
        new.writestr(entry_for(record_name, False), record.getvalue())


def record_hash(file: IO[bytes]) -> str:
    """The file's hash, as RECORD writes it."""
    digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    encoded = base64.urlsafe_b64encode(digest.digest())
    return "sha256=" + encoded.rstrip(b"=").decode()


def entry_for(name: str, executable: bool) -> zipfile.ZipInfo:
    """A member's header, with a fixed date and mode."""
    entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    entry.create_system = 3  # Unix, so that the mode counts
    entry.external_attr = (stat.S_IFREG | (0o755 if executable else 0o644)) << 16
    return entry


def _copy_compressed(
    member: zipfile.ZipInfo, raw: IO[bytes], name: str, new: zipfile.ZipFile
) -> None:
    """Append a member to `new` without recompressing it, which zipfile cannot do."""
    assert new.fp is not None
    entry = entry_for(name, is_executable(member))
    entry.compress_type = member.compress_type
    entry.CRC = member.CRC
    entry.compress_size = member.compress_size
    entry.file_size = member.file_size
    entry.header_offset = new.fp.tell()
    new.fp.write(entry.FileHeader())

    raw.seek(member.header_offset)
    raw.seek(sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
    for left in range(member.compress_size, 0, -(1 << 20)):
        new.fp.write(raw.read(min(left, 1 << 20)))
    new.filelist.append(entry)
    new.NameToInfo[name] = entry
    new.start_dir = new.fp.tell()
