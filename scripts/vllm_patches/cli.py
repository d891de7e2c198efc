"""The commands behind the make targets. An empty option means its default."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from .checks import (
    accept,
    bench,
    demo,
    engine_env,
    lint,
    prove,
    testing,
    upstream_tests,
)
from .host import paths
from .host.errors import Failure, reported
from .image import image
from .series import overlay, pin, status
from .series.overlay import Overlay
from .staging import stage
from .tree import backport, bump, checkout, export, port, refresh, submodule
from .wheel import installable, lock, patcher, recipe, release, verify


@dataclass(frozen=True)
class _Option:
    name: str
    default: str = ""
    read: Callable[..., object] = str
    """Turns the option's text into the command's argument."""
    takes_overlay: bool = False
    """Whether `read` gets the overlay too."""

    def value(self, text: str, team: Overlay | None) -> object:
        text = text or self.default
        return self.read(text, team) if self.takes_overlay else self.read(text)


def _one_or_all(version: str, team: Overlay | None = None) -> list[pin.Release]:
    """With an overlay, "all" are the releases that it has patches for."""
    if version:
        return [pin.load(version, team)]
    if team is None:
        return pin.load_all()
    pinned = [each for each in pin.versions_in(team) if each in pin.versions()]
    return [pin.load(each, team) for each in pinned or [paths.DEFAULT_RELEASE]]


def _switch(variable: str, value: str) -> bool:
    if value.lower() not in ("0", "no", "false", "1", "yes", "true"):
        raise Failure(f"{variable} must be 1 or 0, not {value!r}.")
    return value.lower() in ("1", "yes", "true")


_RELEASE = _Option("release", paths.DEFAULT_RELEASE, pin.load)
_NEWEST = _Option("release", read=lambda text: pin.load(text or pin.versions()[-1]))
_RELEASES = _Option("release", read=_one_or_all)
_OVERLAID = replace(_RELEASE, takes_overlay=True)
_ALL_OVERLAID = replace(_RELEASES, takes_overlay=True)
_OVERLAY = _Option("overlay", read=lambda _, team: team, takes_overlay=True)
_CUDA, _CPU = _Option("device", "cuda"), _Option("device", "cpu")
_STOCK = _Option("stock", "0", partial(_switch, "STOCK"))
_UPGRADE = _Option("upgrade", "0", partial(_switch, "UPGRADE"))

# Each function, and its arguments in order. A plain name is an option taken as text.
_COMMANDS: dict[str, tuple[Callable[..., object], list[_Option | str]]] = {
    "wheel": (recipe.make_wheel, [_OVERLAID, _CUDA, "arch", "out"]),
    "patcher": (patcher.make_patcher, [_OVERLAID, "out"]),
    "verify": (verify.verify, ["wheel", _OVERLAY]),
    "installable": (installable.make_installable, [_OVERLAY, "release", "device"]),
    "image": (image.build, [_OVERLAID, _CUDA, "base", "tag", "tool"]),
    "test-image": (testing.test_image, [_RELEASE, _CPU, "keyword"]),
    "env": (engine_env.make_env, [_OVERLAID, "venv", _STOCK]),
    "lock": (lock.lock, [_OVERLAID, _UPGRADE]),
    "tree": (checkout.make_tree, [_OVERLAID]),
    "export": (export.export, ["release", _OVERLAY]),
    "refresh": (refresh.refresh, [_OVERLAID]),
    "backport": (backport.backport, [_OVERLAID, "from"]),
    "lint": (lint.lint, [_ALL_OVERLAID]),
    "test": (testing.test, [_RELEASES, "suite", "keyword", _CPU]),
    "test-upstream": (upstream_tests.test_upstream, [_RELEASES, "keyword"]),
    "demo": (demo.demo, [_RELEASE]),
    "accept": (accept.accept, ["into", "keyword"]),
    "bench": (bench.bench, [_RELEASES, "suite", _CPU, "corpus"]),
    "status": (status.status, [_ALL_OVERLAID]),
    "release": (release.make_release, [_RELEASES]),
    "prove": (prove.prove, [_RELEASES, "patch"]),
    "bump": (bump.bump, [_RELEASE, "to"]),
    "port": (port.port, [_RELEASE, "to", "since"]),
    "stage": (stage.stage, [_NEWEST, "patch", "onto"]),
    "submodule": (submodule.attach, [_RELEASE, "upstream"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/run.py")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, (function, listed) in _COMMANDS.items():
        options = [_Option(each) if isinstance(each, str) else each for each in listed]
        command = commands.add_parser(name)
        command.set_defaults(function=function, options=options)
        for flag in {"overlay", *(option.name for option in options)}:
            command.add_argument(f"--{flag}", default="", type=str.strip)
    args = parser.parse_args()
    with reported():
        if args.overlay and not any(each.takes_overlay for each in args.options):
            raise Failure(
                f"`make {args.command}` works on our series alone, and would pass over "
                "yours. Omit OVERLAY, or see docs/overlays.md."
            )
        team = overlay.load(args.overlay)
        args.function(
            *(each.value(getattr(args, each.name), team) for each in args.options)
        )
