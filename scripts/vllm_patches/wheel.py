"""`make wheel`: a base wheel plus the series' changes to the Python package.

The base is the official wheel, or a cached build where a release has CPU kernels.
"""

import platform
import zipfile
from pathlib import Path

from . import cpu_build, download, files, reach, repack, series, stamp
from .apply import apply
from .errors import Failure
from .patch import Patch
from .pin import Release

DEVICES = ("cuda", "cpu")


def build(
    release: Release,
    device: str,
    out: Path,
    *,
    arch: str = "",
    stock: bool = False,
    patches: list[Patch] | None = None,
) -> Path:
    """`patches` stand in for the series, to test a part of it."""
    if device not in DEVICES:
        raise Failure(f"Unknown device {device!r}. Choose from: {', '.join(DEVICES)}.")
    host = platform.machine().replace("arm64", "aarch64")
    if device == "cpu" and arch not in ("", host):
        raise Failure(f"The CPU wheel is compiled for this {host} host. Omit ARCH.")

    version = release.version + ("+stock" if stock else f"+patched.{release.revision}")
    if device == "cpu":
        version += ".cpu"  # vLLM selects the CPU platform by this

    with files.exclusive(f"vllm-{version}"):
        if patches is None:
            patches = series.load(release)
        if stock:
            patches = [patch for patch in patches if patch.name == series.CPU_PATCH]
        repacked = device == "cuda" or not release.compile_cpu
        if repacked:
            official = release.wheel_for(arch or host)
            reach.check_repackable(release, patches)
        needed = filter(None, [release.version_file, release.requirements_file])
        applied = apply(release, patches, also_read=list(needed))

        if repacked:
            base = download.fetch(official)
            origin = f"Repacked from {official.file}\nSHA-256 {official.sha256}"
        else:
            base = cpu_build.base_wheel(release, reach.build_changes(applied))
            origin = f"Built from {release.sdist.file}\nSHA-256 {release.sdist.sha256}"
        info = f"vllm-{version}.dist-info"
        changes = reach.package_changes(applied)
        with zipfile.ZipFile(base) as archive:
            if repacked:
                reach.check_same_originals(applied, archive)
            if repacked and device == "cpu":
                changes |= {n: None for n in archive.namelist() if n.endswith(".so")}
                origin += "\nIts CUDA kernels are left out."
            changes |= stamp.stamps(release, version, origin, applied, archive)
        tags = base.name.split("-", 2)[2]
        target = out / f"vllm-{version}-{tags}"
        for leftover in out.glob(f".{target.name}.*.partial"):  # of a killed build
            leftover.unlink()
        with files.replacing(target) as partial:
            repack.repack(base, partial, changes, info)
    return target
