"""`make port`: carries what changed in one release's series to another release.

After each patch, the files are a three-way merge: of the target, the source as it was
last ported, and the source today, each with only the patches so far. So it does not
matter whether patches were added, dropped, merged or reordered.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from ..host import files, paths
from ..host.errors import Failure, say
from ..series import added_files, pin, series
from ..series.apply import Applied, apply
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import Changes, File
from ..series.subset import Subsets
from . import carry, checkout, export, imports, merge, port_base, port_headers, state
from .merge import Verdict
from .three_way import Piece

Conflicts = dict[str, Piece]


def port(source: Release, to: str, since: str) -> None:
    """Write the target's series, or leave a rebase in `vllm/` at its first conflict."""
    target = _target(source, to)
    checkout.require_no_work()
    old, new = port_base.load(source, target, since), series.load(source)
    if old == new:
        say(f"{source.version}'s patches have not changed. There is nothing to port.")
        return
    ours, heir = series.load(target), port_headers.heirs(old, new)
    headers = list(_headers(source, target, (ours, old, new), heir))
    added = _added_files(source, target, ours, headers)
    touched = {path for patch in old + new for path in patch.edits}
    sides = [
        _subsets(target, ours, touched),
        _subsets(source, old, touched),
        _subsets(source, new, touched),
    ]
    steps = list(_steps(headers, sides, heir))
    record = state.stored_name(port_base.record_path(source, target.folder))
    with files.exclusive("tree"):
        head = carry.begin(target, Applied({}, []), {record: port_base.record(source)})
        onto, plan = head, []
        for patch, changes, conflicts in steps:
            changes |= {path: added[path] for path in patch.adds}
            head = checkout.commit_series(
                paths.TREE, head, Applied({}, [(patch, changes)])
            )
            plan.append(f"pick {head} {patch.name}")
            if conflicts:
                base = {path: File(each.base) for path, each in conflicts.items()}
                theirs: Changes = {
                    p: File(each.theirs) for p, each in conflicts.items()
                }
                plan.append(f"fixup {carry.commit(patch, base, theirs)} {patch.name}")
        finished = carry.rebase(onto, plan)
    if not finished:
        width = max(len(patch.name) for patch in headers)
        for patch, _, conflicts in steps:
            if conflicts:
                print(Verdict("conflict", sorted(conflicts)).row(patch.name, width))
        raise Failure(merge.how_to_go_on(target.version, target.folder))
    export.export(target.version)
    say(f"vllm/ now holds {target.version}. `make tree` goes back to the default.")


def _target(source: Release, to: str) -> Release:
    others = [each for each in pin.versions() if each != source.version]
    if to not in others:
        raise Failure(
            f"TO= must name another release than {source.version}, one of: "
            f"{', '.join(others) or 'none'}. `make bump` adopts a new one."
        )
    if (target := pin.load(to)).engine != source.engine:
        raise Failure(
            f"{to} has the {target.engine.upper()} engine and {source.version} "
            f"{source.engine.upper()}, which share no hooks. Make the change with "
            f"`make tree RELEASE={to}`."
        )
    return target


def _headers(
    source: Release,
    target: Release,
    sides: tuple[list[Patch], ...],
    heir: dict[str, str],
) -> Iterator[Patch]:
    """The target's patches after the port, without their diffs."""
    ours, old, new = sides
    is_older = Version(target.version) < Version(source.version)
    for name in port_headers.order(ours, old, new, heir):
        mine, base, theirs = (
            [p for p in side if p.name == name]
            + [p for p in side if heir.get(p.name) == name]
            for side in sides
        )
        patch = (
            port_headers.merged(mine, base, theirs[0], is_older) if theirs else mine[0]
        )
        body = patch.body
        for gone in filter(heir.get, patch.field("Needs")):
            body = body.replace(f"Needs: {gone}", f"Needs: {heir[gone]}")
        yield replace(patch, body=body.replace(f"Needs: {name}\n", ""))


def _added_files(
    source: Release, target: Release, before: list[Patch], after: list[Patch]
) -> Changes:
    """The target's added files. For one that it lacks, a copy of the source's own."""
    found = {path: added_files.find(target, path) for p in after for path in p.adds}
    dropped = {path for patch in before for path in patch.adds} - found.keys()
    own = sorted(path for path in dropped if (target.own_files / path).exists())
    if own and (lacked := [path for path in found if not found[path]]):
        raise Failure(
            f"{source.version} adds {', '.join(lacked)}, and no longer "
            f"{', '.join(own)}. Move {target.version}'s own to their new paths in "
            f"{paths.shown(target.own_files)}, or write the new ones there."
        )
    return {
        path: added_files.read(found[path] or added_files.require(source, patch, path))
        for patch in after
        for path in patch.adds
    }


def _subsets(release: Release, patches: list[Patch], also_read: set[str]) -> Subsets:
    """Only the diffs are applied, as the added files may have moved since."""
    diffs = [replace(p, body=re.sub(r"(?m)^Adds:.*", "", p.body)) for p in patches]
    return Subsets(apply(release, diffs, also_read))


def _steps(
    patches: list[Patch], sides: list[Subsets], heir: dict[str, str]
) -> Iterator[tuple[Patch, Changes, Conflicts]]:
    """What each patch changes, and the conflicts that first come with it.

    In the changes, the lines in conflict are as the target has them.
    """
    names, seen = set[str](), set[tuple[str, Piece]]()
    for patch in patches:
        parts = {patch.name, *(name for name in heir if heir[name] == patch.name)}
        names |= parts
        changes, conflicts = Changes(), Conflicts()
        for path in set().union(*(side.edited_by(parts) for side in sides)):
            ours, base, theirs = versions = [side.file(path, names) for side in sides]
            if base == theirs or ours == base:
                changes[path] = ours if base == theirs else theirs
                continue
            pieces = imports.merge(Piece(*(f.data if f else b"" for f in versions)))
            result = Piece.joined(
                Piece.agreed(p.ours) if (path, p) in seen else p for p in pieces
            )
            seen.update((path, piece) for piece in pieces if piece.is_conflict)
            changes[path] = ours and replace(ours, data=result.ours)
            if result.is_conflict:
                conflicts[path] = result
        yield patch, changes, conflicts
