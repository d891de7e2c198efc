"""`make wheel`: a base wheel plus the series' changes to the Python package.

The base is the official wheel for CUDA, and a cached build for the CPU.
"""

import platform
import zipfile
from pathlib import Path

from . import cpu_build, download, files, reach, repack, series, stamp
from .apply import apply
from .errors import Failure
from .pin import Release

DEVICES = ("cuda", "cpu")


def build(
    release: Release, device: str, out: Path, *, arch: str = "", stock: bool = False
) -> Path:
    if device not in DEVICES:
        raise Failure(f"Unknown device {device!r}. Choose from: {', '.join(DEVICES)}.")
    host = platform.machine().replace("arm64", "aarch64")
    if device == "cpu" and arch not in ("", host):
        raise Failure(f"The CPU wheel is compiled for this {host} host. Omit ARCH.")

    version = release.version + ("+stock" if stock else f"+patched.{release.revision}")
    if device == "cpu":
        version += ".cpu"  # vLLM selects the CPU platform by this

    with files.exclusive(f"vllm-{version}"):
        patches = series.load(release)
        if stock:
            patches = [patch for patch in patches if patch.name == series.CPU_PATCH]
        if device == "cuda":
            official = release.wheel_for(arch or host)
            reach.check_repackable(patches)
        applied = apply(release, patches, also_read=[stamp.VERSION_FILE])

        if device == "cuda":
            base = download.fetch(official)
            origin = f"Repacked from {official.file}\nSHA-256 {official.sha256}"
        else:
            base = cpu_build.base_wheel(release, reach.build_changes(applied))
            origin = f"Built from {release.sdist.file}\nSHA-256 {release.sdist.sha256}"
        with zipfile.ZipFile(base) as archive:
            if device == "cuda":
                reach.check_same_originals(applied, archive)
            metadata = archive.read(f"{repack.dist_info(archive)}/METADATA")

        info = f"vllm-{version}.dist-info"
        changes = reach.package_changes(applied)
        unstamped = (
            changes.get(stamp.VERSION_FILE) or applied.originals[stamp.VERSION_FILE]
        )
        changes |= {
            stamp.VERSION_FILE: stamp.version_file(unstamped, release, version),
            f"{info}/METADATA": stamp.metadata(metadata, version),
            f"{info}/licenses/NOTICE": stamp.notice(release, version, origin, applied),
        }
        tags = base.name.split("-", 2)[2]
        target = out / f"vllm-{version}-{tags}"
        for leftover in out.glob(f".{target.name}.*.partial"):  # of a killed build
            leftover.unlink()
        with files.replacing(target) as partial:
            repack.repack(base, partial, changes, info)
    return target
