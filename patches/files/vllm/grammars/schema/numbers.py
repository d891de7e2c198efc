# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shape of a number as a regex, or for `multipleOf` as a `%json`.

Some valid spellings are left out:

- An integer has no `.0`, and a number within bounds has no exponent.
- A number differs from an exclusive bound within its first 15 significant digits.
- A number that must not be an integer has up to 7 digits before the point and 8 after.
- Beside `multipleOf`, a bound beyond 2**53 is lowered to that. Where the schema also
  allows other negative numbers, a negative multiple may be impossible to generate.
"""

import json
import math
from decimal import Decimal
from fractions import Fraction

from ..language.dead_ends import unless_empty
from ..language.nodes import (
    NOTHING,
    Lexeme,
    Native,
    Node,
    Text,
    alt,
    both,
    lexeme,
    seq,
    text,
)
from ..memos import memo
from ..regex_reader import whole_match
from .shapes import Shape, exact

Interval = tuple[Fraction | None, Fraction | None]
"""The lowest and the highest number, both included. None is no bound."""

_WHOLE = r"(?:0|[1-9]\d*)"
_PLAIN = rf"{_WHOLE}(?:\.\d+)?"
_EXPONENT = r"(?:[eE][+-]?\d+)?"
# Few enough digits that no parser rounds it to an integer.
_NOT_WHOLE = r"(?:0|[1-9]\d{0,6})\.\d{0,7}[1-9]"
_LARGEST_EXACT = 2**53 - 1
"""The largest bound beside `multipleOf`, since llguidance takes it as a float."""


def intervals(shape: Shape, is_wide: bool = False) -> list[Interval]:
    """The intervals that hold the shape's numbers, ignoring `multipleOf`.

    An exclusive bound is moved inwards, far enough that no JSON parser rounds a number
    onto it. With `is_wide` it moves by next to nothing.
    """

    def closed(bound: tuple[Fraction, bool] | None, sign: int) -> Fraction | None:
        if bound is None:
            return None
        number, is_exclusive = sign * bound[0], bound[1]
        if shape.is_integer:
            number = Fraction(
                math.floor(number) + 1 if is_exclusive else math.ceil(number)
            )
        elif is_exclusive:
            size = Decimal(abs(float(number)) or 1e-15).adjusted() - 14
            number += Fraction(10) ** (-400 if is_wide else size)
        return sign * number

    holes = [(exact(value), True) for value in sorted(set(shape.not_values))]
    found = []
    for start, end in zip([None, *holes], [*holes, None], strict=True):
        lows = [n for b in (shape.low, start) if (n := closed(b, 1)) is not None]
        highs = [n for b in (shape.high, end) if (n := closed(b, -1)) is not None]
        if not lows or not highs or max(lows) <= min(highs):
            found.append((max(lows, default=None), min(highs, default=None)))
    return found


def listed(value: float) -> Node:
    """A regex for one number. A whole one can always be written without a point."""
    spellings = [json.dumps(value)]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        spellings.append(str(int(value)))
    return alt(map(Text, spellings))


def regex(shape: Shape) -> Node:
    """A regex for the numbers of a shape that has no `multiples`."""
    return alt(_between(*interval, shape.is_integer) for interval in intervals(shape))


def multiples(shape: Shape) -> Node:
    """The part of a rule for a shape that has `multiples`. Raises `Refusal`."""
    steps = [exact(schema.keywords["multipleOf"]) for schema in shape.multiples]
    steps += [Fraction(1)] if shape.is_integer else []
    step = Fraction(
        math.lcm(*(each.numerator for each in steps)),
        math.gcd(*(each.denominator for each in steps)),
    )
    if shape.is_integer is False:
        raise shape.multiples[0].refusal(
            "multipleOf",
            "it cannot be enforced where integers are ruled out. Use anyOf",
        )
    places = next(n for n in range(400) if (step * 10**n).denominator == 1)
    if step * 10**places >= 10**8 or places > 15:
        raise shape.multiples[0].refusal(
            "multipleOf", "it has over 8 significant digits, or 15 decimals. Round it"
        )
    options = []
    for low, high in intervals(shape):
        for sign, start, end in _by_sign(low, high):
            start = math.ceil(start / step) * step
            if sign and not start:
                start = step
            if end is not None or start > _LARGEST_EXACT:
                end = min(start if end is None else end, Fraction(_LARGEST_EXACT))
                end = math.floor(end / step) * step
            if end is None or start <= end:
                options.append(_native(sign, start, end, step))
    return alt(options)


def _native(sign: str, start: Fraction, end: Fraction | None, step: Fraction) -> Node:
    """The part of a rule for `sign`, then a multiple of `step` within the bounds.

    llguidance has multiples only inside a `%json`, and only without a sign.
    """
    if start == end:
        return Lexeme(Text(sign + _decimal(start)))
    bounds = {"minimum": start, "maximum": end, "multipleOf": step}
    schema = {
        "type": "integer" if step.denominator == 1 else "number",
        **{k: float(v) for k, v in bounds.items() if v is not None},
        "x-guidance": {"whitespace_flexible": False},
    }
    return seq(lexeme(text(sign)), Native(f"%json {json.dumps(schema)}"))


def _by_sign(
    low: Fraction | None, high: Fraction | None
) -> list[tuple[str, Fraction, Fraction | None]]:
    """The interval split at zero: each sign, with the least and most that follow it."""
    zero, found = Fraction(0), []
    if high is None or high >= 0:
        found.append(("", max(low or zero, zero), high))
    if low is None or low < 0:
        found.append(("-", max(-(high or zero), zero), None if low is None else -low))
    return found


@memo
def _between(
    low: Fraction | None, high: Fraction | None, is_integer: bool | None
) -> Node:
    """A regex for the numbers within the bounds, both included."""
    form = {True: _WHOLE, False: _NOT_WHOLE, None: _PLAIN}[is_integer]
    options = []
    for sign, start, end in _by_sign(low, high):
        if not start and end is None:
            options.append(
                whole_match(sign + form + (_EXPONENT if is_integer is None else ""))
            )
            continue
        within = [whole_match(form), *([_at_least(start)] if start else [])]
        beyond = NOTHING if end is None else _above(end)
        found = both(within, [beyond])
        options.append(
            seq(text(sign), unless_empty(found) if is_integer is False else found)
        )
    return alt(options)


def _decimal(number: Fraction) -> str:
    places = next(n for n in range(500) if (number * 10**n).denominator == 1)
    digits = str(int(number * 10**places)).zfill(places + 1)
    return f"{digits[:-places]}.{digits[-places:]}" if places else digits


def _at_least(number: Fraction) -> Node:
    written = _decimal(number)
    same = written.replace(".", r"\.") + ("0*" if "." in written else r"(?:\.0+)?")
    return alt([whole_match(same), _above(number)])


def _above(number: Fraction) -> Node:
    """A regex for the greater numbers. Exact only on texts that match `_PLAIN`."""
    whole, _, fraction = _decimal(number).partition(".")
    head = whole.rstrip("0")
    zeros = len(whole) - len(head)
    forms = [rf"\d{{{len(whole) + 1},}}"]
    forms += [
        rf"{whole[:i]}[{int(digit) + 1}-9]\d{{{len(whole) - i - 1}}}"
        for i, digit in enumerate(head)
        if digit != "9"
    ]
    above = [whole_match(rf"(?:{'|'.join(forms)})(?:\.\d+)?")]
    if zeros:
        ending = whole_match(rf"{head}\d{{{zeros}}}(?:\.\d+)?")
        above.append(both([ending], [whole_match(rf"{whole}(?:\.\d+)?")]))
    forms = [
        f"{fraction[:i]}[{int(digit) + 1}-9]"
        for i, digit in enumerate(fraction)
        if digit != "9"
    ]
    forms.append(f"{fraction}0*[1-9]")
    return alt([*above, whole_match(rf"{whole}\.(?:{'|'.join(forms)})\d*")])
