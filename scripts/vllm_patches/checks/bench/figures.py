"""A measured ratio, its spread and its goal."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median, quantiles

STOCK = "Stock CPU build"
"""In a row, the side that has only the CPU patch."""
STRUCTURED = f"{STOCK}, `structured_outputs`"

Pairs = list[tuple[float, float]]
"""Ours and the comparison's, from the same round."""


def in_turn(
    ours: Callable[[], float], theirs: Callable[[], float], rounds: int
) -> Pairs:
    """A pair of measurements for each round. The sides take turns to go first."""
    pairs = []
    for number in range(rounds):
        early = theirs() if number % 2 else None
        pairs.append((ours(), theirs() if early is None else early))
    return pairs


@dataclass(frozen=True)
class Figure:
    work: str
    against: str
    unit: str
    goal: str
    """`≤ 1.1` is for ours divided by theirs, and `≥ 3` for how many times as fast."""
    pairs: Pairs = field(default_factory=list)

    @property
    def quartiles(self) -> list[float]:
        """Those of the rounds' ratios, the way round that the goal is stated."""
        inverse = self.goal[0] == "≥" and not self.unit.endswith("/s")
        ratios = [b / a if inverse else a / b for a, b in self.pairs]
        return quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3

    @property
    def met(self) -> bool:
        """Whether the median ratio meets the goal."""
        ratio, bound = self.quartiles[1], float(self.goal[1:])
        return ratio >= bound if self.goal[0] == "≥" else ratio <= bound

    def cells(self) -> tuple[str, str, str, str, str]:
        """The columns Work, Against, Medians, Ratio and Goal, as Markdown."""
        ours, theirs = (_short(median(side)) for side in zip(*self.pairs, strict=True))
        low, middle, high = (_short(ratio, 3) for ratio in self.quartiles)
        ratio = f"**{middle}** ({low}–{high})" if self.pairs[1:] else f"**{middle}**"
        goal = self.goal if self.met else f"{self.goal}, **missed**"
        return self.work, self.against, f"{ours} and {theirs} {self.unit}", ratio, goal


def _short(value: float, decimals: int = 2) -> str:
    """The number as text, with fewer decimals the larger it is."""
    if isinstance(value, int):
        return f"{value:,}"
    if value < 0.1:
        return f"{value:.2g}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 3 else decimals}f}"
