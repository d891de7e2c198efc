"""The speed ratios as an SVG: a dot for each median, on a logarithmic axis."""

import math
import re
from html import escape

_LEFT, _WIDTH, _ROW = 590, 340, 24


def render(speeds: list[tuple[str, str, str]]) -> str:
    """The SVG's text, for each row's label and its cells Ratio and Goal."""
    bottom = _ROW * (len(speeds) + 1.5)

    def x(ratio: float) -> int:
        """The axis runs from 0.5 to 100. A ratio beyond it is drawn at its end."""
        return round(_LEFT + _WIDTH * math.log(min(max(2 * ratio, 1), 200), 200))

    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="18" font-weight="bold">Times as fast</text>',
        f'<text x="{_LEFT + 110}" y="18" fill="#c60">| goal</text>',
    ]
    for tick in (1, 2, 5, 10, 20, 50, 100):
        colour = "#555" if tick == 1 else "#ddd"
        parts += [
            f'<path d="M{x(tick)} {_ROW + 4}V{bottom}" stroke="{colour}"/>',
            f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}</text>',
        ]
    for number, (label, ratio, goal) in enumerate(speeds, 2):
        y, label = number * _ROW, escape(label.replace("`", ""))
        found = re.findall(r"[\d.]+", (goal + ratio).replace(",", ""))
        bar, dot, *spread = (x(float(each)) for each in found)
        low, high = spread or (dot, dot)
        parts += [
            f'<text x="{_LEFT}" y="{y + 4}" text-anchor="end">{label}</text>',
            f'<path d="M{bar} {y - 8}v16" stroke="#c60" stroke-width="2"/>',
            f'<path d="M{low} {y}H{high}" stroke="#06c" stroke-width="3"/>',
            f'<circle cx="{dot}" cy="{y}" r="4" fill="#06c"/>',
            f'<text x="{high + 9}" y="{y + 4}">{found[1]}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 60}" '
        f'height="{bottom + 26}" font-family="sans-serif" font-size="12">\n'
        + "\n".join([*parts, "</svg>\n"])
    )
