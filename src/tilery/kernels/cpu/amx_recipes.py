"""Choosing AMX for a product, and the shape of its kernel."""

from functools import cache

from tilery import catalog
from tilery.catalog import Instruction, Target
from tilery.catalog.operands import TILE_ROWS
from tilery.errors import TileryError
from tilery.formats import Format, bf16, e8m0, f32
from tilery.kernels.cpu.recipe import Recipe
from tilery.kernels.problem import Matrix, Panels, Problem, Storage
from tilery.kernels.selection import Engine, sum_format
from tilery.scaled_formats import WHOLE, ScaledFormat

SIDE = 2 * TILE_ROWS  # of the 2x2 tiles of sums. With two tiles each of A and B, they take all eight.

# Four tile loads for each 64 cycles of arithmetic are more than the L2 cache delivers, so a strip of A must stay in
# the 48 KiB of L1. That makes blocks of K short, so a task's sums must stay in the 2 MiB of L2, beside its A and B.
STRIP_ROW_BYTES = 1024
TASK_ROWS, SUMS_BYTES, B_BYTES = 384, 1024 * 1024, 256 * 1024

# Below these, AVX-512 is done before AMX's operands are staged and its tiles configured.
LEAST_PRODUCTS = 16384
_LEAST_ROWS = {"panels": 4, "rows": 7, "columns": 13, "strided": 4}  # by B's order
_ROWS_PER_PIECE = 8  # that repay dequantizing a block of B


@cache
def instruction_for(target: Target, a: Format, b: Format) -> Instruction | None:
    """The AMX instruction that multiplies these formats exactly."""
    for each in catalog.instructions(target):
        holds = each.a.format.holds(a) and each.b.format.holds(b) and each.c.format is sum_format(a, b)
        if each.unit == "tiles" and holds:
            return each
    return None


def pieces(format: ScaledFormat) -> int:
    """How many bf16 numbers add up to any dequantized weight exactly, without the scales of whole columns."""
    factors = [format.element, *(each.format for each in format.scales if each.span != WHOLE)]
    digits = sum(x.mantissa + 1 if x.is_float else int(x.max).bit_length() for x in factors if x is not e8m0)
    return -(-(24 if format.offsets else min(digits, 24)) // 8)


def choose(problem: Problem, target: Target, tile: tuple[int | None, int | None], name: str | None) -> Recipe | None:
    """The recipe, if AMX is asked for or is the better engine. `tile` and `name` are what the user asked for."""
    named = next((each for each in catalog.instructions(target) if each.unit == "tiles" and each.name == name), None)
    a, b = problem.a.storage(problem.m, problem.k), problem.b.storage(problem.k, problem.n)
    engine = _engine(problem, target)
    if named and not (engine and engine.instruction is named):
        other = f"{engine.instruction.name} can" if engine else "leave the instruction out"
        raise TileryError(f"{name} cannot multiply these operands exactly, as {a.format} by {b.format}; {other}")
    if not engine or not (named or (name is None and _pays(problem, b, engine.instruction, tile))):
        return None
    instruction = engine.instruction
    group = 4 // instruction.b.format.bytes
    is_ready = b.panels and b.format is instruction.b.format and b.panels.group == group
    panels = b.panels if b.panels and is_ready else Panels(SIDE, group, instruction.k)
    tallest, width = _tile(problem.m, panels, tile)
    return Recipe(
        *(target, engine, "packed" if is_ready else "staged", a, b, *problem.result_storages(), problem.activation),
        heights=tuple(range(TILE_ROWS, tallest + 1, TILE_ROWS)),
        width=width,
        depth=instruction.k,
        panels=panels._replace(width=max(panels.width, width)),
        # A task of a tall product has at least five strips, which then share the prefetching of B.
        least_strips=1 if problem.m <= tallest else 2 if problem.m < 8 * tallest else 5,
        row_unit=TILE_ROWS,
        pieces=pieces(b.coding.format) if b.coding else 1,
    )


def _engine(problem: Problem, target: Target) -> Engine | None:
    a, b = _as_multiplied(problem.a, whole=True), _as_multiplied(problem.b, whole=False)
    if a is None or b is None:
        return None
    found = instruction_for(target, a, b)
    if not found and problem.precision == "bf16" and sum_format(a, b) is f32:
        found = instruction_for(target, bf16, bf16)
    return Engine(found, a, b) if found else None


def _as_multiplied(operand: Matrix, whole: bool) -> Format | None:
    """Scales are folded into bf16 elements. Only B can be cut into pieces, or keep its columns' scales for later."""
    if not operand.coding:
        return operand.format
    format = operand.coding.format
    is_exact = not whole or (pieces(format) == 1 and all(each.span != WHOLE for each in format.scales))
    return bf16 if is_exact and not operand.coding.tiny else None


def _pays(problem: Problem, b: Storage, instruction: Instruction, tile: tuple[int | None, int | None]) -> bool:
    if (laid_out := b.panels or b.coding) and laid_out.width != 2 * SIDE:
        return False  # for a CPU with narrower vectors, so a tile could overhang its last panel
    if any(tile):
        return tile[0] in (TILE_ROWS, SIDE)
    least = _ROWS_PER_PIECE * pieces(b.coding.format) + 1 if b.coding else _LEAST_ROWS[b.order]
    if not b.coding and b.format.bits > instruction.b.format.bits:
        least = TILE_ROWS  # B is rounded first
    m, n, k = problem[:3]
    return m >= least and 2 * k >= instruction.k and m * n * k >= LEAST_PRODUCTS


def _tile(m: int, panels: Panels, asked: tuple[int | None, int | None]) -> tuple[int, int]:
    rows = asked[0] or (SIDE if m > TILE_ROWS and (asked[1] or 0) <= SIDE else TILE_ROWS)
    # One row of tiles takes a whole panel: four sums hide the instruction's latency.
    columns = asked[1] or (SIDE if rows > TILE_ROWS else panels.width)
    if rows not in (TILE_ROWS, SIDE) or columns not in (TILE_ROWS, SIDE, 2 * SIDE) or rows * columns > SIDE * SIDE:
        raise TileryError(f"a {rows}x{columns} tile does not suit AMX's eight registers; use 32x32, 16x64 or less")
    return rows, columns
