"""Bit patterns to the numbers that the models compute with, and back."""

from typing import NamedTuple

from tilery import lang as tl
from tilery.catalog.operands import ue4m3
from tilery.formats import UNSIGNED, Format, e4m3, e8m0, tf32
from tilery.kernels import codes
from tilery.numerics.rounding import binade, smallest_normal

_SMALLEST = 2.0**-149


class Term(NamedTuple):
    """A factor or a product, and the power of two that an engine aligns it by, which is 0 for a zero."""

    value: tl.Tile
    power: tl.Tile

    def times(self, other: Term) -> Term:
        return Term(self.value * other.value, self.power * other.power)


def container(format: Format) -> Format:
    return UNSIGNED[8 * format.bytes]


def term(value: tl.Tile, format: Format) -> Term:
    """A subnormal is aligned by its format's lowest exponent."""
    least = 0 if format is e8m0 else smallest_normal(format)
    return Term(value, tl.where(value == 0, 0, binade(value, least)))


def decode(bits: tl.Tile, format: Format, to: Format) -> tl.Tile:
    """The values of a tile in `container(format)`. A NaN keeps its sign and payload."""
    if format is to:
        return bits.bitcast(to)
    if format is ue4m3:
        bits, format = bits & 0x7F, e4m3
    if format is tf32:
        bits, format = bits >> 13 << 13, tl.f32
    held = bits.bitcast(codes.container(format))
    return _widened(codes.decode(held, format, tl.f32), format) if to is tl.f64 else codes.decode(held, format, to)


def _widened(single: tl.Tile, format: Format) -> tl.Tile:
    if format.exponent < 8:
        return single.to(tl.f64)
    # Subnormals go by way of integers, in case a library has told this thread to read them as zero.
    bits = single.bitcast(tl.i32)
    quantum = ((bits & -(1 << 31)) | 0x3F800000).bitcast(tl.f32).to(tl.f64) * _SMALLEST
    wide = single.to(tl.f64)
    return tl.where(abs(wide) < smallest_normal(tl.f32), (bits & 0x7FFFFF).to(tl.f64) * quantum, wide)


def encode(value: tl.Tile, format: Format) -> tl.Tile:
    """The bits of values that are exact in `format`."""
    if value.format is format or format.is_integer:
        return value.to(format).bitcast(container(format))
    single = value.to(tl.f32)
    if format is tl.f16:
        return single.to(format).bitcast(tl.u16)
    bits = single.bitcast(tl.u32)
    subnormal = (abs(value) + _SMALLEST * 2.0**52).bitcast(tl.u64).to(tl.u32)
    bits = tl.where(bits & 0x7F800000 == 0, bits | subnormal, bits)
    return (bits >> 32 - format.bits).to(container(format))


def nan(like: tl.Tile, code: int, format: Format) -> tl.Tile:
    """A tile like this one, which `encode` turns into the NaN of `format` with this code."""
    own, sign = like.format, code >> format.bits - 1
    payload = (code & (1 << format.mantissa) - 1) << own.mantissa - format.mantissa
    exponent = (1 << own.exponent) - 1 << own.mantissa
    return tl.full(like.layout, sign << own.bits - 1 | exponent | payload, container(own)).bitcast(own)
