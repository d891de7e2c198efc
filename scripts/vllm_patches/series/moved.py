"""Where our added files have moved, for overlays that were written before."""

from ..host import files, paths

LIST = paths.PATCHES / "moved.txt"


def load() -> dict[str, list[str]]:
    """The new paths of each old one: several if it was split, or differs by engine."""
    found: dict[str, list[str]] = {}
    for line in files.read_typed(LIST).splitlines() if LIST.exists() else []:
        if words := line.partition("#")[0].split():
            found.setdefault(words[0], []).extend(words[1:])
    return found
