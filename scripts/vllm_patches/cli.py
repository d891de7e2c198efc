"""The commands behind the make targets. An empty option means its default."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .checks import bench, demo, engine_env, lint, prove, testing, upstream_tests
from .host import paths
from .host.errors import Failure, reported
from .image import image, lock
from .series import pin, status
from .staging import stage
from .tree import bump, checkout, export, submodule
from .wheel import recipe, release, verify


@dataclass(frozen=True)
class _Option:
    name: str
    default: str = ""
    read: Callable[[str], object] = str
    """Turns the option's text into the command's argument."""


def _one_or_all(version: str) -> list[pin.Release]:
    return [pin.load(version)] if version else pin.load_all()


def _switch(variable: str, value: str) -> bool:
    if value.lower() not in ("0", "no", "false", "1", "yes", "true"):
        raise Failure(f"{variable} must be 1 or 0, not {value!r}.")
    return value.lower() in ("1", "yes", "true")


_RELEASE = _Option("release", paths.DEFAULT_RELEASE, pin.load)
_RELEASES = _Option("release", read=_one_or_all)
_CUDA, _CPU = _Option("device", "cuda"), _Option("device", "cpu")
_STOCK = _Option("stock", "0", partial(_switch, "STOCK"))
_UPGRADE = _Option("upgrade", "0", partial(_switch, "UPGRADE"))

# Each function, and its arguments in order. A plain name is an option taken as text.
_COMMANDS: dict[str, tuple[Callable[..., object], list[_Option | str]]] = {
    "wheel": (recipe.make_wheel, [_RELEASE, _CUDA, "arch", "out"]),
    "verify": (verify.verify, ["wheel"]),
    "image": (image.build, [_RELEASE, _CUDA, "base", "tag", "tool"]),
    "test-image": (testing.test_image, [_RELEASE, _CPU, "keyword"]),
    "env": (engine_env.make_env, [_RELEASE, "venv", _STOCK]),
    "lock": (lock.lock, [_RELEASE, _UPGRADE]),
    "tree": (checkout.make_tree, [_RELEASE]),
    "export": (export.export, ["release"]),
    "lint": (lint.lint, [_RELEASES]),
    "test": (testing.test, [_RELEASES, "suite", "keyword", _CPU]),
    "test-upstream": (upstream_tests.test_upstream, [_RELEASES, "keyword"]),
    "demo": (demo.demo, [_RELEASE]),
    "bench": (bench.bench, [_RELEASES, "suite", _CPU, "corpus"]),
    "status": (status.status, [_RELEASES]),
    "release": (release.make_release, [_RELEASES]),
    "prove": (prove.prove, [_RELEASES, "patch"]),
    "bump": (bump.bump, [_RELEASE, "to"]),
    "stage": (stage.stage, [_RELEASE, "patch", "onto"]),
    "submodule": (submodule.attach, [_RELEASE, "upstream"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/run.py")
    commands = parser.add_subparsers(required=True)
    for name, (function, listed) in _COMMANDS.items():
        options = [_Option(each) if isinstance(each, str) else each for each in listed]
        command = commands.add_parser(name)
        command.set_defaults(function=function, options=options)
        for option in options:
            command.add_argument(f"--{option.name}", default="", type=str.strip)
    args = parser.parse_args()
    with reported():
        args.function(
            *(
                each.read(getattr(args, each.name) or each.default)
                for each in args.options
            )
        )
