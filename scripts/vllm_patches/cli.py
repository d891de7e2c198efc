"""The commands behind the make targets. An empty option means its default."""

import argparse
import glob
import os
from pathlib import Path

from .checks import bench, demo, engine_env, lint, prove, testing, upstream_tests
from .host import paths
from .host.errors import Failure, reported
from .image import image, lock
from .series import pin, status
from .staging import stage
from .tree import bump, checkout, export, submodule
from .wheel import recipe, verify


def _switch(name: str, value: str) -> bool:
    if value.lower() not in ("", "0", "no", "false", "1", "yes", "true"):
        raise Failure(f"{name} must be 1 or 0, not {value!r}.")
    return value.lower() in ("1", "yes", "true")


def _release(args: argparse.Namespace) -> pin.Release:
    return pin.load(args.release or paths.DEFAULT_RELEASE)


def _releases(args: argparse.Namespace) -> list[pin.Release]:
    return list(map(pin.load, [args.release] if args.release else pin.versions()))


def _wheel(args: argparse.Namespace) -> None:
    out = Path(args.out).resolve() if args.out else paths.DIST
    planned = recipe.plan(_release(args), args.device or "cuda", args.arch)
    print(paths.shown(planned.write(out)))


def _verify(args: argparse.Namespace) -> None:
    if not args.wheel:
        raise Failure("Name the wheel: make verify WHEEL=dist/<name>.whl")
    pattern = os.path.expanduser(args.wheel)
    for name in sorted(glob.glob(pattern)) or [pattern]:
        verify.verify(Path(name))


def _image(args: argparse.Namespace) -> None:
    device = args.device or "cuda"
    print(image.build(_release(args), device, args.base, args.tag, args.tool))


def _test_image(args: argparse.Namespace) -> None:
    testing.test_image(_release(args), args.device or "cpu", args.keyword)


def _env(args: argparse.Namespace) -> None:
    home = Path(args.venv).expanduser().resolve() if args.venv else None
    stock = _switch("STOCK", args.stock)
    python = engine_env.install(_release(args), stock=stock, home=home)
    print(f"source {paths.shown(python.with_name('activate'))}")


def _lock(args: argparse.Namespace) -> None:
    release, upgrade = _release(args), _switch("UPGRADE", args.upgrade)
    lock.lock_tools(upgrade)
    lock.lock_release(release, upgrade)


def _tree(args: argparse.Namespace) -> None:
    checkout.make_tree(_release(args))


def _export(args: argparse.Namespace) -> None:
    export.export(args.release)


def _lint(args: argparse.Namespace) -> None:
    lint.lint()


def _test(args: argparse.Namespace) -> None:
    testing.test(_releases(args), args.suite, args.keyword)


def _test_upstream(args: argparse.Namespace) -> None:
    upstream_tests.test_upstream(_releases(args), args.keyword)


def _demo(args: argparse.Namespace) -> None:
    demo.demo(_release(args))


def _bench(args: argparse.Namespace) -> None:
    bench.bench(_releases(args), args.suite, args.device or "cpu")


def _status(args: argparse.Namespace) -> None:
    status.status(_releases(args))


def _prove(args: argparse.Namespace) -> None:
    prove.prove(_releases(args), args.patch)


def _bump(args: argparse.Namespace) -> None:
    bump.bump(_release(args), args.to)


def _stage(args: argparse.Namespace) -> None:
    stage.stage(_release(args), args.patch, args.onto)


def _submodule(args: argparse.Namespace) -> None:
    submodule.attach(_release(args), args.upstream)


_COMMANDS = {
    "wheel": (_wheel, "release device arch out"),
    "verify": (_verify, "wheel"),
    "image": (_image, "release device base tag tool"),
    "test-image": (_test_image, "release device keyword"),
    "env": (_env, "release venv stock"),
    "lock": (_lock, "release upgrade"),
    "tree": (_tree, "release"),
    "export": (_export, "release"),
    "lint": (_lint, ""),
    "test": (_test, "release suite keyword"),
    "test-upstream": (_test_upstream, "release keyword"),
    "demo": (_demo, "release"),
    "bench": (_bench, "release suite device"),
    "status": (_status, "release"),
    "prove": (_prove, "release patch"),
    "bump": (_bump, "release to"),
    "stage": (_stage, "release patch onto"),
    "submodule": (_submodule, "release upstream"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/run.py")
    commands = parser.add_subparsers(required=True)
    for name, (function, options) in _COMMANDS.items():
        command = commands.add_parser(name)
        command.set_defaults(function=function)
        for option in options.split():
            command.add_argument(f"--{option}", default="", type=str.strip)
    args = parser.parse_args()
    with reported():
        args.function(args)
