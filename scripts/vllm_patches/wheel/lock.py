"""`make lock`: names, versions and hashes of everything that gets installed."""

import tomllib
from pathlib import Path

from ..host import files, paths
from ..host.errors import say
from ..series import sdist
from ..series.pin import Release
from . import lock_check, overlay_lock, recipe, resolve
from .recipe import Recipe


def lock(release: Release, upgrade: bool) -> None:
    """Write the lock files of the tools and of the release, or else the overlay's."""
    if release.overlay:
        overlay_lock.update(release, upgrade)
        return
    _write(resolve.group("tools"), paths.TOOLS_LOCK, upgrade)
    _write(resolve.group("dev"), paths.DEV_LOCK, upgrade)
    _lock_release(release, upgrade)


def _lock_release(release: Release, upgrade: bool) -> None:
    """Upstream states the requirements: those of its build, then of each wheel."""
    if release.compile_cpu:
        ((_, pyproject),) = sdist.read(release, ["pyproject.toml"])
        build = tomllib.loads(pyproject.data.decode())["build-system"]["requires"]
        _write(resolve.on_hosts(release, build), release.build_lock, upgrade)

    for device in ("cpu", "cuda") if release.compile_cpu else ("cpu",):
        planned = recipe.plan(release, device)
        runtime = planned.requirements
        if device == "cpu":
            wanted = resolve.for_engine(release, runtime)
            _write(wanted, release.engine_lock, upgrade, beside=planned)
        compiled = recipe.is_compiled(release, device)
        _write(
            resolve.for_image(release, runtime),
            release.image_lock(device),
            upgrade,
            beside=planned,
            like=release.engine_lock,
            note=f"{lock_check.inputs_line(release)}\n" if compiled else "",
        )


def _write(
    requirements: list[str],
    lock: Path,
    upgrade: bool,
    beside: Recipe | None = None,
    like: Path | None = None,
    note: str = "",
) -> None:
    """Resolve the requirements, and write them to `lock`.

    Versions come from `like` where they can, so that what ships was tested.
    """
    say(f"Locking {paths.shown(lock)}")
    preferred = {} if upgrade else resolve.entries(lock)
    preferred |= resolve.entries(like) if like else {}
    # A partial mirror would leave out the hashes of other platforms.
    pins = resolve.pins(
        requirements,
        [*preferred.values()],
        keep_extras=bool(like),
        main_index_only=True,
        beside=beside,
    )
    files.write(lock, f"{resolve.HEADER}{note}{pins}".encode())
