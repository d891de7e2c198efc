"""A measured ratio, its spread and its goal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import median, quantiles

from ...host.errors import say

HEADER = (
    "| Work | Against | Medians | Ratio (quartiles) | Goal |\n|---|---|---|---|---|"
)

STOCK = "Stock CPU build"
"""In a row, the side that has only the CPU patch."""

Pairs = list[tuple[float, float]]
"""Ours and the comparison's, from the same round."""


def in_turn(
    ours: Callable[[], float], theirs: Callable[[], float], rounds: int
) -> Pairs:
    """A pair of measurements for each round.

    Each side goes first in every other round.
    """
    pairs = []
    for number in range(rounds):
        early = theirs() if number % 2 else None
        pairs.append((ours(), theirs() if early is None else early))
    return pairs


@dataclass(frozen=True)
class Figure:
    work: str
    against: str
    pairs: Pairs
    unit: str
    at_most: float | None = None
    """The goal for ours divided by theirs."""
    speed: float | None = None
    """The goal for how many times as fast ours is."""

    @property
    def ratios(self) -> list[float]:
        """Each round's ratio, the way round that the goal is stated."""
        inverse = self.speed is not None and not self.unit.endswith("/s")
        return [b / a if inverse else a / b for a, b in self.pairs]

    @property
    def quartiles(self) -> list[float]:
        ratios = self.ratios
        return quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3

    @property
    def met(self) -> bool:
        """Whether the median ratio meets the goal."""
        return self._meets(median(self.ratios))

    @property
    def in_doubt(self) -> bool:
        """Whether it is missed, although a quarter of the rounds or more meet it."""
        return not self.met and any(map(self._meets, self.quartiles))

    def _meets(self, ratio: float) -> bool:
        return (self.speed or 0) <= ratio <= (self.at_most or ratio)

    def row(self) -> str:
        """The figure as a row of the Markdown table."""
        ours, theirs = (short(median(side)) for side in zip(*self.pairs, strict=True))
        low, middle, high = (short(ratio, 3) for ratio in self.quartiles)
        goal = f"≤ {self.at_most:g}" if self.at_most else "None"
        if self.speed:
            goal = f"≥ {self.speed:g}"
        cells = [self.work, self.against, f"{ours} and {theirs} {self.unit}"]
        cells += [f"**{middle}** ({low}–{high})" if self.pairs[1:] else f"**{middle}**"]
        return f"| {' | '.join(cells)} | {goal}{'' if self.met else ', missed'} |"


def settled(measure: Callable[[], Iterable[Figure]], most: int = 3) -> list[Figure]:
    """A suite's figures. While one is in doubt, it runs again, `most` times in all.

    No round is thrown away: each figure is over those of all the runs.
    """
    figures = list(measure())
    for _ in range(most - 1):
        if not (doubtful := [figure.work for figure in figures if figure.in_doubt]):
            break
        say(f"Measuring more rounds, as the noise hides: {'; '.join(doubtful)}")
        figures = [
            replace(figure, pairs=figure.pairs + more.pairs)
            for figure, more in zip(figures, measure(), strict=True)
        ]
    return figures


def short(value: float, decimals: int = 2) -> str:
    """The number as text, with fewer decimals the larger it is."""
    if isinstance(value, int):
        return f"{value:,}"
    if value < 0.1:
        return f"{value:.2g}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 3 else decimals}f}"
