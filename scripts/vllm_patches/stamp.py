"""The files that say what a wheel is: version, metadata and notice."""

import re
import textwrap

from .apply import Applied
from .errors import Failure
from .pin import Release
from .source import File

VERSION_FILE = "vllm/_version.py"


def version_file(original: File, release: Release, version: str) -> File:
    """Only the string changes, as programs unpack `__version_tuple__` into three."""
    pattern = rf"(?m)^(__version__ = .*?['\"]){re.escape(release.version)}"
    text, count = re.subn(pattern, rf"\g<1>{version}", original.data.decode())
    if count != 1:
        raise Failure(
            f"{VERSION_FILE} does not state {release.version}. "
            "Check that the pin names that release's files."
        )
    return File(text.encode())


def metadata(original: bytes, version: str) -> File:
    head, gap, description = original.decode().partition("\n\n")
    head = re.sub(r"(?m)^Version: .*", f"Version: {version}", head, count=1)
    head = re.sub(
        r"(?m)^License-File: .*", r"\g<0>\nLicense-File: NOTICE", head, count=1
    )
    return File((head + gap + description).encode())


def notice(release: Release, version: str, origin: str, applied: Applied) -> File:
    intro = (
        f"vllm {version} is a modified version of vLLM {release.version}, copyright "
        "the contributors to the vLLM project, under the Apache License 2.0 (see "
        "LICENSE). The vLLM project neither made nor endorses the modifications."
    )
    lines = [textwrap.fill(intro, 79), "", origin, ""]
    lines.append(f"{VERSION_FILE} and the metadata state the new version. Patches:")
    for patch, step in applied.steps:
        lines += ["", f"{patch.name}: {patch.subject}"]
        for path, file in sorted(step.items()):
            verb = "adds" if path in patch.adds else "changes" if file else "removes"
            lines.append(f"  {verb} {path}")
    return File("\n".join([*lines, ""]).encode())
