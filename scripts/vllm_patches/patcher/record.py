"""RECORD, the list of files by which installers remove a package."""

import base64
import csv
import hashlib
import io

from .installed import Changes, File


def digest(data: bytes) -> str:
    """The hash, as RECORD writes it."""
    encoded = base64.urlsafe_b64encode(hashlib.sha256(data).digest())
    return "sha256=" + encoded.rstrip(b"=").decode()


def updated(record: bytes, old_info: str, info: str, changes: Changes) -> bytes:
    """The RECORD after these changes, and after the dist-info was renamed."""
    rows: dict[str, list[str]] = {}
    lines = io.StringIO(record.decode(errors="surrogateescape"), newline="")
    for path, *rest in filter(None, csv.reader(lines)):
        moved = path.startswith(f"{old_info}/")
        rows[info + path.removeprefix(old_info) if moved else path] = rest
    for path, file in changes.items():
        if not isinstance(file, File):
            rows.pop(path, None)
        elif path.endswith(".pyc"):  # Python may write it anew.
            rows[path] = ["", ""]
        else:
            rows[path] = [digest(file.data), str(len(file.data))]
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([p, *r] for p, r in rows.items())
    return out.getvalue().encode(errors="surrogateescape")
