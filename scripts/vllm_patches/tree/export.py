"""`make export`: the commits in `vllm/` back into the series."""

from dataclasses import replace
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, indented, say
from ..series import added_files, missing_names, pin, sdist, series, status, whole
from ..series import overlay as overlays
from ..series.overlay import Overlay
from ..series.pin import Release
from ..series.sdist import File
from . import commits, contents, new_series, state
from .contents import Contents
from .state import State


def export(version: str, overlay: Overlay | None = None) -> None:
    """Write what changed in `vllm/`: to the overlay that it holds, or else to ours.

    `version` and `overlay`, if given, must be those that it holds.
    """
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
        bumped = new_series.target(head)
        held, base = bumped or (last.release, last.base)
        if version and version != held:
            raise Failure(f"vllm/ holds {held}, not {version}. Omit RELEASE.")
        _require_on(base, head, last)
        last, release = _with_overlay(last, overlay)
        commits.check_syntax(paths.TREE, base, head)
        old_order, before = _as_last_agreed(release, last)
        if bumped:
            old = release
            last, release = new_series.finish(last, held, base, head), pin.load(held)
            before = {path: before[path] for path in before if path in last.stored}
        elif not release.overlay:  # A bump that was given up has moved the tag.
            git.output(paths.TREE, "update-ref", state.BASE, base)
        _warn_of_ignored_files()
        report = _write(release, last, head, old_order, before)
    if not release.overlay and status.PAGE.exists():
        status.write_page()
    if report or not bumped:
        say("\n".join(report or ["The series is up to date."]))
    if bumped:
        _require_names(old, release)
        say(f"Next: make lock lint prove test test-upstream RELEASE={held}")


def _require_names(old: Release, new: Release) -> None:
    """Raise `Failure` if the series that a bump wrote uses what `new` has not."""
    if lines := missing_names.report(old, new, whole.applied(new)):
        raise Failure(
            f"patches/{new.version} is written, but is not finished.\n{lines}\n"
            "Correct those commits in vllm/, and export again. A shared file must "
            "still suit the other releases: see docs/maintaining.md. From now on, "
            f"`make lock lint RELEASE={new.version}` checks the added files' names."
        )


def _require_on(base: str, head: str, last: State) -> None:
    if git.is_ancestor(paths.TREE, base, head):
        return
    if last.refreshing:
        raise Failure(
            "The refresh or port failed or was given up, so there is nothing to export."
        )
    if last.overlay:
        raise Failure(
            "An overlay cannot change our commits, up to the tag `distribution`. Make "
            "the change in a commit on top of that tag, or list a patch in `without`."
        )
    raise Failure(
        "vllm/ is not on top of the tag `upstream`. Rebase it there, or run "
        "`make tree` again if that was interrupted."
    )


def _with_overlay(last: State, given: Overlay | None) -> tuple[State, Release]:
    """The state and the release, for the overlay that the commits go to."""
    if given is None or str(given.folder) == last.overlay:
        if last.overlay and not Path(last.overlay).exists():
            raise Failure(
                f"vllm/ holds the overlay {last.overlay}, which is gone. If it has "
                "moved, name its folder in OVERLAY=."
            )
        return last, pin.load(last.release, given or overlays.load(last.overlay))
    release, folder = pin.load(last.release, given), str(given.folder)
    if last.overlay and not Path(last.overlay).exists():
        stored = {
            str(given.folder / Path(name).relative_to(last.overlay)): mark
            for name, mark in last.stored.items()
        }
        return replace(last, overlay=folder, stored=stored), release
    if last.overlay:
        raise Failure(f"vllm/ holds the overlay {last.overlay}. Omit OVERLAY.")
    # A team's first commits, made before it had an overlay.
    on_ours = git.is_ancestor(paths.TREE, last.head, "HEAD")
    if not on_ours or series.load_overlay(release) or whole.left_out(release):
        raise Failure(
            "vllm/ was made without that overlay. Keep your commits with `git -C vllm "
            f"branch mine`, run `git -C vllm reset --hard {last.head[:12]}` and `make "
            "tree` with OVERLAY, then cherry-pick them."
        )
    git.output(paths.TREE, "update-ref", state.OURS, last.head)
    listing = state.stored_name(series.path(release))
    stored = {listing: state.on_disk(listing)}
    return State(last.release, last.head, last.head, stored, folder), release


def _as_last_agreed(release: Release, last: State) -> tuple[list[str], Contents]:
    """The order and the files from which the work in `vllm/` started."""
    if not last.refreshing:
        return contents.of_commits(release, last, last.head)
    found = sdist.collect(last.stored, paths.PATCHES)
    del found[state.stored_name(series.path(release))]
    return series.names(release), found


def _write(
    release: Release, last: State, head: str, old_order: list[str], before: Contents
) -> list[str]:
    """Store what differs from `before`, all or nothing. Returns lines for the user."""
    order, named = contents.of_commits(release, last, head)
    wanted = {path: contents.required(path, file) for path, file in named.items()}

    # A file that was edited where it is stored stays, unless vllm/ changed it too.
    store = paths.shown(release.top_folder.parent)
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
            f"These changed both under {store}/ and in vllm/:\n"
            + indented([state.shown(path) for path in sorted(clashes)])
            + "Nothing was written. Carry those edits into the commits in vllm/, "
            f"undo them under {store}/, and export again."
        )

    # The list goes last and removals after it: it never names a missing file.
    if listing not in edited and (order or series.path(release).exists()):
        wanted[listing] = File(series.render(release, order))
    report = []
    for path, file in wanted.items():
        if path not in edited and state.on_disk(path) != state.fingerprint(file):
            files.write(paths.PATCHES / path, file.data, file.mode)
            others = ", ".join(shared_with.get(path, []))
            note = f", shared with {others}" if others else ""
            report.append(f"Wrote {state.shown(path)}{note}")
    for path in sorted(gone):
        (paths.PATCHES / path).unlink(missing_ok=True)
        report.append(f"Removed {state.shown(path)}")

    for path, text in last.records.items():
        files.write(paths.PATCHES / path, text.encode())

    stored = {path: state.on_disk(path) for path in wanted}
    stored |= {path: last.stored.get(path) for path in edited}
    State(last.release, last.base, head, stored, last.overlay).save(paths.TREE)
    if edited:
        kept = ", ".join(sorted(edited))
        report.append(f"Kept edits under {store}/ ({kept}); run `make tree`.")
    return report


def _last_seen(last: State, release: Release, path: str) -> str | None:
    """A file's fingerprint when both sides last agreed.

    A release's new copy of a shared file starts from that file's.
    """
    own = f"{state.stored_name(release.own_files)}/"
    names = [path]
    if path.startswith(own):
        places = added_files.places(release, path.removeprefix(own))
        names = [state.stored_name(place) for place in places]
    return next((last.stored[name] for name in names if name in last.stored), None)


def _added_by_others(release: Release) -> dict[str, list[str]]:
    """The stored files that other releases use, each with those releases."""
    users: dict[str, list[str]] = {}
    for other in [] if release.overlay else pin.load_all():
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
