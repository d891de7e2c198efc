"""Which patches a port leaves in the target, in which order, with which headers."""

import re
from dataclasses import replace

from ..host.errors import say
from ..series.patch import FIELDS, Patch
from . import three_way
from .three_way import Piece

_FROM_NEWEST = "Upstream-Status: Inappropriate it goes upstream from the newest release"


def heirs(old: list[Patch], new: list[Patch]) -> dict[str, str]:
    """For each patch that is gone, the one that it has become a part of, or "".

    That one says so in `Replaces:`, or has gained most of its lines.
    """
    had = {patch.name: _lines(patch) for patch in old}
    gained = {p.name: _lines(p) - had.get(p.name, set()) for p in new}
    found = {}
    for name in had.keys() - gained.keys():
        stated = [patch.name for patch in new if name in patch.replaces]
        alike = [n for n in gained if 2 * len(gained[n] & had[name]) > len(had[name])]
        found[name] = (stated + alike + [""])[0]
    return found


def _lines(patch: Patch) -> set[bytes]:
    return set(re.findall(rb"(?m)^[+-](?![+-]{2} ).*\w.*", patch.diff))


def order(
    target: list[Patch], old: list[Patch], new: list[Patch], heir: dict[str, str]
) -> list[str]:
    """The target's names with the source's changes. What it went without stays out."""
    ours, base, theirs = ([p.name for p in each] for each in (target, old, new))
    ours = [heir.get(name, name) for name in ours if heir.get(name) not in ours]
    ours = [name for name in dict.fromkeys(ours) if name]
    is_reordered = [n for n in base if n in theirs] != [n for n in theirs if n in base]
    lacked = {heir.get(name, name) for name in base} - set(ours)
    both = (theirs, ours) if is_reordered else (ours, theirs)
    return [name for name in three_way.woven(*both) if name not in lacked]


def merged(
    ours: list[Patch], base: list[Patch], theirs: Patch, is_older: bool
) -> Patch:
    """The header for the target, from those of the patch and of its former parts."""
    if not ours:
        to_send = r"(?m)^Upstream-Status: (Pending|Submitted).*"
        body = re.sub(to_send, _FROM_NEWEST, theirs.body) if is_older else theirs.body
        return replace(theirs, body=body)
    base = base or [theirs]
    sides = (ours[0], base[0], theirs)
    if len(base) == 1 and replace(base[0], diff=theirs.diff) == theirs:
        return ours[0]
    fields = three_way.members(_fields(ours), _fields(base), _fields([theirs]))
    for key in ("Upstream-Status:", "Drop-When:"):
        stated = [[f for f in _fields([side]) if f.startswith(key)] for side in sides]
        kept = three_way.value(*stated) if key == "Drop-When:" else stated[0]
        rest = [field for field in fields if not field.startswith(key)]
        fields = rest + kept if key == "Drop-When:" else kept + rest
    prose = Piece.joined(three_way.merge(Piece(*map(_prose, sides))))
    if prose.is_conflict or len({side.subject for side in sides}) == 3:
        say(f"Both releases have reworded {theirs.name}. It keeps the target's words.")
    return replace(
        theirs,
        author=three_way.value(*(side.author for side in sides)),
        subject=three_way.value(*(side.subject for side in sides)),
        body=f"{prose.ours.decode()}\n" + "\n".join(fields),
    )


def _fields(patches: list[Patch]) -> list[str]:
    lines = (line for patch in patches for line in patch.body.splitlines())
    return [line for line in dict.fromkeys(lines) if re.match(FIELDS, line)]


def _prose(patch: Patch) -> bytes:
    return re.sub(rf"(?m)^{FIELDS}.*\n?", "", patch.body).strip().encode() + b"\n"
