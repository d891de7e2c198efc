"""`make lock`: names, versions and hashes of everything that gets installed."""

import tomllib
from pathlib import Path

from ..host import files, paths
from ..host.errors import say
from ..series import pin, sdist
from ..series.pin import Release
from . import overlay_lock, recipe, resolve
from .recipe import Recipe


def lock(release: Release, upgrade: bool) -> None:
    """Write the lock files of the tools and of the release, or else the overlay's."""
    if release.overlay:
        overlay_lock.update(release, upgrade)
        return
    for name, path in (("tools", paths.TOOLS_LOCK), ("dev", paths.DEV_LOCK)):
        files.write(path, _resolved(resolve.group(name), path, upgrade))
    _lock_release(release, upgrade)


def _lock_release(release: Release, upgrade: bool) -> None:
    """Upstream states the requirements: those of its build, then of each wheel."""
    if release.compile_cpu:
        _lock_build(release, upgrade)
    engine = release.engine_lock
    for device in ("cpu", "cuda") if release.compile_cpu else ("cpu",):
        planned, image = recipe.plan(release, device), release.image_lock(device)
        if device == "cpu":
            wanted = resolve.for_engine(release, planned.requirements)
            files.write(engine, _resolved(wanted, engine, upgrade, planned))
        wanted = resolve.for_image(release, planned.requirements)
        files.write(image, _resolved(wanted, image, upgrade, planned, like=engine))


def _lock_build(release: Release, upgrade: bool) -> None:
    """Write the shared lock, or the release's own if that would change another's."""
    ((_, pyproject),) = sdist.read(release, ["pyproject.toml"])
    build = tomllib.loads(pyproject.data.decode())["build-system"]["requires"]
    text = _resolved(resolve.on_hosts(release, build), release.build_lock, upgrade)
    shared, own = paths.BUILD_LOCK, release.folder / paths.BUILD_LOCK.name
    others = [each for each in pin.load_all() if each.compile_cpu and each != release]
    in_use = shared.exists() and shared in [each.build_lock for each in others]
    if in_use and shared.read_bytes() != text:
        files.write(own, text)
    else:
        files.write(shared, text)
        own.unlink(missing_ok=True)


def _resolved(
    requirements: list[str],
    lock: Path,
    upgrade: bool,
    beside: Recipe | None = None,
    like: Path | None = None,
) -> bytes:
    """The new content of `lock`, which keeps its versions unless `upgrade` is set.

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
    return f"{resolve.HEADER}{pins}".encode()
