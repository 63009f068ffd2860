"""Choosing an instruction and a register tile for quantized weights."""

from typing import NamedTuple

from tilery import catalog
from tilery.catalog import Instruction, Target
from tilery.formats import bf16, f16, f32, f64, i8, i16, i32, u8
from tilery.kernels.codes import as_integers
from tilery.kernels.cpu.decoding import round_depth
from tilery.kernels.problem import Problem
from tilery.kernels.selection import Engine, choose_engine
from tilery.scaled_formats import ScaledFormat

SPLIT_ROWS = 2
DECODE_ROWS = 8  # beyond this many, an f32 instruction is better fed from a block that is dequantized once
ACTIVATION_BLOCK = 32  # of precision="int8"


class Route(NamedTuple):
    engine: Engine
    in_registers: bool  # whether B is decoded there, rather than dequantized a block at a time
    digits: int = 1


def choose(problem: Problem, format: ScaledFormat, target: Target, name: str | None, one_strip: bool) -> Route:
    """`one_strip` says whether a tile may be made as tall as A."""
    a, coding = problem.a.format, problem.a.coding
    if coding:
        largest = _largest_integer(coding.format) if coding.format.block == format.block else None
    else:
        largest = 127 if problem.precision == "int8" and format.block == ACTIVATION_BLOCK and a is not f64 else None
    if integer := _integer_engine(largest, format, target, name):
        return Route(integer, True)
    # Every element format fits bf16, but an element with its offset taken off does not.
    b = f32 if format.offsets else bf16
    splits = one_strip and a in (bf16, f16) and format.element.bits == 4 and problem.m <= SPLIT_ROWS
    # Three integer products of bytes cost less than widening each weight to f32.
    splits = splits and bool(name or choose_engine(target, a, b).instruction.b.format is f32)
    if splits and (integer := _integer_engine(128, format, target, name)):
        return Route(integer, True, digits=3)
    precision = "exact" if format.offsets else problem.precision
    engine = choose_engine(target, f32 if coding else a, b, precision, rows=1, name=name)
    sums_in = engine.instruction.b.format
    return Route(engine, sums_in is bf16 or (sums_in is not f64 and problem.m <= DECODE_ROWS))


def _largest_integer(format: ScaledFormat) -> int | None:
    found = as_integers(format.element)
    if found is None or format.offsets or format.element.bits == 6 or format.block not in (16, 32):
        return None
    return max(map(abs, found[0]))


def _integer_engine(a: int | None, format: ScaledFormat, target: Target, name: str | None) -> Engine | None:
    """An integer dot product for bytes of A up to `a` in magnitude, if B's elements are small integers too."""
    b = _largest_integer(format)
    if a is None or b is None:
        return None
    # With 16-bit sums, each takes half of a block's products, and no pair of shifted ones may saturate.
    sums = (i32, i16) if max(format.block // 2, 4) * a * b <= i16.max else (i32,)
    usable = [
        each
        for each in catalog.instructions(target)
        if (each.m, each.k, each.a.format) == (1, 4, i8) and each.c.format in sums and each.n * 4 == target.vector_bytes
    ]
    usable = [each for each in usable if name in (None, each.name)]
    if not usable:
        return None
    best = max(usable, key=lambda each: (each.c.format is i32, each.b.format is i8))
    return Engine(best, i8, i8, b if best.b.format is u8 else 0)


def register_tile(m: int, digits: int, instruction: Instruction, target: Target) -> tuple[int, int]:
    """Rows and vectors. Sums take about half the registers, and decoding the rest; tall tiles decode least often."""
    if m <= 2:
        return m, target.registers // (4 if digits == 1 else 8 * m)
    tallest = 8 if target.registers == 32 else 4 if instruction.a.format.is_integer else 6
    return (4, target.registers // 8) if m <= 4 else (tallest, 2)


def loop_depth(format: ScaledFormat, rows: int) -> int:
    return max(round_depth(format.element), 16 if rows <= 2 else 8)
