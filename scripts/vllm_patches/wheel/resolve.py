"""Has uv resolve requirements into a lock file's text."""

import re
import tempfile
import tomllib
import zipfile
from pathlib import Path

from packaging.dependency_groups import resolve_dependency_groups
from packaging.requirements import Requirement

from ..host import files, paths, uv
from ..series.pin import Release
from .recipe import Recipe

HEADER = "# Written by `make lock`.\n"
# instructor is only a client in tests. Its upper bound would hold back the images.
_UV_SETTINGS = """
override-dependencies = [{package = {name = "instructor"}, dependencies = ["jiter"]}]
"""


def group(name: str) -> list[str]:
    """The requirements of one of the dependency groups in pyproject.toml."""
    pyproject = tomllib.loads((paths.ROOT / "pyproject.toml").read_text())
    return list(resolve_dependency_groups(pyproject["dependency-groups"], name))


def for_engine(release: Release, runtime: list[str]) -> list[str]:
    """What `make env` installs for a wheel that needs `runtime`."""
    tests = group(f"engine-{release.engine}")
    return on_hosts(release, [*runtime, *tests, *release.companions])


def for_image(release: Release, runtime: list[str]) -> list[str]:
    """What `make image` installs for a wheel that needs `runtime`."""
    return on_hosts(release, [*runtime, *group("image"), *release.companions])


def on_hosts(release: Release, lines: list[str]) -> list[str]:
    """The requirements, limited to the hosts that the release has wheels for."""
    python = f"== '{release.python}'" if release.python else "< '3.15'"
    machines = " or ".join(f"platform_machine == '{arch}'" for arch in release.wheels)
    hosts = f"sys_platform == 'linux' and python_version {python} and ({machines})"
    limited = []
    for requirement in map(Requirement, lines):
        marker, requirement.marker = requirement.marker, None
        also = f" and ({marker})" if marker else ""
        limited.append(f"{requirement} ; {hosts}{also}")
    return limited


def entries(lock: Path) -> dict[str, str]:
    """Each package's lines. Empty if there is no such file."""
    found: dict[str, str] = {}
    text = files.read_typed(lock) + "\n" if lock.exists() else ""
    for entry in re.finditer(r"(?m)^(\w[\w.-]*).*\n( .*\n)*", text):
        found[entry[1]] = found.get(entry[1], "") + entry[0]
    return found


def pins(
    requirements: list[str],
    preferred: list[str],
    *,
    keep_extras: bool,
    main_index_only: bool,
    beside: Recipe | None = None,
) -> str:
    """A version and hashes for each package. Raises `Failure` if there are none.

    A package stays at its `preferred` entry if it can, and at the higher one of two.
    `lock_check` can judge only a lock that keeps the extras. A package that requires
    vLLM gets the wheel that the lock is installed `beside`, which is not listed.
    """
    with tempfile.TemporaryDirectory() as folder:
        wanted, result = Path(folder, "wanted.in"), Path(folder, "result.txt")
        wanted.write_text("\n".join(requirements))
        # uv keeps the versions that it finds in its output file.
        result.write_text("".join(preferred))
        (settings := Path(folder, "uv.toml")).write_text(_UV_SETTINGS)
        uv.run(
            "Resolving the requirements",
            *["pip", "compile", str(wanted), "--output-file", str(result)],
            *["--universal", "--python-version", "3.11", "--generate-hashes"],
            *["--no-header", "--no-annotate", "--config-file", str(settings)],
            *(["--no-strip-extras"] if keep_extras else []),
            *(_as_vllm(beside, Path(folder), keep_extras) if beside else []),
            main_index_only=main_index_only,
        )
        return result.read_text()


def _as_vllm(planned: Recipe, folder: Path, with_extras: bool) -> list[str]:
    """uv's options for taking the planned wheel as vLLM, with or without its extras.

    The index's vLLM would bring CUDA's packages into a CPU wheel's lock.
    """
    # Its other requirements are among those to resolve, limited to our hosts.
    unwanted = rb"(?!.*extra ==).*" if with_extras else rb".*"
    stated = re.sub(
        rb"(?m)^Requires-Dist:%b\n" % unwanted, b"", planned.stamped_metadata
    )
    stub = folder / f"vllm-{planned.version}-py3-none-any.whl"
    with zipfile.ZipFile(stub, "w") as archive:
        archive.writestr(f"{planned.info}/METADATA", stated)
        archive.writestr(f"{planned.info}/WHEEL", "Wheel-Version: 1.0\n")
        archive.writestr(f"{planned.info}/RECORD", "")
    constraint = folder / "vllm.in"
    constraint.write_text(f"vllm @ {stub.as_uri()}")
    return ["--constraints", str(constraint), "--no-emit-package", "vllm"]
