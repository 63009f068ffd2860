"""Decoding narrow weights to 16-bit floats two at a time, in the halves of a word, as NVIDIA's GPUs can.

Shifts and masks take codes that lie 16 bits apart, so the values come out in another order along K.
The other operand is put in that order too, which costs less: it is shared by many columns of weights.
"""

import struct

from tilery import lang as tl
from tilery.catalog import Target
from tilery.formats import Format
from tilery.kernels.gpu.words import cut, join, pick, recast, vector

_BOTH = 0x10001  # times 16 bits, repeats them in each half


def in_decoded_order(values: tl.Tile, bits: int) -> tl.Tile:
    """Words of 16-bit values, in the order in which `decoded` gives codes of `bits` bits."""
    apart, halves = 16 // bits, recast(values, tl.u16)
    starts = (first + at for first in range(0, halves.shape[0], 2 * apart) for at in range(apart))
    return recast(pick([halves], [start + half * apart for start in starts for half in (0, 1)]), tl.u32)


def can_decode(element: Format, to: Format, target: Target) -> bool:
    if "sm_80" not in target.features or to.bits != 16 or element.bits > 8:
        return False
    if element.is_integer:
        return element.bits <= to.mantissa + (element.kind == "signed")
    return element.specials in ("finite", "nan") or (element.exponent, element.bias) == (to.exponent, to.bias)


def decoded(stored: tl.Tile, element: Format, to: Format, codes: int) -> tl.Tile:
    """Words of exact values, from words that have so many `codes` at the bottom of each half."""
    decode = _integers if element.is_integer else _floats
    return join([decode(word, at * element.bits, element, to) for word in cut(stored, 1) for at in range(codes)])


def _code(value: float, format: Format) -> int:
    return int.from_bytes(struct.pack("<e" if format is tl.f16 else "<f", value)[-2:], "little")


def _twice(value: float, format: Format) -> tl.Tile:
    return tl.full(vector(1), _code(value, format) * _BOTH, tl.u32)


def _integers(word: tl.Tile, shift: int, element: Format, to: Format) -> tl.Tile:
    """In the low bits of a power of two whose last place is 1, a code is added to it. That power is then taken away."""
    power, codes = 1 << to.mantissa, word >> shift
    magic, sign = _code(power, to) * _BOTH, (element.kind == "signed") << element.bits - 1
    if element.bits > to.mantissa:  # the sign bit lands in the exponent, where it doubles what is taken away
        low, high = (codes & mask * _BOTH | magic for mask in (sign - 1, sign))
        return tl.nvidia.fma_pairs(high, _twice(-1, to), low, to)
    biased = codes & ((1 << element.bits) - 1) * _BOTH ^ (magic | sign * _BOTH)
    return tl.nvidia.fma_pairs(biased, _twice(1, to), _twice(-power - sign, to), to)


def _floats(word: tl.Tile, shift: int, element: Format, to: Format) -> tl.Tile:
    """With its fields in the wider format's places, a code is too small by a power of two, subnormals included."""
    bits, low = element.bits, to.mantissa - element.mantissa
    largest = (1 << bits - 1) - 1
    if shift > low:
        word, shift = word >> shift - shift % 8, shift % 8
    codes = word & ((1 << bits) - 1 << shift) * _BOTH
    to_sign, to_rest = 16 - bits - shift, low - shift
    if to_sign == to_rest:
        return codes << to_sign
    if to_sign - to_rest >= bits:  # the two copies do not meet, so one multiplication makes both
        moved = codes * (1 << to_sign | 1 << to_rest) & (0x8000 | largest << low) * _BOTH
    else:
        moved = codes << to_sign & 0x8000 * _BOTH | codes << to_rest & (largest << low) * _BOTH
    if element.specials == "nan":  # adding one carries out of that code alone, and the carry fills the exponent
        carry = (moved & 0x7FFF * _BOTH) + (_BOTH << low) >> low + bits - 1 & _BOTH
        moved |= carry * 0x7FFF
    return tl.nvidia.fma_pairs(moved, _twice(2.0 ** (to.bias - element.bias), to), _twice(-0.0, to), to)
