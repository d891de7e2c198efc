"""The code blocks of docs/trainers.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "trainers.md"


def recipe(title, language="python"):
    """The one block in that language under that heading."""
    section = PAGE.read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    (code,) = re.findall(rf"(?ms)^```{language}\n(.*?)^```", section)
    return code
