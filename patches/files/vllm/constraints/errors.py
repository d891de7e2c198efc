# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The error for a constraint or a processor that cannot be served."""


class LogitsSpecError(ValueError):
    """A request's constraint or `logits_processors` cannot be served."""


def shorten(text: str) -> str:
    """The text with long lines cut, for a message that quotes a large argument."""
    lines = (
        line if len(line) <= 300 else f"{line[:300]}..." for line in text.split("\n")
    )
    return "\n".join(lines).strip()[:800]
