"""The files that say what a wheel is: version, metadata and notice."""

import email
import re
import textwrap
import zipfile

from ..host.errors import Failure
from ..series import whole
from ..series.apply import Applied
from ..series.pin import Release
from ..series.sdist import File
from . import dependencies
from .repack import dist_info, dist_info_for


def stamps(
    release: Release,
    device: str,
    version: str,
    origin: str,
    applied: Applied,
    base: zipfile.ZipFile,
) -> dict[str, File]:
    """The version file, the metadata and the notice, by their paths in the wheel."""
    old_info, info = dist_info(base), dist_info_for(version)
    patched = applied.originals | {p: f for p, f in applied.changes.items() if f}
    if release.version_file not in patched:
        raise Failure(
            f"The sdist has no {release.version_file}. Set version_file in the pin."
        )
    original = base.read(f"{old_info}/METADATA")
    upstream = email.message_from_bytes(original).get_all("Requires-Dist", [])
    required = dependencies.of_wheel(upstream, release, device, applied)
    licenses = "licenses/" if f"{old_info}/licenses/LICENSE" in base.namelist() else ""
    return {
        release.version_file: _version_file(
            patched[release.version_file], release, version
        ),
        f"{info}/METADATA": _metadata(original, version, upstream, required),
        f"{info}/{licenses}NOTICE": notice(release, version, origin, applied),
    }


def requirements(metadata: bytes) -> list[str]:
    """What a wheel with that METADATA needs, less its extras."""
    requires = email.message_from_bytes(metadata).get_all("Requires-Dist", [])
    return [line for line in requires if "extra ==" not in line]


def _version_file(original: File, release: Release, version: str) -> File:
    """The file with our version. Its tuple stays, as programs unpack it into three."""
    pattern = rf"(?m)^(__version__ = .*?['\"]){re.escape(release.version)}"
    text, count = re.subn(pattern, rf"\g<1>{version}", original.data.decode())
    if count != 1:
        raise Failure(
            f"{release.version_file} does not state {release.version}. "
            "Check that the pin names that release's files."
        )
    return File(text.encode())


def _metadata(
    original: bytes, version: str, upstream: list[str], required: list[str]
) -> File:
    """Upstream's METADATA, with our version, notice and requirements."""
    head, gap, description = original.decode().partition("\n\n")
    head = re.sub(r"(?m)^Version: .*", f"Version: {version}", head, count=1)
    head = re.sub(
        r"(?m)^License-File: .*", r"\g<0>\nLicense-File: NOTICE", head, count=1
    )
    if required != upstream:
        head = re.sub(r"\nRequires-Dist: .*", "", head)
        head += "".join(f"\nRequires-Dist: {line}" for line in required)
    return File((head + gap + description).encode())


def notice(release: Release, version: str, origin: str, applied: Applied) -> File:
    """The statement of changes that upstream's licence asks for."""
    intro = (
        f"vllm {version} is a modified version of vLLM {release.version}, copyright "
        "the contributors to the vLLM project, under the Apache License 2.0 (see "
        "LICENSE). The vLLM project neither made nor endorses the modifications."
    )
    lines = [textwrap.fill(intro, 79), "", origin, ""]
    if overlay := release.overlay:
        lines.append(
            f"This is {overlay.label}'s build: revision {overlay.revision} of its own "
            f"changes, on {release.ours.title}."
        )
        lines += [f"  leaves out {name}" for name in whole.left_out(release)]
        lines += [*(f"  requires {each}" for each in overlay.requires), ""]
    lines.append(
        f"{release.version_file} and the metadata state the new version. Patches:"
    )
    for patch, step in applied.steps:
        lines += ["", f"{patch.title}: {patch.subject}"]
        for path, file in sorted(step.items()):
            verb = "adds" if path in patch.adds else "changes" if file else "removes"
            lines.append(f"  {verb} {path}")
    return File("\n".join([*lines, ""]).encode())
