"""`make wheel`: a base wheel plus the series' changes to the Python package.

The base is the official wheel, or a cached build where a release has CPU kernels.
"""

import platform
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure
from ..series import build_version, download, reach, series, subset, whole
from ..series.apply import Applied, apply
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import Changes, File
from . import cpu_build, importable, metadata, repack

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
        return repack.dist_info_for(self.version)

    @property
    def stamped_metadata(self) -> bytes:
        """The wheel's METADATA file."""
        stamped = self.changes[f"{self.info}/METADATA"]
        assert stamped
        return stamped.data

    @property
    def requirements(self) -> list[str]:
        """What the wheel needs, less its extras."""
        return metadata.requirements(self.stamped_metadata)

    @property
    def base_requirements(self) -> list[str]:
        """What the base wheel needs, less its extras."""
        with zipfile.ZipFile(self.base) as archive:
            original = archive.read(f"{repack.dist_info(archive)}/METADATA")
        return metadata.requirements(original)

    @property
    def new_requirements(self) -> list[str]:
        """The requirements that the base wheel does not state."""
        known = self.base_requirements
        return [line for line in self.requirements if line not in known]

    def write(self, out: Path) -> Path:
        """The path of the wheel, newly written into `out`."""
        tags = self.base.name.split("-", 2)[2]
        target = out / f"vllm-{self.version}-{tags}"
        with publishing(target, self.version) as partial:
            repack.repack(self.base, partial, self.changes, self.info)
        return target


@contextmanager
def publishing(target: Path, version: str) -> Iterator[Path]:
    """Yield a name to write a build to. It appears as `target` whole or not at all.

    It replaces the files there whose names differ only in their digests.
    """
    kind = build_version.without_digest(target.name)
    with files.exclusive(f"vllm-{build_version.without_digest(version)}"):
        for leftover in target.parent.glob(".*.partial"):  # of a killed build
            if build_version.without_digest(leftover.name).startswith(f".{kind}."):
                leftover.unlink()
        with files.replacing(target) as partial:
            yield partial
        for other in target.parent.glob("vllm-*"):
            rest = build_version.without_digest(other.name)
            if rest == kind and other.name not in (kind, target.name):
                other.unlink()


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

    `patches` are a part of the series to test. They must include all that they need.
    `stock` gives the stock CPU build, whose only patch is the CPU one.
    """
    compiled = is_compiled(release, device)
    if device == "cpu" and arch not in ("", host()):
        raise Failure(f"The CPU wheel is compiled for this {host()} host. Omit ARCH.")

    release = release.ours if stock else release
    if device == "cpu":
        _require_cpu_patch(release)

    upstream = release.sdist if compiled else release.wheel_for(arch or host())
    if stock:
        patches = [p for p in series.load(release) if p.name == series.CPU_PATCH]
    applied = _applied(release, patches, repacked=not compiled)
    named = f"{release.version}+stock" if stock else build_version.of(release, applied)
    # vLLM selects the CPU platform by this suffix.
    version = f"{named}.cpu" if device == "cpu" else str(named)

    if compiled:
        base = cpu_build.base_wheel(release, reach.build_changes(applied))
    else:
        base = download.fetch(upstream)
    origin = f"{'Built' if compiled else 'Repacked'} from {upstream.file}"
    origin += f"\nSHA-256 {upstream.sha256}"
    changes = reach.package_changes(applied)
    with zipfile.ZipFile(base) as archive:
        if not compiled:
            reach.check_same_originals(applied, archive)
        # Before any kernels go: that wheel's CPU patch stands in for them.
        importable.check(release, applied, archive, changes)
        if not compiled and device == "cpu":
            changes |= {n: None for n in archive.namelist() if n.endswith(".so")}
            origin += "\nIts CUDA kernels are left out."
        changes |= metadata.stamps(
            release, "cpu" if compiled else "cuda", version, origin, applied, archive
        )
    from . import sbom  # Its library would slow the start of every other command.

    bill = File(sbom.render(release, version, upstream, applied))
    changes[f"{repack.dist_info_for(version)}/{sbom.NAME}"] = bill
    return Recipe(version, base, compiled, applied, changes)


def plan_on_any_host(release: Release) -> Recipe:
    """A CUDA wheel's plan, for this host if it has one: that is likely in the cache."""
    arch = "" if host() in release.wheels else min(release.wheels, default="")
    return plan(release, "cuda", arch)


def _applied(release: Release, part: list[Patch] | None, repacked: bool) -> Applied:
    """The whole series, or only `part` of it."""
    if not (names := series.names(release.ours)):
        raise Failure(f"{paths.shown(series.path(release.ours))} is empty. Restore it.")
    if repacked:
        chosen = whole.patches(release) if part is None else part
        reach.check_repackable(release, chosen)
    needed = list(filter(None, [release.version_file, release.requirements_file]))
    if part is None:
        return whole.applied(release, needed)
    if [patch.name for patch in part] == names[: len(part)]:
        return apply(release, part, needed)
    return subset.keep_only(whole.applied(release, needed), part)


def _require_cpu_patch(release: Release) -> None:
    if release.overlay and series.CPU_PATCH in release.overlay.without:
        where = release.overlay.where(Path(series.CPU_PATCH).stem)
        raise Failure(
            f"{where}: the CPU wheel needs {series.CPU_PATCH}. Keep it: it changes "
            "nothing on a GPU."
        )
