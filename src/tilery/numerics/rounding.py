"""Exact steps of floating-point arithmetic, on f64 tiles.

Every term of a matrix engine fits an f64, and is far from its overflow and its subnormals. A `unit`
is a power of two. Adding 1.5 x 2^52 units to a number rounds it to whole units, and infinities and
NaNs pass through unharmed.
"""

import math
from collections.abc import Iterable
from functools import reduce

from tilery import lang as tl
from tilery.formats import Format

_SIGN, _EXPONENT = -(1 << 63), 0x7FF << 52
_ROUNDER = 1.5 * 2.0**52
_HUGE = 2.0**300  # stands for the exponent of an infinity or a NaN


def is_nan(x: tl.Tile) -> tl.Tile:
    return x != x


def is_negative(x: tl.Tile) -> tl.Tile:
    """Whether the sign bit is set, as it is in -0."""
    return x.bitcast(tl.i64) < 0


def times_sign(x: tl.Tile, other: tl.Tile) -> tl.Tile:
    return (x.bitcast(tl.i64) ^ other.bitcast(tl.i64) & _SIGN).bitcast(tl.f64)


def smallest_normal(format: Format) -> float:
    return 2.0 ** (1 - format.bias)


def binade(x: tl.Tile, least: float = 0) -> tl.Tile:
    """The power of two of x's leading bit, or `least` if that is more."""
    power = tl.minimum((x.bitcast(tl.i64) & _EXPONENT).bitcast(tl.f64), _HUGE)
    return tl.maximum(power, least) if least else power


def largest(tiles: Iterable[tl.Tile]) -> tl.Tile:
    found = list(tiles)
    while len(found) > 1:
        found = [*found[2:], tl.maximum(found[0], found[1])]
    return found[0]


def total(tiles: Iterable[tl.Tile]) -> tl.Tile:
    return reduce(tl.Tile.__add__, tiles)


def nearest(x: tl.Tile, unit: tl.Tile) -> tl.Tile:
    """Ties go to even, and a zero is +0."""
    return x + unit * _ROUNDER - unit * _ROUNDER


def down(x: tl.Tile, unit: tl.Tile) -> tl.Tile:
    near = nearest(x, unit)
    return near - tl.where(near > x, unit, 0)


def toward_zero(x: tl.Tile, unit: tl.Tile) -> tl.Tile:
    return times_sign(down(abs(x), unit), x)


def sum_toward_zero(products: Iterable[tl.Tile], unit: tl.Tile) -> tl.Tile:
    """The sum of each `toward_zero`, in half the operations, for terms of up to 22 bits that are below 2^27 units.

    Such a term is never within 2^-22 units below a whole number, so taking nearly half a unit off
    its magnitude and rounding to nearest cuts it. The additions to the running sum do that rounding.
    """
    nearly_half, start = unit * (0.5 - 2.0**-24), unit * _ROUNDER
    return total((start, *(each - times_sign(nearly_half, each) for each in products))) - start


def two_sum(x: tl.Tile, y: tl.Tile) -> tuple[tl.Tile, tl.Tile]:
    """Knuth's: the rounded sum, and exactly what the rounding lost."""
    rounded = x + y
    part = rounded - x
    return rounded, (x - (rounded - part)) + (y - part)


def add_to_odd(x: tl.Tile, y: tl.Tile) -> tl.Tile:
    """The sum with its last bit set if it is inexact, so that rounding it again is like rounding once."""
    rounded, lost = two_sum(x, y)
    bits = rounded.bitcast(tl.i64)
    cut = tl.where(is_negative(times_sign(lost, rounded)), bits - 1, bits)
    return tl.where(abs(lost) > 0, (cut | 1).bitcast(tl.f64), rounded)


def sum_to_odd(terms: Iterable[tl.Tile]) -> tl.Tile:
    """The same for any number of finite terms. Their sum is held as parts that do not overlap (Shewchuk)."""
    parts: list[tl.Tile] = []
    for carry in terms:
        for at, part in enumerate(parts):
            carry, parts[at] = two_sum(carry, part)
        parts.append(carry)
    return reduce(add_to_odd, parts)


def overflowed(x: tl.Tile, format: Format) -> tl.Tile:
    """Infinity for whatever is beyond the format's last binade."""
    return x * tl.where(abs(x) >= 2.0 ** (format.bias + 1), tl.full(x.layout, math.inf, tl.f64), 1)


def flushed(x: tl.Tile, format: Format) -> tl.Tile:
    """A subnormal becomes a zero of its sign."""
    return tl.where(abs(x) < smallest_normal(format), x * 0.0, x)


def to_nearest(x: tl.Tile, format: Format, flush: bool = False) -> tl.Tile:
    """IEEE's rounding. If `flush`, it keeps every digit at any exponent, and what is then subnormal becomes zero."""
    unit = binade(x, 0 if flush else smallest_normal(format)) * 2.0**-format.mantissa
    result = overflowed(times_sign(nearest(abs(x), unit), x), format)
    return flushed(result, format) if flush else result


def to_zero(x: tl.Tile, format: Format, fraction_bits: int = 0) -> tl.Tile:
    """Unlike IEEE's rounding toward zero, this overflows to infinity."""
    unit = binade(x, smallest_normal(format)) * 2.0 ** -(fraction_bits or format.mantissa)
    return overflowed(toward_zero(x, unit), format)


def to_odd(x: tl.Tile, format: Format) -> tl.Tile:
    """Cut toward zero, with the last bit set if that lost anything. Subnormals are flushed."""
    bits, dropped = x.bitcast(tl.i64), (1 << 52 - format.mantissa) - 1
    odd = ((bits | (bits & dropped) + dropped) & ~dropped).bitcast(tl.f64)
    return flushed(overflowed(odd, format), format)
