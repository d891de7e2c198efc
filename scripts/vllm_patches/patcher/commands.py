"""The patcher's commands: apply, check and revert."""

import argparse
import sys
from pathlib import Path

from ..host.errors import Failure, indented, reported, say
from . import bundle, installed, packages, patching, state, transaction, versions
from .bundle import Bundle
from .installed import Installed
from .state import State


def apply(copy: Installed, carried: Bundle, dev_build: bool = False) -> None:
    """Patch the copy, or replace an earlier series. The same one is left as it is."""
    original = copy
    if applied := state.load(copy):
        _require_intact(copy, applied, "run `revert --force`, and then `apply`")
        if applied.series == carried.series:
            _require_packages(carried)
            print(f"vLLM {copy.version} in {copy.site} is patched already.")
            return
        versions.check_upgrade(applied.series, carried.series)
        original = applied.reverted(copy)
    result = patching.patched(original, carried, dev_build)
    before = copy.version
    transaction.commit(result)
    for note in packages.untested(carried.needs):
        say(note)
    print(f"vLLM {before} in {copy.site} is now {result.version}.")


def check(copy: Installed, carried: Bundle) -> None:
    """Say what is applied. Raises `Failure` unless it is this series, and intact."""
    if not (applied := state.load(copy)):
        print(f"No patcher has changed vLLM {copy.version} in {copy.site}.", flush=True)
        patching.patched(copy, carried, dev_build=False)
        raise Failure(
            f"{carried.series.version} fits, and is not applied. Run `apply`."
        )
    series = applied.series
    print(f"vLLM {copy.version} in {copy.site} has the patches of {series.version}:")
    print(indented(series.patches), end="", flush=True)
    _require_intact(copy, applied, "run `revert --force`, and then `apply`")
    print(f"All {len(applied.files)} files are intact.", flush=True)
    if series != carried.series:
        versions.check_upgrade(series, carried.series)
        raise Failure(f"This patcher has {carried.series.version}. Run `apply`.")
    _require_packages(carried)
    for note in packages.untested(carried.needs):
        say(note)


def revert(copy: Installed, force: bool = False) -> None:
    """Restore the copy, whichever series was applied."""
    if not (applied := state.load(copy)):
        print(f"No patcher has changed vLLM {copy.version} in {copy.site}.")
        return
    original = applied.reverted(copy)
    if not force:
        _require_intact(copy, applied, "run `revert --force`")
    before = copy.version
    transaction.commit(original)
    print(f"vLLM {before} in {copy.site} is {original.version} again.")


def _require_intact(copy: Installed, applied: State, remedy: str) -> None:
    if altered := applied.altered(copy):
        raise Failure(
            f"These files in {copy.site} have changed since they were patched:\n"
            + indented(altered)
            + f"Undo those changes. To lose them, {remedy}."
        )


def _require_packages(carried: Bundle) -> None:
    if unmet := packages.problems(carried.needs):
        raise Failure(unmet.rstrip())


def main() -> None:
    with reported():
        carried = bundle.load(Path(sys.argv[0]))
        args = _parser(carried).parse_args()
        site = installed.find_site()
        with transaction.exclusive(site):
            copy = installed.at(site)
            if args.command == "apply":
                apply(copy, carried, args.dev_build)
            elif args.command == "check":
                check(copy, carried)
            else:
                revert(copy, args.force)


def _parser(carried: Bundle) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=f"Gives this Python's vLLM the patches of {carried.series.version}."
    )
    add = parser.add_subparsers(required=True, dest="command").add_parser
    add("apply", help="patch it, or upgrade earlier patches").add_argument(
        "--dev-build",
        action="store_true",
        help="accept a development version that was built from this release",
    )
    add("check", help="say what is applied, and whether it is intact")
    add("revert", help="restore the original files").add_argument(
        "--force", action="store_true", help="lose changes made to the patched files"
    )
    return parser
