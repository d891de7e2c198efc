"""The speed ratios as an SVG: a dot for each median, on a logarithmic axis."""

import math
from html import escape

from .figures import Figure, short

_LEFT, _WIDTH, _ROW = 530, 400, 24


def render(figures: list[Figure]) -> str:
    """The SVG's text. Only figures with a speed goal are drawn."""
    speeds = [figure for figure in figures if figure.speed]
    top = max([100.0, *(figure.quartiles[2] for figure in speeds)])
    bottom = _ROW * (len(speeds) + 1.5)

    def x(ratio: float) -> int:
        return round(_LEFT + _WIDTH * math.log(ratio / 0.5) / math.log(top / 0.5))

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
    for number, figure in enumerate(speeds, 2):
        y, (low, middle, high) = number * _ROW, figure.quartiles
        goal = x(figure.speed or 1)
        label = escape(f"{figure.work} / {figure.against}".replace("`", ""))
        parts += [
            f'<text x="{_LEFT}" y="{y + 4}" text-anchor="end">{label}</text>',
            f'<path d="M{goal} {y - 8}v16" stroke="#c60" stroke-width="2"/>',
            f'<path d="M{x(low)} {y}H{x(high)}" stroke="#06c" stroke-width="3"/>',
            f'<circle cx="{x(middle)}" cy="{y}" r="4" fill="#06c"/>',
            f'<text x="{x(high) + 9}" y="{y + 4}">{short(middle)}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 60}" '
        f'height="{bottom + 26}" font-family="sans-serif" font-size="12">\n'
        + "\n".join([*parts, "</svg>\n"])
    )
