"""Number formats as declarative records."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

from tilery.errors import unknown

Kind = Literal["float", "signed", "unsigned", "bool", "pointer", "opaque"]

# Which codes of a float are not numbers:
#   ieee    the top exponent holds infinities and NaNs
#   nan     only the all-ones magnitude is NaN (OCP e4m3)
#   fnuz    only the code of negative zero is NaN
#   finite  every code is a number
#   scale   there is no sign, zero or subnormal, and the top code is NaN (e8m0)
Specials = Literal["ieee", "nan", "fnuz", "finite", "scale"]
_SPECIALS_HELD = {"finite": 0, "nan": 1, "fnuz": 1, "scale": 1, "ieee": 2}  # none, NaN, or infinities too


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """How the bits of one element are read. Each format exists once, so `is` compares them."""

    name: str
    kind: Kind
    bits: int
    dtype: str = ""  # the name that NumPy, ml_dtypes and PyTorch give it
    exponent: int = 0
    mantissa: int = 0
    bias: int = 0
    specials: Specials = "ieee"

    def __repr__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        return -(-self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def max(self) -> float:
        """The largest finite value."""
        if not self.is_float:
            return int(2 ** (self.bits - (self.kind == "signed"))) - 1
        top = 2**self.exponent - 1 - (self.specials in ("ieee", "scale")) - self.bias
        return float(2.0**top * (2 - (1 + (self.specials == "nan")) * 2.0**-self.mantissa))

    @property
    def min(self) -> float:
        """The lowest finite value."""
        if self.specials == "scale":
            return self.quantum
        return {"float": -self.max, "signed": -self.max - 1}.get(self.kind, 0)

    @property
    def quantum(self) -> float:
        """The smallest positive value."""
        return 2.0 ** ((self.specials != "scale") - self.bias - self.mantissa) if self.is_float else 1

    def values(self) -> tuple[float, ...]:
        """The value of each code, for a format of at most 8 bits."""
        return _values(self)

    def holds(self, other: Format) -> bool:
        """Whether every value of `other` is exact in this format."""
        if not self.is_float:
            return not other.is_float and self.min <= other.min and other.max <= self.max
        if other.is_float and _SPECIALS_HELD[other.specials] > _SPECIALS_HELD[self.specials]:
            return False
        digits = other.mantissa + 1 if other.is_float else int(other.max).bit_length()
        in_range = self.min <= other.min and other.max <= self.max
        return digits <= self.mantissa + 1 and in_range and other.quantum >= self.quantum


@cache
def _values(format: Format) -> tuple[float, ...]:
    count, fractions = 1 << format.bits, 1 << format.mantissa
    if not format.is_float:
        return tuple(code - count * (code > format.max) for code in range(count))
    if format.specials == "scale":
        return (*(2.0 ** (code - format.bias) for code in range(count - 1)), math.nan)
    steps = (divmod(code, fractions) for code in range(count // 2))
    exact = [
        (fraction + fractions * (power > 0)) * format.quantum * 2 ** max(power - 1, 0) for power, fraction in steps
    ]
    infinite = 2.0 ** math.frexp(format.max)[1]
    half = [each if each <= format.max else math.inf if each == infinite else math.nan for each in exact]
    return (*half, math.nan if format.specials == "fnuz" else -0.0, *(-each for each in half[1:]))


f64 = Format("f64", "float", 64, "float64", 11, 52, 1023)
f32 = Format("f32", "float", 32, "float32", 8, 23, 127)
tf32 = Format("tf32", "float", 32, "", 8, 10, 127)
bf16 = Format("bf16", "float", 16, "bfloat16", 8, 7, 127)
f16 = Format("f16", "float", 16, "float16", 5, 10, 15)
e4m3 = Format("e4m3", "float", 8, "float8_e4m3fn", 4, 3, 7, "nan")
e5m2 = Format("e5m2", "float", 8, "float8_e5m2", 5, 2, 15)
e4m3fnuz = Format("e4m3fnuz", "float", 8, "float8_e4m3fnuz", 4, 3, 8, "fnuz")
e5m2fnuz = Format("e5m2fnuz", "float", 8, "float8_e5m2fnuz", 5, 2, 16, "fnuz")
e2m3 = Format("e2m3", "float", 6, "float6_e2m3fn", 2, 3, 1, "finite")
e3m2 = Format("e3m2", "float", 6, "float6_e3m2fn", 3, 2, 3, "finite")
e2m1 = Format("e2m1", "float", 4, "float4_e2m1fn", 2, 1, 1, "finite")
i64 = Format("i64", "signed", 64, "int64")
i32 = Format("i32", "signed", 32, "int32")
i16 = Format("i16", "signed", 16, "int16")
i8 = Format("i8", "signed", 8, "int8")
i4 = Format("i4", "signed", 4, "int4")
u64 = Format("u64", "unsigned", 64, "uint64")
u32 = Format("u32", "unsigned", 32, "uint32")
u16 = Format("u16", "unsigned", 16, "uint16")
u8 = Format("u8", "unsigned", 8, "uint8")
u4 = Format("u4", "unsigned", 4, "uint4")

ELEMENTS = {record.name: record for record in list(globals().values()) if isinstance(record, Format)}
BY_DTYPE = {record.dtype: record for record in ELEMENTS.values() if record.dtype}
SIGNED = {8: i8, 16: i16, 32: i32, 64: i64}
UNSIGNED = {8: u8, 16: u16, 32: u32, 64: u64}

# These exist only inside scaled formats.
e8m0 = Format("e8m0", "float", 8, "float8_e8m0fnu", 8, 0, 127, "scale")
i6 = Format("i6", "signed", 6)

# These exist only inside kernels.
boolean = Format("bool", "bool", 1)
pointer = Format("ptr", "pointer", 64)


def element(spelling: object) -> Format:
    """The format for a Tilery name, or for a NumPy, ml_dtypes or PyTorch dtype or its name."""
    if isinstance(spelling, Format):
        return spelling
    try:
        return _element(spelling)
    except TypeError:  # not hashable
        raise unknown("element type", spelling, ELEMENTS) from None


@lru_cache(maxsize=256, typed=True)  # printing a NumPy dtype takes longer than a small product
def _element(spelling: object) -> Format:
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling)
    name = name.lower().removeprefix("torch.")
    found = ELEMENTS.get(name) or BY_DTYPE.get("float64" if spelling is float else name)
    if found is None:
        raise unknown("element type", name, ELEMENTS)
    return found


def promote(first: Format, second: Format) -> Format:
    """The narrowest of the two, f32 and f64 that holds both."""
    return next((wide for wide in (first, second, f32) if wide.holds(first) and wide.holds(second)), f64)
