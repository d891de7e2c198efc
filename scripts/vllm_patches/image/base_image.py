"""Pins the base image: a tag is resolved once, and its digest recorded."""

import re
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure, say
from ..series.overlay import Overlay
from ..wheel import recipe
from . import containers
from .containers import Tool

DEFAULT = "debian:bookworm-slim"
_RECORD = "base-images.txt"
_HEADER = "# Written by `make image`. Delete a line to resolve its tag again."
_DIGEST = r"sha256:[0-9a-f]{64}"


def pinned(tool: Tool, image: str, overlay: Overlay | None) -> str:
    """The image as `repository@digest`, ready for the build.

    An overlay keeps its own record, which is read before ours.
    """
    if not re.fullmatch(rf"\w[\w.:/-]*(@{_DIGEST})?", image):
        raise Failure(
            f"BASE_IMAGE={image} is not an image's name. "
            "Write name:tag, or name@sha256:<64 hex digits>."
        )
    ours = paths.PATCHES / _RECORD
    record = overlay.folder / _RECORD if overlay else ours
    with files.exclusive("base-images"):
        digest = (
            image.partition("@")[2]
            or _recorded(record, image)
            or _recorded(ours, image)
            or _resolve(tool, image, record)
        )
    exact = f"{containers.repository(image)}@{digest}"
    if not tool.has(exact) and (cause := tool.pull(exact)):
        raise Failure(
            f"Cannot pull the pinned base {exact}:\n  {cause}\n"
            "Log in to its registry, or give a mirror's copy as BASE_IMAGE=name@digest."
        )
    return exact


def _recorded(record: Path, image: str) -> str | None:
    """The digest on record for the tag on this architecture, if any.

    Each architecture has its own line, since some tools give its own digest.
    """
    digests = files.read_record(record, r"\S+ \S+", "name:tag architecture")
    return digests.get(f"{image} {recipe.host()}")


def _resolve(tool: Tool, image: str, record: Path) -> str:
    say(f"Resolving {image}")
    cause = tool.pull(image)
    digest = "" if cause else tool.digest(image)
    if not re.fullmatch(_DIGEST, digest):
        raise Failure(
            f"Cannot pin the base image {image}:\n"
            f"  {cause or 'it has no digest in a registry'}\n"
            "Name one in a registry that you can reach: BASE_IMAGE=host/name:tag."
        )
    files.add_to_record(record, _HEADER, f"{image} {recipe.host()} {digest}")
    say(f"Recorded {digest} in {paths.shown(record)}. Commit that file.")
    return digest
