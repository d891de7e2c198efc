# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The place of a part in the envelope, before the part is rewritten."""

from dataclasses import dataclass
from typing import NamedTuple

from .envelope import Later, Stops
from .parts import Part


class Site(NamedTuple):
    """Where a part stands."""

    number: int
    """The part's, as equal parts count once."""
    stops: Stops
    then: bytes
    """Text that always follows."""


@dataclass(eq=False)
class Slot(Later):
    part: Part
    site: Site
