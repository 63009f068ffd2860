"""Choosing an instruction and a register tile for quantized weights."""

from __future__ import annotations

from tilery import catalog
from tilery.catalog import Target
from tilery.formats import bf16, f32, f64, i8, i16, i32, u8
from tilery.kernels.codes import as_integers
from tilery.kernels.cpu.decoding import round_depth
from tilery.kernels.problem import Problem
from tilery.kernels.selection import Engine, choose_engine
from tilery.scaled_formats import ScaledFormat

DECODE_ROWS = 24  # beyond this many, an f32 instruction is better fed from a block that is dequantized once
ACTIVATION_BLOCK = 32  # of precision="int8"


def choose(problem: Problem, format: ScaledFormat, target: Target, name: str | None) -> tuple[Engine, bool]:
    """The engine, and whether B is decoded in registers. Otherwise it is dequantized a block at a time."""
    integer = _integer_engine(problem, format, target)
    if integer and name in (None, integer.instruction.name):
        return integer, True
    a = f32 if problem.a.coding else problem.a.format
    # Every element format fits bf16, but an element with its offset taken off does not.
    engine = choose_engine(target, a, f32 if format.offsets else bf16, problem.precision, rows=1, name=name)
    sums_in = engine.instruction.b.format
    return engine, sums_in is bf16 or (sums_in is not f64 and problem.m <= DECODE_ROWS)


def _largest_integer(format: ScaledFormat) -> int | None:
    found = as_integers(format.element)
    if found is None or format.offsets or format.element.bits == 6 or format.block not in (16, 32):
        return None
    return max(map(abs, found[0]))


def _integer_engine(problem: Problem, format: ScaledFormat, target: Target) -> Engine | None:
    """An integer dot product, where both operands are small integers or A may be rounded to them."""
    if problem.a.coding:
        a = _largest_integer(problem.a.coding.format) if problem.a.coding.format.block == format.block else None
    else:
        rounds = problem.precision == "int8" and format.block == ACTIVATION_BLOCK and problem.a.format is not f64
        a = 127 if rounds else None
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
    if not usable:
        return None
    best = max(usable, key=lambda each: (each.c.format is i32, each.b.format is i8))
    return Engine(best, i8, i8, b if best.b.format is u8 else 0)


def register_tile(m: int, target: Target) -> tuple[int, int]:
    """Rows and vectors. Sums take half the registers, and decoding the rest; tall tiles decode least often."""
    rows = m if m <= 2 else 4 if m <= 4 else 8
    return rows, target.registers // 2 // max(rows, 2)


def loop_depth(format: ScaledFormat, rows: int) -> int:
    return max(round_depth(format.element), 16 if rows <= 2 else 8)
