"""Choosing what a CPU kernel is compiled for: its path, its instruction and its register tile."""

from typing import NamedTuple

from tilery.catalog import Instruction, Target
from tilery.errors import TileryError
from tilery.formats import f16, f32
from tilery.kernels.cpu import amx_recipes, coded_recipes, direct_recipes
from tilery.kernels.cpu.direct_recipes import Asked, Way
from tilery.kernels.cpu.packing import few_columns, panel_width, panels_for
from tilery.kernels.cpu.recipe import Path, Recipe
from tilery.kernels.problem import Panels, Problem, Storage
from tilery.kernels.selection import Engine, choose_engine, sum_format

TALLEST = 6  # with a panel's width, this fills three quarters of the registers on every CPU
PAIRED_ROWS = 12  # as RESTAGE_ROWS, for f16 that is paired for AMX
THIN = 128  # panels always pay if every size is beyond this
ROUNDING_ROWS = 48  # beyond this many, rounding B to a faster type pays
RESTAGE_ROWS = 256  # beyond this many, widening packed weights once for a block beats widening them in each tile


class Choice(NamedTuple):
    recipe: Recipe
    transposed: bool  # whether it is for the transposed problem
    block_k: int = 0  # without panels, the depth that its estimate assumed


def choose_recipe(problem: Problem, target: Target, tile: Asked, name: str | None) -> Choice:
    """`tile` and `name` are the rows, columns and instruction that the user asked for, if any."""
    transposed, sides = _better_transposed(problem, target), (problem, problem.T)
    if on_amx := amx_recipes.choose(sides[transposed], target, tile, name):
        return Choice(on_amx, transposed)

    def with_panels() -> Choice:
        return Choice(_with_panels(sides[transposed], target, tile, name), transposed)

    def ways(asked: Asked) -> list[tuple[Way, bool]]:
        flips = (False,) if problem.b.panels else (False, True)
        found = [(way, flip) for flip in flips for way in direct_recipes.ways(sides[flip], target, asked)]
        return sorted(found, key=lambda each: each[0].cycles)

    def without(way: Way, flip: bool) -> Choice:
        return Choice(direct_recipes.recipe_for(way, sides[flip], target), flip, way.block_k)

    # Packed panels are copied into plain rows for each task, so they must be small.
    is_thin = problem.n <= THIN or problem.k <= THIN // 2 if problem.b.panels else min(problem[:3]) <= THIN
    if name or problem.a.coding or problem.b.coding or not (is_thin or (any(tile) and not problem.b.panels)):
        return with_panels()
    (usual, flip), *_ = ways((None, None))
    suited = ways(tile) if any(tile) else [(usual, flip)]
    if is_thin and usual.cycles < direct_recipes.panel_cycles(sides[transposed], target):
        # A schedule's tile applies to the path that would have been chosen, if it fits there.
        for way, side in suited:
            if (way.path, side) == (usual.path, flip):
                return without(way, side)
    try:
        return with_panels()
    except TileryError:
        if not suited:
            raise
        return without(*suited[0])


def _better_transposed(problem: Problem, target: Target) -> bool:
    if problem.b.panels or problem.b.coding or problem.a.coding:
        return not (problem.b.panels or problem.b.coding)  # prepared weights go on the right
    if min(problem.m, problem.n) <= few_columns(target, sum_format(problem.a.format, problem.b.format)):
        return problem.n < problem.m
    return problem.out.storage(problem.m, problem.n).order == "columns"


def _with_panels(problem: Problem, target: Target, tile: Asked, name: str | None) -> Recipe:
    m, n, k = problem.m, problem.n, problem.k
    a, b = problem.a.storage(m, k), problem.b.storage(k, n)
    path: Path
    if b.coding:
        engine, in_registers, digits = coded_recipes.choose(problem, b.coding.format, target, name, not tile[0])
        path = "coded" if in_registers else "staged"
    else:
        (path, engine), digits = _dense_path(problem, b, target, name), 1
    instruction = engine.instruction
    usual = _usual_tile(TALLEST if tile[0] else m, path, instruction, target, digits)
    tallest, width = tile[0] or usual[0], tile[1] or usual[1]
    # Tall tiles of quantized weights come in fewer heights, since each is long to compile.
    row_unit = 2 if path == "coded" and tallest > 4 and tallest % 2 == 0 else instruction.m
    _check_tile(tallest, width, path, instruction, target)
    panels = _panels(b, path, instruction, width)
    if path == "coded" and b.coding:
        depth = coded_recipes.loop_depth(b.coding.format, tallest)
    else:
        steps = 2 if target.vector_bytes == 64 or instruction.m > 1 else 4
        depth = max(steps * instruction.k, panels.group)
    return Recipe(
        *(target, engine, path, a, b, *problem.result_storages(), problem.activation),
        heights=_heights(m, tallest, row_unit),
        width=width,
        depth=depth,
        panels=panels,
        least_strips=_least_strips(m, tallest, path),
        row_unit=row_unit,
        integer_block=b.coding.format.block if b.coding and instruction.a.format.is_integer else 0,
        digits=digits,
    )


def _dense_path(problem: Problem, b: Storage, target: Target, name: str | None) -> tuple[Path, Engine]:
    formats, m = (f32 if problem.a.coding else problem.a.format, b.format), problem.m
    # Rounding a whole operand pays only when many rows share the result.
    precision = problem.precision if (m > ROUNDING_ROWS or name) and not problem.a.coding else "exact"
    staged = choose_engine(target, *formats, precision, name=name)
    if b.panels:
        wanted = staged.instruction.b.format
        # f16 that is paired for AMX takes shuffles to widen, and more registers than a tall tile leaves.
        most_rows = PAIRED_ROWS if b.format is f16 and b.panels.group > 1 else RESTAGE_ROWS
        restage = wanted is not b.format and (m > most_rows or wanted.bits < b.format.bits)
        return ("staged" if restage else "packed"), staged
    return "staged", staged


def _usual_tile(m: int, path: Path, instruction: Instruction, target: Target, digits: int) -> tuple[int, int]:
    if path == "coded":
        rows, vectors = coded_recipes.register_tile(m, digits, instruction, target)
        return rows, vectors * instruction.n
    panel = panel_width(target, instruction.c.format)
    if m <= 2 and path != "staged":
        # Eight independent sums hide the instruction's latency, and several panels at once stream faster.
        return max(m, instruction.m), max(8 // m * instruction.n, panel)
    return TALLEST, panel


def _check_tile(tallest: int, width: int, path: Path, instruction: Instruction, target: Target) -> None:
    least = instruction.n if path == "coded" else instruction.c.width
    if tallest % instruction.m or width < least or width.bit_count() != 1:
        raise TileryError(
            f"a {tallest}x{width} tile does not suit {instruction.name}: its rows must be a multiple of "
            f"{instruction.m}, and its columns a power of two from {least}"
        )
    rows, columns = tallest // instruction.m, width // instruction.n
    needed = rows * columns + min(rows, columns) + 1
    if needed > target.registers:
        raise TileryError(
            f"a {tallest}x{width} tile needs {needed} vector registers with {instruction.name}, "
            f"but {target.name} has {target.registers}"
        )


def _least_strips(m: int, tallest: int, path: Path) -> int:
    if path == "packed" and m > tallest:
        return 8 if m >= 16 * tallest else 2
    return 2 if path == "staged" else 1


def _heights(m: int, tallest: int, unit: int) -> tuple[int, ...]:
    """Every height from half the tallest, so that any number of rows from there up splits into them."""
    shortest, padded = (tallest // unit + 1) // 2 * unit, m + -m % unit
    if padded < shortest or padded == tallest <= 2:
        return (padded,)
    return tuple(range(shortest, tallest + 1, unit))


def _panels(b: Storage, path: Path, instruction: Instruction, width: int) -> Panels:
    if b.coding:
        return Panels(b.coding.width if path == "coded" else width, 1, 32)
    return b.panels if b.panels and path == "packed" else panels_for(instruction.b.format, instruction.k, width)
