"""Choosing the instruction for a pair of element types."""

from functools import cache
from typing import NamedTuple

from tilery import catalog
from tilery import lang as tl
from tilery.catalog import Instruction, Target
from tilery.errors import TileryError
from tilery.formats import Format, bf16, f32, f64, i32, tf32
from tilery.kernels.codes import decode, is_coded


class Engine(NamedTuple):
    """An instruction, and how the operands are brought to it."""

    instruction: Instruction
    a: Format  # as the operands are stored
    b: Format
    # Added to each element of B where the instruction wants the other signedness. The kernel takes it out again.
    b_shift: int = 0

    def left(self, tile: tl.Tile) -> tl.Tile:
        return decode(tile, self.a, self.instruction.a.format)

    def right(self, tile: tl.Tile) -> tl.Tile:
        tile = decode(tile, self.b, self.instruction.b.format)
        return tile ^ 0x80 if self.b_shift else tile


def sum_format(a: Format, b: Format) -> Format:
    if not (a.is_float or b.is_float):
        return i32
    return f64 if f64 in (a, b) else f32


@cache
def choose_engine(
    target: Target,
    a: Format,
    b: Format,
    precision: str = "exact",
    along_k: bool = False,
    rows: int = 1 << 30,
    name: str | None = None,
) -> Engine:
    """The instruction that does the most multiply-adds at once, with no more rounding than `precision` permits."""

    def takes(operand: Format, given: Format) -> bool:
        return operand.holds(given) or (precision == "bf16" and operand is bf16)

    engines = []
    for each in catalog.instructions(target):
        if (
            not each.is_plain or each.a.format is tf32 or is_coded(each.a.format)
        ):  # the kernels cannot yet feed the others
            continue
        if each.c.format is not sum_format(a, b) or each.along_k != along_k or not takes(each.a.format, a):
            continue
        if takes(each.b.format, b):
            engines.append(Engine(each, a, b))
        elif target.is_cpu and b.is_integer and b.bits <= each.b.format.bits == 8:
            engines.append(Engine(each, a, b, 128 if b.kind == "signed" else -128))
    names = ", ".join(dict.fromkeys(engine.instruction.name for engine in engines))
    if not engines:
        raise TileryError(f"the catalog has no instruction on {target.name} that multiplies {a} by {b} exactly")
    engines = [engine for engine in engines if name in (None, engine.instruction.name)]
    if not engines:
        raise TileryError(f"{name!r} cannot multiply {a} by {b} on {target.name} here; these can: {names}")

    def merit(engine: Engine) -> tuple[bool, int, bool]:
        each = engine.instruction
        return each.m <= rows, each.m * each.n * each.k, not engine.b_shift

    return max(engines, key=merit)
