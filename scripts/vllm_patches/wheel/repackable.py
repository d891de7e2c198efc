"""Which of a series' changes reach which wheel."""

import zipfile

from ..host.errors import Failure
from ..series.apply import Applied
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import Changes
from ..series.series import CPU_PATCH

_PACKAGE = "vllm/"
_NEVER_SHIPPED = ("benchmarks/", "docs/", "examples/", "tests/")
_CPU_ONLY = (
    "cmake/cpu_",
    "csrc/cpu/",
    "requirements/build/cpu.txt",
    "requirements/cpu.txt",
)
# Both builds read these. The CPU patch's edits to them are inert for CUDA.
_SHARED_BUILD_FILES = ("CMakeLists.txt", "setup.py")


def package_changes(applied: Applied) -> Changes:
    """The changes that are copied into a wheel as they are."""
    return {p: file for p, file in applied.changes.items() if p.startswith(_PACKAGE)}


def build_changes(applied: Applied) -> Changes:
    """The changes that take effect only by compiling."""
    return {p: file for p, file in applied.changes.items() if _needs_build(p)}


def _needs_build(path: str) -> bool:
    return not path.startswith((_PACKAGE, *_NEVER_SHIPPED))


def check_repackable(release: Release, patches: list[Patch]) -> None:
    """Refuse a series that the official wheel's compiled parts would not reflect."""
    for patch in patches:
        for path in filter(_needs_build, patch.edits + patch.adds):
            inert = patch.name == CPU_PATCH and path in _SHARED_BUILD_FILES
            cpu_only = release.compile_cpu and (inert or path.startswith(_CPU_ONLY))
            if not cpu_only and path != release.requirements_file:
                raise Failure(
                    f"{patch.name} changes {path}, which takes effect only in a build "
                    "from source. The CUDA wheel is repacked, not compiled, and would "
                    "silently lack that change. Drop it, or run `make tree` and build "
                    "vllm/ as upstream describes."
                )


def check_same_originals(applied: Applied, wheel: zipfile.ZipFile) -> None:
    """Patches are made on the sdist, so the wheel must hold the same files."""
    shipped = set(wheel.namelist())
    for patch, step in applied.steps:
        for path in step:
            original = applied.originals.get(path)
            theirs = wheel.read(path) if path in shipped else None
            if path.startswith(_PACKAGE) and theirs != (original and original.data):
                raise Failure(
                    f"{patch.name} changes {path}, which is not the same in upstream's "
                    "sdist and wheel. Make the change in a file that both share."
                )
