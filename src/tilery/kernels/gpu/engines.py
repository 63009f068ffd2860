"""Choosing a GPU's matrix instruction for a pair of operands, and what follows from that choice."""

from functools import cache
from math import prod
from typing import Literal, NamedTuple

from tilery import catalog
from tilery import lang as tl
from tilery.catalog import Instruction, Target
from tilery.catalog.models import model
from tilery.catalog.nvidia import lane_products
from tilery.catalog.operands import ue4m3
from tilery.errors import TileryError
from tilery.formats import Format, bf16, e4m3, f32, i8, tf32, u8
from tilery.kernels.selection import sum_format
from tilery.scaled_formats import Scale, ScaledFormat

BLOCK = 32  # the most elements of K whose products are summed before scales are applied


def block_scales(format: ScaledFormat) -> tuple[Scale, ...]:
    """The scales that change along K."""
    return tuple(level for level in format.scales if level.span)


class Side(NamedTuple):
    """One operand as (outer, K): A as it is, and B transposed."""

    stored: ScaledFormat
    format: Format  # that the instruction takes
    layout: tl.Layout
    slot: int = 0  # bits that the instruction gives each element, where that is more than the format's
    # On NVIDIA: whether cp.async brings it to shared memory as it is stored, with K contiguous or `turned`.
    way: Literal["", "copied", "turned"] = ""

    @property
    def bits(self) -> int:
        return self.slot or self.format.bits

    @property
    def rows(self) -> int:
        return self.layout.shape[0]

    @property
    def groups(self) -> int:
        """How many lanes share the K of one row."""
        return prod(dim.size for dim in self.layout.along("lane") if dim.axis == 1)

    @property
    def pitch(self) -> int:
        """Bits for each element in shared memory. 32 six-bit codes are padded to 32 bytes."""
        if self.way:
            return self.stored.element.bits
        return 8 if self.bits == 6 else self.bits

    @property
    def shift(self) -> int:
        """What is taken from each element for an instruction that has no unsigned form."""
        return 128 if (self.stored.element, self.format) == (u8, i8) else 0

    def place(self, lane: tl.Size) -> tuple[tl.Size, tl.Size]:
        """A lane's first row, and which of the groups along K it is."""
        row, group, groups = lane * 0, lane * 0, 1
        for _, size, axis, stride in self.layout.along("lane"):
            if axis == 0:
                row += lane % size * stride
            else:
                group, groups = group + lane % size * groups, groups * size
            lane //= size
        return row, group


class GpuEngine(NamedTuple):
    instruction: Instruction
    a: Side
    b: Side
    promotes: bool = False  # its sums keep few bits, so each step starts from zero and is then added in f32

    @property
    def copies(self) -> bool:
        return bool(self.a.way)

    @property
    def decodes(self) -> bool:
        """Whether one operand stays narrow in shared memory, and is decoded as it is read."""
        return self.a.pitch != self.b.pitch and self.copies

    @property
    def pitch(self) -> int:
        return max(self.a.pitch, self.b.pitch)

    @property
    def is_matrix(self) -> bool:
        return self.instruction.k > 1

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.a, self.b

    @property
    def block(self) -> int:
        """How much of K is summed before the kernel applies scales; 0 if it need not."""
        return 0 if self.instruction.scale_a else _block(self.a.stored, self.b.stored)


def _block(a: ScaledFormat, b: ScaledFormat) -> int:
    spans = [level.span for level in (*a.levels, *b.levels) if level.span]
    return min([BLOCK, *spans]) if spans else 0


def _is_usable(record: Instruction) -> bool:
    """One dense product in registers, with plain sums."""
    if record.unit != "wave" or record.sparse or record.blocks > 1 or record.d or record.product != "multiply":
        return False
    # Without scales, sm_120's forms for 4 and 6 bits would gain nothing from a byte for each element.
    padded = bool(record.a.slot) and not record.scale_a
    return not (padded or record.rounding or record.setting("clamp"))


def _is_imitated(record: Instruction, target: Target) -> bool:
    """Whether ptxas builds it from wider instructions. Widening once, on the way in, is then faster."""
    is_nibbles = record.a.format.is_integer and record.a.format.bits == 4
    return model(record, target).kind == "two_pass" or (is_nibbles and "sm_90" in target.features)


def _takes(operand: Format, given: Format, precision: str) -> bool:
    if operand is given or (operand, given) == (i8, u8):
        return True
    if operand is tf32 or (operand is bf16 and not bf16.holds(given)):
        return precision == operand.name
    # One 8-bit float is never read as another: their zeros, NaNs and infinities differ.
    return operand.holds(given) and operand.bits >= (16 if operand.is_float else 8)


def _scales_suit(record: Instruction, a: ScaledFormat, b: ScaledFormat) -> bool:
    if record.scale_a:
        found = {block_scales(a), block_scales(b)} - {()}
        scale = record.scale_a
        return found == {(Scale(e4m3 if scale.format is ue4m3 else scale.format, scale.span),)}
    return record.k <= (_block(a, b) or record.k)


def _merit(engine: GpuEngine) -> tuple[float, ...]:
    each = engine.instruction
    rate = each.m * each.n * each.k / (each.cycles or 1)
    unchanged = sum(side.format is side.stored.element for side in engine.sides)
    # bf16 has no subnormals among narrower formats' values. Of equal rates, small tiles waste less at edges.
    shifted = sum(side.shift for side in engine.sides)
    return rate, bool(each.scale_a), unchanged, -shifted, each.a.format is bf16, -each.m, each.k


def _spellings(record: Instruction) -> list[str]:
    return [each.lower() for each in (record.name, *record.aliases)]


@cache
def choose_engine(target: Target, a: ScaledFormat, b: ScaledFormat, precision: str, name: str | None) -> GpuEngine:
    """The fastest instruction that rounds no more than `precision` permits, or the one with this `name`."""
    sums = sum_format(*(f32 if each.scales else each.element for each in (a, b)))
    plain = [lane_products(sums)] if target.architecture == "nvidia" and sums.is_float else []
    engines = [
        GpuEngine(
            each,
            Side(a, each.a.format, each.a.layout, each.a.slot),
            Side(b, each.b.format, each.b.layout.transposed(), each.b.slot),
            promotes=bool(model(each, target).result_bits),
        )
        for each in (*catalog.instructions(target), *plain)
        if each.c.format is sums and _is_usable(each) and _scales_suit(each, a, b)
        if name or not _is_imitated(each, target)
        if _takes(each.a.format, a.element, precision) and _takes(each.b.format, b.element, precision)
    ]
    if not engines:
        rounded = "precision='tf32' or 'bf16'" if "sm_80" in target.features else "precision='bf16'"
        lacks_bf16 = target.features == ("sm_75",)
        way = f"permit rounding with {rounded}, or " * (sums is f32 and not lacks_bf16)
        raise TileryError(
            f"{target.name} has no instruction that multiplies {a} by {b} exactly; {way}convert both to f16"
        )
    named = [engine for engine in engines if not name or name.lower() in _spellings(engine.instruction)]
    if not named:
        names = ", ".join(dict.fromkeys(engine.instruction.name for engine in engines))
        raise TileryError(f"{name!r} cannot multiply {a} by {b} on {target.name} here; these can: {names}")
    return max(named, key=_merit)
