"""`make export`: the commits in `vllm/` back into the series."""

import shutil
from dataclasses import replace

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import pin, series, status
from ..series.pin import Release
from ..series.sdist import File
from . import commits, state


def export(version: str) -> None:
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
        if version and version != (held := bumped[0] if bumped else last.release):
            raise Failure(f"vllm/ holds {held}, not {version}. Omit RELEASE.")
        old_order, before = _contents(pin.load(last.release), last.base, last.head)
        if bumped:
            last = _finish_bump(last, *bumped, head)
            before = {path: before[path] for path in before if path in last.stored}
        release = pin.load(last.release)
        _warn_of_ignored_files()
        order, wanted = _contents(release, last.base, head)

        # A file that was edited under patches/ stays, unless vllm/ changed it too.
        listing = f"{release.version}/series"
        gone = before.keys() - wanted.keys() - _added_by_others(release)
        edited = {
            path
            for path in wanted.keys() | gone | {listing}
            if state.on_disk(path) != last.stored.get(path)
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
        changed = []
        for path, file in wanted.items():
            if path not in edited and state.on_disk(path) != state.fingerprint(file):
                files.write(paths.PATCHES / path, file.data, file.mode)
                changed.append(f"Wrote patches/{path}")
        for path in sorted(gone):
            (paths.PATCHES / path).unlink(missing_ok=True)
            changed.append(f"Removed patches/{path}")

        stored = {path: state.on_disk(path) for path in wanted}
        stored |= {path: last.stored.get(path) for path in edited}
        replace(last, head=head, stored=stored).save(paths.TREE)
    if status.PAGE.exists():
        status.write_page()
    say("\n".join(changed) or "The series is up to date.")
    if edited:
        say(
            f"Kept edits under patches/ ({', '.join(sorted(edited))}); run `make tree`."
        )


def _bumped_to(head: str) -> tuple[str, str] | None:
    """The release and the commit that `make bump` has moved the branch onto."""
    if not (target := state.bump_folder() / "target").exists():
        return None
    version, base = target.read_text().split()
    given_up = git.run(paths.TREE, "merge-base", "--is-ancestor", base, head).returncode
    return None if given_up else (version, base)


def _finish_bump(last: state.Sync, version: str, base: str, head: str) -> state.Sync:
    """Write the new release's folder, all at once."""
    waiting = state.bump_folder()
    if (folder := waiting / version).exists():
        if (paths.PATCHES / version).exists():
            raise Failure(
                f"patches/{version} has appeared since the bump. Move it away."
            )
        patches, _ = commits.read(paths.TREE, base, head)
        for stale in folder.glob("*.patch"):
            stale.unlink()
        for patch in patches:
            files.write(folder / patch.name, patch.render())
        order = [patch.name for patch in patches]
        files.write(folder / "series", series.render(pin.load(last.release), order))
        shutil.move(folder, paths.PATCHES / version)
        say(f"Wrote patches/{version}")
    shared = {
        path: mark for path, mark in last.stored.items() if path.startswith("files/")
    }
    started = state.Sync(version, base, base, shared)
    git.output(paths.TREE, "update-ref", state.BASE, base)
    started.save(paths.TREE)
    shutil.rmtree(waiting)
    return started


def _contents(
    release: Release, base: str, head: str
) -> tuple[list[str], dict[str, File]]:
    """The patches' order, and each file by its path under `patches/`."""
    patches, added = commits.read(paths.TREE, base, head)
    contents = {f"files/{path}": file for path, file in added.items()}
    for patch in patches:
        contents[f"{release.version}/{patch.name}"] = File(patch.render())
    return [patch.name for patch in patches], contents


def _added_by_others(release: Release) -> set[str]:
    return {
        f"files/{path}"
        for version in pin.versions()
        if version != release.version
        for patch in series.load(pin.load(version))
        for path in patch.adds
    }


def _warn_of_ignored_files() -> None:
    """Upstream ignores folders such as lib/ and build/, so `git add -A` skips them."""
    options = ["--others", "--ignored", "--exclude-standard"]
    for path in git.text(paths.TREE, "ls-files", *options, "vllm/*.py").splitlines():
        say(f"Not exported, as git ignores it: vllm/{path}. Add it with `git add -f`.")
