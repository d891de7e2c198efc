"""A patch's header as upstream should read it."""

import re

from ..series.patch import FIELDS, Patch

_OWN_FIELDS = rf"(?m)^(?!Bug:){FIELDS}.*\n?"


def subject(patch: Patch) -> str:
    """The patch's subject, or its name if it has none."""
    return patch.subject or patch.name


def body(patch: Patch) -> str:
    """The patch's description without the fields that only a series has."""
    return re.sub(_OWN_FIELDS, "", patch.body).strip()


def description(patch: Patch) -> str:
    """As `body`, and without the `Bug:` lines."""
    return re.sub(r"(?m)^Bug:.*\n?", "", body(patch)).strip()
