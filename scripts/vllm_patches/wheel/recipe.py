"""`make wheel`: a base wheel plus the series' changes to the Python package.

The base is the official wheel, or a cached build where a release has CPU kernels.
"""

import platform
import zipfile
from dataclasses import dataclass
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure
from ..series import download, series
from ..series.apply import Applied, apply
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import Changes, File
from . import cpu_build, importable, metadata, repack, repackable, sbom

DEVICES = ("cuda", "cpu")


@dataclass(frozen=True)
class Recipe:
    version: str
    base: Path
    compiled: bool
    """Whether `base` was compiled here, rather than released by upstream."""
    applied: Applied
    changes: Changes

    @property
    def info(self) -> str:
        """The name of the wheel's dist-info folder."""
        return f"vllm-{self.version}.dist-info"

    def write(self, out: Path) -> Path:
        """The path of the wheel, which appears in `out` whole or not at all."""
        tags = self.base.name.split("-", 2)[2]
        target = out / f"vllm-{self.version}-{tags}"
        with files.exclusive(f"vllm-{self.version}"):
            for leftover in out.glob(f".{target.name}.*.partial"):  # of a killed build
                leftover.unlink()
            with files.replacing(target) as partial:
                repack.repack(self.base, partial, self.changes, self.info)
        return target


def make_wheel(release: Release, device: str, arch: str, out: str) -> None:
    """Write the wheel into `out`, by default `dist/`, and print its path."""
    folder = Path(out).resolve() if out else paths.DIST
    print(paths.shown(plan(release, device, arch).write(folder)))


def build(release: Release, device: str, out: Path, *, stock: bool = False) -> Path:
    """The path of a wheel for this host, newly written into `out`."""
    return plan(release, device, stock=stock).write(out)


def host() -> str:
    """This machine's architecture, as wheels name it."""
    return platform.machine().replace("arm64", "aarch64")


def check_device(device: str) -> None:
    """Raise `Failure` for a device that there is no wheel for."""
    if device not in DEVICES:
        raise Failure(f"Unknown device {device!r}. Choose from: {', '.join(DEVICES)}.")


def is_compiled(release: Release, device: str) -> bool:
    """Whether the device's wheel is compiled here. Refuses an unknown device."""
    check_device(device)
    return device == "cpu" and release.compile_cpu


def plan(
    release: Release,
    device: str,
    arch: str = "",
    *,
    stock: bool = False,
    patches: list[Patch] | None = None,
) -> Recipe:
    """Everything that goes into a wheel, checked and ready to write.

    `patches` stand in for the series, to test a part of it.
    """
    compiled = is_compiled(release, device)
    if device == "cpu" and arch not in ("", host()):
        raise Failure(f"The CPU wheel is compiled for this {host()} host. Omit ARCH.")

    version = release.version + ("+stock" if stock else f"+patched.{release.revision}")
    if device == "cpu":
        version += ".cpu"  # vLLM selects the CPU platform by this

    if patches is None and not (patches := series.load(release)):
        raise Failure(f"{paths.shown(series.path(release))} is empty. Restore it.")
    if stock:
        patches = [patch for patch in patches if patch.name == series.CPU_PATCH]
    upstream = release.sdist if compiled else release.wheel_for(arch or host())
    if not compiled:
        repackable.check_repackable(release, patches)
    needed = filter(None, [release.version_file, release.requirements_file])
    applied = apply(release, patches, also_read=list(needed))

    if compiled:
        base = cpu_build.base_wheel(release, repackable.build_changes(applied))
    else:
        base = download.fetch(upstream)
    origin = f"{'Built' if compiled else 'Repacked'} from {upstream.file}"
    origin += f"\nSHA-256 {upstream.sha256}"
    changes = repackable.package_changes(applied)
    with zipfile.ZipFile(base) as archive:
        if not compiled:
            repackable.check_same_originals(applied, archive)
        # Before any kernels go: that wheel's CPU patch stands in for them.
        importable.check(release, applied, archive, changes)
        if not compiled and device == "cpu":
            changes |= {n: None for n in archive.namelist() if n.endswith(".so")}
            origin += "\nIts CUDA kernels are left out."
        changes |= metadata.stamps(release, version, origin, applied, archive)
    bill = File(sbom.render(release, version, upstream, applied))
    changes[f"vllm-{version}.dist-info/{sbom.NAME}"] = bill
    return Recipe(version, base, compiled, applied, changes)
