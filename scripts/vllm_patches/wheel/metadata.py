"""The files that say what a wheel is: version, metadata and notice."""

import re
import textwrap
import zipfile

from packaging.requirements import InvalidRequirement, Requirement

from ..host.errors import Failure
from ..series.apply import Applied
from ..series.pin import Release
from ..series.sdist import File
from .repack import dist_info


def stamps(
    release: Release, version: str, origin: str, applied: Applied, base: zipfile.ZipFile
) -> dict[str, File]:
    """The version file, the metadata and the notice, by their paths in the wheel."""
    old_info, info = dist_info(base), f"vllm-{version}.dist-info"
    patched = applied.originals | {p: f for p, f in applied.changes.items() if f}
    if release.version_file not in patched:
        raise Failure(
            f"The sdist has no {release.version_file}. Set version_file in the pin."
        )
    requirements = patched.get(release.requirements_file or "")
    licenses = "licenses/" if f"{old_info}/licenses/LICENSE" in base.namelist() else ""
    return {
        release.version_file: _version_file(
            patched[release.version_file], release, version
        ),
        f"{info}/METADATA": _metadata(
            base.read(f"{old_info}/METADATA"), version, requirements
        ),
        f"{info}/{licenses}NOTICE": _notice(release, version, origin, applied),
    }


def _version_file(original: File, release: Release, version: str) -> File:
    """Only the string changes, as programs unpack `__version_tuple__` into three."""
    pattern = rf"(?m)^(__version__ = .*?['\"]){re.escape(release.version)}"
    text, count = re.subn(pattern, rf"\g<1>{version}", original.data.decode())
    if count != 1:
        raise Failure(
            f"{release.version_file} does not state {release.version}. "
            "Check that the pin names that release's files."
        )
    return File(text.encode())


def _metadata(original: bytes, version: str, requirements: File | None) -> File:
    head, gap, description = original.decode().partition("\n\n")
    head = re.sub(r"(?m)^Version: .*", f"Version: {version}", head, count=1)
    head = re.sub(
        r"(?m)^License-File: .*", r"\g<0>\nLicense-File: NOTICE", head, count=1
    )
    if requirements:
        lines = (
            line.partition("#")[0] for line in requirements.data.decode().split("\n")
        )
        head = re.sub(r"\nRequires-Dist: .*", "", head)
        head += "".join(f"\nRequires-Dist: {_checked(r)}" for r in lines if r.strip())
    return File((head + gap + description).encode())


def _checked(line: str) -> Requirement:
    try:
        return Requirement(line.strip())
    except InvalidRequirement:
        raise Failure(
            f"The series makes {line.strip()!r} a dependency. Correct it."
        ) from None


def _notice(release: Release, version: str, origin: str, applied: Applied) -> File:
    intro = (
        f"vllm {version} is a modified version of vLLM {release.version}, copyright "
        "the contributors to the vLLM project, under the Apache License 2.0 (see "
        "LICENSE). The vLLM project neither made nor endorses the modifications."
    )
    lines = [textwrap.fill(intro, 79), "", origin, ""]
    lines.append(
        f"{release.version_file} and the metadata state the new version. Patches:"
    )
    for patch, step in applied.steps:
        lines += ["", f"{patch.name}: {patch.subject}"]
        for path, file in sorted(step.items()):
            verb = "adds" if path in patch.adds else "changes" if file else "removes"
            lines.append(f"  {verb} {path}")
    return File("\n".join([*lines, ""]).encode())
