"""`make export`: the commits in `vllm/` back into the series."""

import shutil
from contextlib import suppress
from dataclasses import replace

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import added_files, pin, series, status
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import File
from . import commits, state
from .state import State

Contents = dict[str, File | None]
"""Files by their path under `patches/`. None for one that is named and is nowhere."""


def export(version: str) -> None:
    """Write what changed in `vllm/`. `version`, if given, must be the one it holds."""
    with files.exclusive("tree"):
        last = state.load()
        if last is None:
            say("There is no vllm/, so nothing to export. `make tree` makes one.")
            return
        state.require_committed()
        head = git.text(paths.TREE, "rev-parse", "HEAD")
        if git.resolve(paths.TREE, f"refs/heads/{state.BRANCH}") != head:
            raise Failure(
                f"vllm/ is not at the branch `{state.BRANCH}`: patches could be lost. "
                f"Run `git -C vllm checkout {state.BRANCH}`, and bring any commits "
                "of yours there."
            )
        bumped = _bumped_to(head)
        held, base = bumped or (last.release, last.base)
        if version and version != held:
            raise Failure(f"vllm/ holds {held}, not {version}. Omit RELEASE.")
        commits.check_syntax(paths.TREE, base, head)
        old_order, before = _contents(pin.load(last.release), last, last.head)
        if bumped:
            last = _finish_bump(last, held, base, head)
            before = {path: before[path] for path in before if path in last.stored}
        _warn_of_ignored_files()
        report = _write(last, head, old_order, before)
    if status.PAGE.exists():
        status.write_page()
    say("\n".join(report))


def _write(last: State, head: str, old_order: list[str], before: Contents) -> list[str]:
    """Store what differs from `before`, all or nothing. Returns lines for the user."""
    release = pin.load(last.release)
    order, named = _contents(release, last, head)
    wanted = {path: _required(path, file) for path, file in named.items()}

    # A file that was edited under patches/ stays, unless vllm/ changed it too.
    listing = state.stored_name(series.path(release))
    shared_with = _added_by_others(release)
    gone = before.keys() - wanted.keys() - shared_with.keys()
    edited = {
        path
        for path in wanted.keys() | gone | {listing}
        if state.on_disk(path) != _last_seen(last, release, path)
        and (
            path == listing
            or state.on_disk(path) != state.fingerprint(wanted.get(path))
        )
    }
    clashes = [path for path in edited if wanted.get(path) != before.get(path)]
    if listing in edited and series.names(release) == order:
        edited.remove(listing)
    elif listing in edited and order != old_order:
        clashes.append(listing)
    if clashes:
        raise Failure(
            "These changed both under patches/ and in vllm/:\n"
            + "".join(f"  patches/{path}\n" for path in sorted(clashes))
            + "Nothing was written. Carry those edits into the commits in vllm/, "
            "undo them under patches/, and export again."
        )

    # The list goes last and removals after it: it never names a missing file.
    if listing not in edited:
        wanted[listing] = File(series.render(release, order))
    report = []
    for path, file in wanted.items():
        if path not in edited and state.on_disk(path) != state.fingerprint(file):
            files.write(paths.PATCHES / path, file.data, file.mode)
            others = ", ".join(shared_with.get(path, []))
            report.append(f"Wrote patches/{path}{others and f', shared with {others}'}")
    for path in sorted(gone):
        (paths.PATCHES / path).unlink(missing_ok=True)
        report.append(f"Removed patches/{path}")

    stored = {path: state.on_disk(path) for path in wanted}
    stored |= {path: last.stored.get(path) for path in edited}
    replace(last, head=head, stored=stored).save(paths.TREE)
    report = report or ["The series is up to date."]
    if edited:
        kept = ", ".join(sorted(edited))
        report.append(f"Kept edits under patches/ ({kept}); run `make tree`.")
    return report


def _last_seen(last: State, release: Release, path: str) -> str | None:
    """A file's fingerprint when both sides last agreed.

    A release's new copy of a shared file starts from that file's.
    """
    own = f"{state.stored_name(release.own_files)}/"
    if path not in last.stored and path.startswith(own):
        path = state.stored_name(paths.SHARED_FILES / path.removeprefix(own))
    return last.stored.get(path)


def _required(path: str, file: File | None) -> File:
    if file is None:
        raise Failure(
            "A commit's `Adds:` line names a file that is neither in that commit nor "
            f"at patches/{path}. Add the file to the commit, or remove the line."
        )
    return file


def _bumped_to(head: str) -> tuple[str, str] | None:
    """The release and the commit that `make bump` has moved the branch onto."""
    if not (target := state.bump_folder() / "target").exists():
        return None
    version, base = target.read_text().split()
    given_up = git.run(paths.TREE, "merge-base", "--is-ancestor", base, head).returncode
    return None if given_up else (version, base)


def _finish_bump(last: State, version: str, base: str, head: str) -> State:
    """Write the new release's folder, all at once. Returns the state after that."""
    waiting = state.bump_folder()
    if (folder := waiting / version).exists():
        old, new = pin.load(last.release), paths.PATCHES / version
        if any(path.name != old.own_files.name for path in new.glob("*")):
            raise Failure(
                f"patches/{version} has appeared since the bump. Move away all but "
                "its files/ folder."
            )
        order, contents = _contents(old, replace(last, base=base), head)
        for stale in folder.glob("*.patch"):
            stale.unlink()
        shutil.rmtree(folder / old.own_files.name, ignore_errors=True)
        # What would lie in the old release's folder lies in the new one.
        for path, named in contents.items():
            owner, _, below = path.partition("/")
            file = _required(path, named)
            if owner == old.version:
                files.write(folder / below, file.data, file.mode)
        files.write(folder / "series", series.render(old, order))
        if new.exists():  # With the user's variants of shared files.
            shutil.copytree(new, folder, dirs_exist_ok=True)
            shutil.rmtree(new)
        shutil.move(folder, new)
        say(f"Wrote patches/{version}")
    shared = {
        path: mark
        for path, mark in last.stored.items()
        if (paths.PATCHES / path).is_relative_to(paths.SHARED_FILES)
    }
    started = State(version, base, base, shared)
    git.output(paths.TREE, "update-ref", state.BASE, base)
    started.save(paths.TREE)
    shutil.rmtree(waiting)
    return started


def _contents(release: Release, last: State, head: str) -> tuple[list[str], Contents]:
    """The patches' order, and the files that the commits up to `head` stand for."""
    patches, added = commits.read(paths.TREE, last.base, head, _stored_patches(release))
    contents: Contents = {}
    for path in (path for patch in patches for path in patch.adds):
        stored = added_files.find(release, path)
        # One that was deleted under patches/ is still known by where it lay.
        places = map(state.stored_name, added_files.places(release, path))
        former = next((name for name in places if name in last.stored), None)
        place = stored or added_files.place_for_new(release, path)
        name = former if former and not stored else state.stored_name(place)
        contents[name] = added.get(path) or (File.read(stored) if stored else None)
    for patch in patches:
        contents[state.stored_name(release.folder / patch.name)] = File(patch.render())
    return [patch.name for patch in patches], contents


def _stored_patches(release: Release) -> list[Patch]:
    """The series as it is stored, or nothing if that is damaged.

    They only lend their names, so a damaged series does not stop an export.
    """
    with suppress(Failure):
        return series.load(release)
    return []


def _added_by_others(release: Release) -> dict[str, list[str]]:
    """The stored files that other releases use, each with those releases."""
    users: dict[str, list[str]] = {}
    for other in pin.load_all():
        if other.version == release.version:
            continue
        for path in (path for patch in series.load(other) for path in patch.adds):
            if stored := added_files.find(other, path):
                users.setdefault(state.stored_name(stored), []).append(other.version)
    return users


def _warn_of_ignored_files() -> None:
    """Upstream ignores folders such as lib/ and build/, so `git add -A` skips them."""
    options = ["--others", "--ignored", "--exclude-standard"]
    for path in git.text(paths.TREE, "ls-files", *options, "vllm/*.py").splitlines():
        say(f"Not exported, as git ignores it: vllm/{path}. Add it with `git add -f`.")
