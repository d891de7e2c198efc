"""Holds a release's added files and hooks to the contracts in import_rules.toml."""

import subprocess
import tempfile
from pathlib import Path, PurePosixPath

from ..host import paths, process, venvs
from ..series import python_files, sdist
from ..series.apply import Applied
from ..series.sdist import File

_CONTRACTS = Path(__file__).with_suffix(".toml")


def report(applied: Applied) -> str:
    """import-linter's report if a contract is broken, and otherwise nothing."""
    command = [str(venvs.dev().with_name("lint-imports")), str(_CONTRACTS)]
    with tempfile.TemporaryDirectory() as folder:
        sdist.place(_modules(applied), Path(folder))
        done = subprocess.run(
            [*command, "--no-cache", "--no-logo"],
            cwd=folder,
            env=process.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if not done.returncode:
        return ""
    return done.stdout.strip() or f"import-linter ended with status {done.returncode}."


def _modules(applied: Applied) -> dict[str, File]:
    """The files to lint, by path: ours in `vllm/`, and those we edit in `hooks/`.

    Upstream's modules in `vllm/` are empty, so no chain of imports leads through them.
    So is a shared package that the release lacks, as the contracts name each one.
    """
    added = {path for patch, _ in applied.steps for path in patch.adds}
    found: dict[str, File] = {}
    wanted = {f"vllm/{path.name}" for path in paths.SHARED_FILES.glob("vllm/*/")}
    for path, file in applied.changes.items():
        if file and path.startswith("vllm/") and path.endswith(".py"):
            imports = python_files.imports(path, file)
            names = (each.module for each in imports if each.module.startswith("vllm."))
            wanted.update(name.replace(".", "/") for name in names)
            if path in added:
                found[path] = file
            else:
                found[f"hooks/{path}"] = _only(imports)
    wanted.update(["hooks", *(path.removesuffix(".py") for path in found)])
    packages = {str(up) for name in wanted for up in PurePosixPath(name, "_").parents}
    empty = (
        f"{name}/__init__.py" for name in packages - {"."} if f"{name}.py" not in found
    )
    return dict.fromkeys(empty, File(b"")) | found


def _only(imports: list[python_files.Import]) -> File:
    """A file of just these imports, each absolute and on the line where it was."""
    lines = [""] * max((each.line for each in imports), default=0)
    for each in imports:
        lines[each.line - 1] += f"from {each.module} import {each.name or '*'};"
    return File("\n".join(lines).encode())
