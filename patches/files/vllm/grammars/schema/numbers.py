# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shape of a number as a regex, or for some `multipleOf` as a `%json`.

Some valid spellings are left out:

- An integer has no `.0`, and a number within bounds has no exponent.
- So that it ends, a number has up to 80 digits on each side of the point, beyond those
  that its bounds need, and 3 in its exponent.
- So that no parser takes it for infinity, a number with an exponent of 200 or more has
  one digit before the point, and is at most the largest float.
- A number differs from an exclusive bound within its first 15 significant digits.
- A number that must not be an integer has up to 7 digits before the point and 8 after.
- A multiple has no more decimals than its `multipleOf`.
- Where the last digits do not tell a multiple, as for 15, it stays below 2**53, or is
  the first above its minimum. Where the schema also allows other negative numbers, a
  negative one may be impossible to generate.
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

_MOST_DIGITS = 80
"""An integer of 256 bits has 78."""
_EXPONENT = r"(?:[eE](?:-\d{1,3}|\+?[01]?\d{1,2}))?"
_NEAR_THE_LARGEST_FLOAT = (
    r"\d(?:\.\d{1,20})?[eE]\+?(?:2\d\d|30[0-7])"
    r"|1(?:\.(?:[0-6]\d{0,19}|7|7976931348623157))?[eE]\+?308"
)
# Few enough digits that no parser rounds it to an integer.
_NOT_WHOLE = r"(?:0|[1-9]\d{0,6})\.\d{0,7}[1-9]"
_LARGEST_EXACT = Fraction(2**53 - 1)
"""The largest bound in a `%json`, since llguidance takes it as a float."""
_LARGEST_STEP_TO_BOUND = 10_000
"""Without its point. Under a maximum, llguidance's masks take time in proportion."""
_MOST_ENDINGS = 100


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


def listed(value: float) -> list[str]:
    """The spellings of one number. A whole one can always do without a point."""
    spellings = [json.dumps(value)]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        spellings.append(str(int(value)))
    return spellings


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
    digits = step * 10 ** _places(step)
    endings = _endings(step) if _places(step) <= 15 else None
    if endings is None and (digits >= 10**8 or _places(step) > 15):
        raise shape.multiples[0].refusal(
            "multipleOf", "it has over 8 significant digits, or 15 decimals. Round it"
        )
    options = []
    for low, high in intervals(shape):
        for sign, start, end in _by_sign(low, high):
            start = math.ceil(start / step) * step
            if sign and not start:
                start = step
            if end is not None and start > end:
                continue
            if endings is None:
                options.append(_native(sign, start, end, step))
            else:
                within = _unsigned(start, end, step.denominator == 1 or None)
                options.append(lexeme(seq(text(sign), both([within, endings]))))
    return alt(options)


@memo
def _endings(step: Fraction) -> Node | None:
    """A regex for the step's multiples, if their last digits tell them. Else None.

    It is exact only on texts that are numbers without a sign or an exponent.
    """
    places = _places(step)
    unit = int(step * 10**places)
    width = next((n for n in range(_MOST_DIGITS) if 10**n % unit == 0), None)
    if width is None or 10**width // unit > _MOST_ENDINGS:
        return None
    forms = []
    for ending in range(0, 10**width, unit):
        digits = str(10**width + ending)[1:].rjust(places, "x")
        whole, fraction = digits[: len(digits) - places], digits[len(digits) - places :]
        needed = len(fraction.rstrip("0x"))
        rest = "".join(f"(?:{digit}" for digit in fraction[needed:])
        rest = rf"\.{fraction[:needed]}{rest}{')?' * (places - needed)}"
        forms.append(
            rf"(?:\d*{whole}|{int(whole or 0)})(?:{rest}){'' if needed else '?'}"
        )
    return whole_match("|".join(forms).replace("x", r"\d"))


def _native(sign: str, start: Fraction, end: Fraction | None, step: Fraction) -> Node:
    """The part of a rule for `sign`, then a multiple of `step` within the bounds.

    llguidance has multiples only inside a `%json`, and only without a sign.
    """
    if end is not None or step * 10 ** _places(step) <= _LARGEST_STEP_TO_BOUND:
        end = _LARGEST_EXACT if end is None else min(end, _LARGEST_EXACT)
        end = math.floor(end / step) * step
    if start > _LARGEST_EXACT or (end is not None and start >= end):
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
    options = []
    for sign, start, end in _by_sign(low, high):
        found = _unsigned(start, end, is_integer)
        if not start and end is None and is_integer is None:
            found = seq(found, whole_match(_EXPONENT))
            found = alt([found, whole_match(_NEAR_THE_LARGEST_FLOAT)])
        options.append(seq(text(sign), found))
    return alt(options)


@memo
def _unsigned(start: Fraction, end: Fraction | None, is_integer: bool | None) -> Node:
    """A regex for the numbers from `start` to `end`, with no sign and no exponent."""
    before = _MOST_DIGITS + len(str(int(start))) - 1
    after = _MOST_DIGITS + max(_places(start), _places(end or start))
    whole = rf"(?:0|[1-9]\d{{0,{before - 1}}})"
    forms = {True: whole, False: _NOT_WHOLE, None: rf"{whole}(?:\.\d{{1,{after}}})?"}
    within = [whole_match(forms[is_integer]), *([_at_least(start)] if start else [])]
    beyond = NOTHING if end is None or end >= 10**before else _above(end)
    found = both(within, [beyond])
    return unless_empty(found) if is_integer is False else found


def _places(number: Fraction) -> int:
    """How many decimals the number has."""
    return next(n for n in range(500) if (number * 10**n).denominator == 1)


def _decimal(number: Fraction) -> str:
    places = _places(number)
    digits = str(int(number * 10**places)).zfill(places + 1)
    return f"{digits[:-places]}.{digits[-places:]}" if places else digits


def _at_least(number: Fraction) -> Node:
    written = _decimal(number)
    same = written.replace(".", r"\.") + ("0*" if "." in written else r"(?:\.0+)?")
    return alt([whole_match(same), _above(number)])


def _above(number: Fraction) -> Node:
    """A regex for the greater numbers. Exact only on numbers as JSON writes them."""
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
