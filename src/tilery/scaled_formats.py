"""Block-scaled formats as declarative records. Kernels, `quantize` and `dequantize` all read these.

    value = element x (the product of the scales) - (the product of the offsets, if there are any)

Each scale or offset serves `span` consecutive elements along K.
"""

from dataclasses import dataclass, replace
from functools import cache
from math import lcm
from typing import Literal, NamedTuple

from tilery.errors import unknown
from tilery.formats import Format, e2m1, e2m3, e3m2, e4m3, e5m2, e8m0, f16, f32, i4, i6, i8, u4, u8

WHOLE = 0  # the span of a scale that serves a whole column

# How `quantize` picks a block's scale from its elements:
#   exponent  the largest magnitude's exponent, less the element format's top exponent (OCP MX)
#   largest   the largest magnitude becomes the element format's largest value
#   extreme   the element of largest magnitude becomes the format's most negative value (GGUF Q4_0)
Rule = Literal["exponent", "largest", "extreme"]


class Scale(NamedTuple):
    format: Format
    span: int
    divides: bool = False  # some checkpoints store a scale's reciprocal


@dataclass(frozen=True)
class ScaledFormat:
    name: str
    element: Format
    scales: tuple[Scale, ...] = ()  # finest first
    offsets: tuple[Scale, ...] = ()
    rule: Rule | None = None  # None if the format is only ever loaded
    per_tensor: bool = False  # whether `quantize` gives all columns of a matrix the same WHOLE scale

    def __str__(self) -> str:
        return self.name

    @property
    def levels(self) -> tuple[Scale, ...]:
        return self.scales + self.offsets

    @property
    def block(self) -> int:
        """How many elements share all their scales; WHOLE if a column does."""
        return self.scales[0].span if self.scales else WHOLE

    @property
    def unit(self) -> int:
        """K is padded with zeros to a multiple of this."""
        return lcm(32, *(level.span for level in self.levels if level.span))


def _mx(name: str, element: Format) -> ScaledFormat:
    return ScaledFormat(name, element, (Scale(e8m0, 32),), rule="exponent")


nvfp4 = ScaledFormat("nvfp4", e2m1, (Scale(e4m3, 16), Scale(f32, WHOLE)), rule="largest", per_tensor=True)
_Q4_K = (Scale(u8, 32), Scale(f16, 256))

SCALED = {
    format.name: format
    for format in (
        _mx("mxfp4", e2m1),
        _mx("mxfp6_e2m3", e2m3),
        _mx("mxfp6_e3m2", e3m2),
        _mx("mxfp8", e4m3),
        _mx("mxfp8_e5m2", e5m2),
        nvfp4,
        ScaledFormat("int4", i4, (Scale(f16, 32),), rule="extreme"),
        ScaledFormat("int8", i8, (Scale(f16, 32),), rule="largest"),
        ScaledFormat("fp8", e4m3, (Scale(f32, WHOLE),), rule="largest"),
        # Found in checkpoints.
        replace(nvfp4, name="nvfp4_divided", scales=(Scale(e4m3, 16), Scale(f32, WHOLE, divides=True)), rule=None),
        ScaledFormat("fp8_block128", e4m3, (Scale(f32, 128),)),
        ScaledFormat("q4_k", u4, _Q4_K, offsets=_Q4_K),
        ScaledFormat("q6_k", i6, (Scale(i8, 16), Scale(f16, 256))),
    )
}
_ALIASES = {"mxfp8_e4m3": "mxfp8", "mxfp4_e2m1": "mxfp4", "q4_0": "int4", "q8_0": "int8"}


@cache
def unscaled(element: Format) -> ScaledFormat:
    """A narrow float with no scale, so that its packed form can share the scaled formats' kernels."""
    return ScaledFormat(element.name, element)


def find_scaled(name: object) -> ScaledFormat | None:
    if not isinstance(name, str):
        return name if isinstance(name, ScaledFormat) else None
    return SCALED.get(_ALIASES.get(name.lower(), name.lower()))


def quantizable(name: object) -> ScaledFormat:
    found = find_scaled(name)
    if found is None or found.rule is None:
        raise unknown("format to quantize to", name, (each.name for each in SCALED.values() if each.rule))
    return found
