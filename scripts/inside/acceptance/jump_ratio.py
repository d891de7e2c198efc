"""Measures one request on two plain servers, without `jump_forward` and with it."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from orders import ORDER, check_order

from .column import Column
from .served import Served

ROUNDS = 5


@dataclass(frozen=True)
class Cost:
    steps: float
    seconds: float


def measure(plain: Column) -> tuple[Cost, Cost]:
    """The medians without jumps and with them. The servers take turns."""
    with ExitStack() as stack:
        sides = [
            stack.enter_context(plain.server([], plain.next_log(), jumps))
            for jumps in (False, True)
        ]
        # The first round compiles the schema, and warms the kernels up.
        rounds = [list(map(cost_of_order, sides)) for _ in range(ROUNDS + 1)][1:]
    off, on = (
        Cost(median(c.steps for c in costs), median(c.seconds for c in costs))
        for costs in zip(*rounds, strict=True)
    )
    return off, on


def cost_of_order(served: Served) -> Cost:
    """That of one order of six short fields. Raises if the order is invalid."""
    compact = {"json": ORDER, "disable_any_whitespace": True}
    before, start = served.steps(), time.perf_counter()
    (choice,) = served.choices(structured_outputs=compact, max_tokens=240)
    seconds = time.perf_counter() - start
    check_order(choice["text"])
    return Cost(served.steps() - before, seconds)
