"""Which of a series' changes reach which wheel."""

import zipfile

from ..host.errors import Failure
from . import sdist
from .apply import Applied
from .patch import Patch
from .pin import Release
from .sdist import Changes
from .series import CPU_PATCH

_PACKAGE = "vllm/"
_NEVER_SHIPPED = (
    ".",  # The settings of upstream's tools, and its CI.
    "benchmarks/",
    "docker/",
    "docs/",
    "examples/",
    "mkdocs.yaml",
    "recipes/",
    "tests/",
    "tools/pre_commit/",
)
# Of upstream's other lists of requirements, a wheel's metadata follows its own.
_BUILD_REQUIREMENTS = ("requirements/build/", "requirements/cpu.txt")
WHEEL_REQUIREMENTS = {
    "cuda": ("requirements/common.txt", "requirements/cuda.txt"),
    # requirements/cpu.txt is read by the CPU wheel's own build.
    "cpu": ("requirements/common.txt",),
}
_CPU_ONLY = (
    "cmake/cpu_",
    "csrc/cpu/",
    "requirements/build/cpu.txt",
    "requirements/cpu.txt",
)
_BUILD_FOLDERS = ("cmake/", "csrc/", "requirements/", "rust/", "tools/")
# Both builds read these. The CPU patch's edits to them are inert for CUDA.
_SHARED_BUILD_FILES = ("CMakeLists.txt", "setup.py")


def package_changes(applied: Applied) -> Changes:
    """The changes that are copied into a wheel as they are."""
    return {p: file for p, file in applied.changes.items() if p.startswith(_PACKAGE)}


def build_changes(applied: Applied) -> Changes:
    """The changes that take effect only by compiling."""
    return {p: file for p, file in applied.changes.items() if _needs_build(p)}


def is_never_shipped(path: str) -> bool:
    """Whether it is a test, a doc or the like, which has no part in any wheel."""
    if path.startswith("requirements/"):
        return not path.startswith(_BUILD_REQUIREMENTS + WHEEL_REQUIREMENTS["cuda"])
    return path.startswith(_NEVER_SHIPPED) or path.endswith(".md")


def _needs_build(path: str) -> bool:
    if path.startswith("requirements/"):
        return path.startswith(_BUILD_REQUIREMENTS)
    return not path.startswith(_PACKAGE) and not is_never_shipped(path)


def check_repackable(release: Release, patches: list[Patch]) -> None:
    """Refuse a series that the official wheel's compiled parts would not reflect."""
    for patch in patches:
        for path in filter(_needs_build, patch.edits + patch.adds):
            inert = patch.title == CPU_PATCH and path in _SHARED_BUILD_FILES
            cpu_only = release.compile_cpu and (inert or path.startswith(_CPU_ONLY))
            if not cpu_only and path != release.requirements_file:
                _require_path_from_top(release, patch, path)
                raise Failure(
                    f"{patch.where(path)}: it changes {path}, which takes effect only "
                    "in a build from source. The CUDA wheel is repacked, not compiled, "
                    "and would silently lack that change. Drop it, or run `make tree` "
                    "and build vllm/ as upstream describes."
                )


def _require_path_from_top(release: Release, patch: Patch, path: str) -> None:
    """Raise `Failure` for a path that is no part of upstream's build."""
    if path.startswith(_BUILD_FOLDERS) or sdist.read_remembered(release, [path]):
        return
    raise Failure(
        f"{patch.where(path)}: it names {path}, which is neither in the package nor "
        "in the rest of upstream's source. Write each path from the top of that "
        f"source, as in a/{_PACKAGE}envs.py and b/{_PACKAGE}envs.py."
    )


def check_same_originals(applied: Applied, wheel: zipfile.ZipFile) -> None:
    """Raise `Failure` if a patched file differs between the sdist and the wheel."""
    shipped = set(wheel.namelist())
    for patch, step in applied.steps:
        for path in step:
            original = applied.originals.get(path)
            theirs = wheel.read(path) if path in shipped else None
            if path.startswith(_PACKAGE) and theirs != (original and original.data):
                raise Failure(
                    f"{patch.title} changes {path}, which is not the same in "
                    "upstream's sdist and wheel. Make the change in a file that both "
                    "share."
                )
