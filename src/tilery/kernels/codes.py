"""Narrow elements to and from their bit patterns, for any format record and any target.

A code sits in the low bits of a byte. Whatever is above it is ignored.
"""

import math

from tilery import lang as tl
from tilery.formats import SIGNED, UNSIGNED, Format, e8m0

_INFINITY, _NAN = 0x7F800000, 0x7FC00000


def is_coded(format: Format) -> bool:
    """Whether the IR has no arithmetic on `format`, so that its elements travel as bytes."""
    return format.bits < 8 or (format.is_float and format.bits == 8)


def container(format: Format) -> Format:
    return tl.u8 if is_coded(format) else format


def decode(codes: tl.Tile, format: Format, to: Format) -> tl.Tile:
    """The values of a tile in `container(format)`. This is right for every code, and exact if `to` holds them."""
    if not is_coded(format):
        return codes.to(to)
    if format.is_integer:
        # x86 cannot shift single bytes, so they are widened first if they are to be widened at all.
        bits = to.bits if tl.target().is_cpu and to.bits in (16, 32) and to is not tl.bf16 else 8
        spare, codes = bits - format.bits, codes.to(UNSIGNED[bits])
        return ((codes << spare).bitcast((SIGNED if format.kind == "signed" else UNSIGNED)[bits]) >> spare).to(to)
    if format is e8m0:
        single = _decode_scale(codes.to(tl.i32))
    elif tl.target().is_cpu and (format.exponent < 5 or format.specials == "ieee"):
        single = _decode_through_f16(codes, format)
    else:
        single = _decode_float(codes.to(tl.i32), format)
    # Every such value fits bf16, so its upper half is all of it.
    return (single.bitcast(tl.u32) >> 16).to(tl.u16).bitcast(tl.bf16) if to is tl.bf16 else single.to(to)


def _decode_scale(codes: tl.Tile) -> tl.Tile:
    # Code 0 is 2^-127, a subnormal, and 255 is NaN: the shift alone would give zero and infinity.
    return tl.where(codes == 255, _NAN, tl.maximum(codes << 23, 1 << 22)).bitcast(tl.f32)


def as_halves(codes: tl.Tile, format: Format, above: int = 0) -> tl.Tile:
    """Codes with their exponent and fraction moved to where f16 keeps them, so that each reads as its value divided
    by `half_unit`. A code has `above` bits above it. Only IEEE's kind of NaN stays one."""
    wide = codes.bitcast(tl.i8).to(tl.i16)
    moved = wide << 8 + above >> 5 - format.exponent if above else wide << 3 + format.exponent
    return (moved & (0x8000 | (1 << format.bits - 1) - 1 << 10 - format.mantissa)).bitcast(tl.f16)


def half_unit(format: Format) -> float:
    return 2.0 ** (15 - format.bias)


def _decode_through_f16(codes: tl.Tile, format: Format) -> tl.Tile:
    halves = as_halves(codes, format, 8 - format.bits)
    if format.specials in ("nan", "fnuz"):
        bits = halves.bitcast(tl.u16)
        is_nan = bits == 0x8000 if format.specials == "fnuz" else (bits & 0x7FFF) == 0x7F << 10 - format.mantissa
        halves = tl.where(is_nan, bits | 0x7FFF, bits).bitcast(tl.f16)
    return halves.to(tl.f32) * half_unit(format)


def _decode_float(codes: tl.Tile, format: Format) -> tl.Tile:
    sign_bit, fraction = 1 << format.bits - 1, format.mantissa
    magnitude = codes & sign_bit - 1
    normal = (magnitude << 23 - fraction) + (127 - format.bias << 23)
    bits = tl.where(magnitude < 1 << fraction, (magnitude.to(tl.f32) * format.quantum).bitcast(tl.i32), normal)
    if format.specials == "ieee":
        bits = tl.where(magnitude >= sign_bit - (1 << fraction), bits | _INFINITY, bits)
    elif format.specials != "finite":
        bits = tl.where(magnitude == sign_bit - 1 if format.specials == "nan" else codes == sign_bit, _NAN, bits)
    return (bits | (codes & sign_bit) << 32 - format.bits).bitcast(tl.f32)


def nearest_integer(x: tl.Tile) -> tl.Tile:
    """f32 to i32, ties to even, for magnitudes below 2^22. Adding 1.5 x 2^23 leaves the integer in the low bits."""
    return (x + 1.5 * 2**23).bitcast(tl.i32) - 0x4B400000


def encode(x: tl.Tile, format: Format) -> tl.Tile:
    """The code of the value nearest each f32, as i32. Ties go to even, and what is too large saturates.

    NaN gives an arbitrary code.
    """
    if format.is_integer:
        return nearest_integer(tl.minimum(tl.maximum(x, format.min), format.max)) & (1 << format.bits) - 1
    magnitude, dropped = tl.minimum(abs(x), format.max), 23 - format.mantissa
    bits = magnitude.bitcast(tl.i32)
    normal = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped) - (
        127 - format.bias << format.mantissa
    )
    code = tl.where(magnitude < 2.0 ** (1 - format.bias), nearest_integer(magnitude * (1 / format.quantum)), normal)
    sign = x.bitcast(tl.i32) >> 31 & 1 << format.bits - 1
    return code | (tl.where(code == 0, 0, sign) if format.specials == "fnuz" else sign)


def magnitude_bits(x: tl.Tile) -> tl.Tile:
    """Integers that order as the magnitudes do, with infinity and then NaN above all the rest."""
    return x.bitcast(tl.i32) & 0x7FFFFFFF


def is_finite(bits: tl.Tile) -> tl.Tile:
    return bits < _INFINITY


def as_integers(format: Format) -> tuple[tuple[int, ...], float] | None:
    """Each code's value as a multiple of one unit, and that unit, if those multiples all fit an i8."""
    multiples = [value / format.quantum for value in format.values()]
    if not all(math.isfinite(each) and -128 <= each <= 127 for each in multiples):
        return None
    return tuple(map(int, multiples)), format.quantum
