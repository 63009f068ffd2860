"""Choosing a path, a register tile and cache blocks for a problem on a CPU."""

from __future__ import annotations

from dataclasses import dataclass, fields
from math import isqrt, prod
from typing import NamedTuple

from tilery.catalog import Instruction, Target
from tilery.errors import TileryError
from tilery.kernels.cpu.packing import WIDEST_TILE, block_depth, few_columns, panel_width, panels_for
from tilery.kernels.cpu.recipe import A_CAPACITY, B_CAPACITY, MOST_ROWS, SUMS_CAPACITY, Geometry, Path, Recipe
from tilery.kernels.problem import Problem, Storage
from tilery.kernels.selection import Engine, choose_engine, sum_format
from tilery.lang import ceil_div, round_up

TALLEST = 6  # with a panel's width, this fills three quarters of the registers on every CPU
DOT_ROWS = 12  # beyond this many rows, transposing B pays
ROUNDING_ROWS = 48  # beyond this many, rounding B to a faster type pays
RESTAGE_ROWS = 256  # beyond this many, widening packed weights once for a block beats widening them in each tile
WORK_PER_THREAD = 12_000  # instructions that repay waking a thread
TASK_COST = 30_000  # multiply-adds that a task's start is worth
UNEVENNESS = 0.06  # of a task: how far behind the slowest core falls, which smaller tasks make up for


@dataclass(frozen=True)
class Schedule:
    """How a CPU matmul is cut up. Whatever is left out is chosen for the target and the problem."""

    rows: int | None = None  # of the tile held in registers
    columns: int | None = None
    block_m: int | None = None  # the most rows of one task
    block_n: int | None = None  # the block of B that stays in the L2 cache
    block_k: int | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None and (type(value) is not int or value < 1):
                raise TileryError(f"a schedule's {each.name} must be a positive integer, not {value!r}")


class Plan(NamedTuple):
    recipe: Recipe
    geometry: Geometry[int]
    problem: Problem  # as the kernel sees it
    transposed: bool  # whether that is the transpose of what was asked
    programs: int
    threads: int
    work: int  # roughly, in instructions


def plan(
    problem: Problem, target: Target, threads: int, schedule: Schedule | None = None, instruction: str | None = None
) -> Plan:
    schedule = schedule or Schedule()
    transposed = _better_transposed(problem, target)
    if transposed:
        problem = problem.T
    recipe = _recipe(problem, target, schedule, instruction)
    m, n, k = problem.m, problem.n, problem.k
    each, batches = recipe.engine.instruction, prod(problem.batch)
    # Reading an operand costs about as much as a few rows of arithmetic on it.
    work = batches * (m + 3) * (n + 8) * (k + 8) // (each.m * each.n * each.k)
    threads = max(1, min(threads, work // WORK_PER_THREAD))
    geometry, tasks = _geometry(problem, recipe, schedule, ceil_div(threads, batches) if threads > 1 else 1)
    return Plan(recipe, geometry, problem, transposed, batches * tasks, min(threads, batches * tasks), work)


def _better_transposed(problem: Problem, target: Target) -> bool:
    if problem.b.panels:
        return False
    few = few_columns(target, sum_format(problem.a.format, problem.b.format))
    if min(problem.m, problem.n) <= few:
        return problem.n < problem.m
    return problem.out.storage(problem.m, problem.n).order == "columns"


def _recipe(problem: Problem, target: Target, schedule: Schedule, name: str | None) -> Recipe:
    m, n, k = problem.m, problem.n, problem.k
    a, b = problem.a.storage(m, k), problem.b.storage(k, n)
    path, engine = _path(problem, b, target, name)
    instruction = engine.instruction
    heights, width = _register_tile(m, path, instruction, target, schedule)
    if b.panels and width > WIDEST_TILE * b.panels.width:
        raise TileryError(f"a tile of a packed operand has at most {WIDEST_TILE * b.panels.width} columns, not {width}")
    panels = b.panels if b.panels and path == "packed" else panels_for(instruction.b.format, instruction.k, width)
    out, bias = (
        matrix and Storage(matrix.format, "rows" if matrix.storage(1, n).order == "rows" else "strided")
        for matrix in (problem.out, problem.bias)
    )
    assert out
    if path == "dot":
        depth = max(instruction.k, 64 // b.format.bytes)  # a cache line of each column
    elif path == "in place":
        depth = instruction.k
    else:
        steps = 2 if target.vector_bytes == 64 or instruction.m > 1 else 4
        depth = max(steps * instruction.k, panels.group)
    strips = 2 if path == "staged" or (path == "packed" and m > heights[-1]) else 1
    return Recipe(target, engine, path, a, b, out, bias, problem.activation, heights, width, depth, panels, strips)


def _path(problem: Problem, b: Storage, target: Target, name: str | None) -> tuple[Path, Engine]:
    formats, m = (problem.a.format, b.format), problem.m
    # Rounding a whole operand pays only when many rows share the result.
    staged = choose_engine(target, *formats, problem.precision if m > ROUNDING_ROWS or name else "exact", name=name)
    if b.panels:
        wanted = staged.instruction.b.format
        restage = wanted is not b.format and (m > RESTAGE_ROWS or wanted.bits < b.format.bits)
        return ("staged" if restage else "packed"), staged
    if b.order == "columns" and m <= DOT_ROWS and not name:
        dot = choose_engine(target, *formats, along_k=True)
        if problem.k >= 2 * dot.instruction.k:
            return "dot", dot
    if b.order == "rows" and m <= TALLEST and not name:
        return "in place", choose_engine(target, *formats, rows=1)
    return "staged", staged


def _register_tile(
    m: int, path: Path, instruction: Instruction, target: Target, schedule: Schedule
) -> tuple[tuple[int, ...], int]:
    together = instruction.m
    few = m <= 2 and not schedule.rows
    if path == "dot":
        tallest, width = (m, 8 // m) if few else (4, target.registers // 8)
    elif few and path != "staged":
        # Eight independent sums hide the instruction's latency, and several panels at once stream faster.
        tallest, width = round_up(m, together), max(8 // m * instruction.n, panel_width(target, instruction.c.format))
    else:
        tallest, width = TALLEST, panel_width(target, instruction.c.format)
    tallest, width = schedule.rows or tallest, schedule.columns or width
    least = instruction.n if path == "dot" else instruction.c.width
    if tallest % together or width < least or width.bit_count() != 1:
        raise TileryError(
            f"a {tallest}x{width} tile does not suit {instruction.name}: its rows must be a multiple of {together}, "
            f"and its columns a power of two from {least}"
        )
    rows, columns = tallest // together, width // instruction.n
    needed = rows * columns + min(rows, columns) + 1
    if needed > target.registers:
        raise TileryError(
            f"a {tallest}x{width} tile needs {needed} vector registers with {instruction.name}, "
            f"but {target.name} has {target.registers}"
        )
    shortest, m = (rows + 1) // 2 * together, round_up(m, together)
    if m < shortest or m == tallest <= 2:
        return (m,), width
    return tuple(range(shortest, tallest + 1, together)), width


def _geometry(problem: Problem, recipe: Recipe, schedule: Schedule, threads: int) -> tuple[Geometry[int], int]:
    """The kernel's parameters, and the number of tasks in one batch, for `threads` to share."""
    m, n, k, unit = problem.m, problem.n, problem.k, recipe.column_unit
    block_k, block_n = _blocks(problem, recipe, schedule)
    tallest = recipe.heights[-1]
    slack = 16 + tallest  # rows that staging and the last tile may overhang
    most_rows = min(A_CAPACITY // recipe.staged_a_stride(block_k), MOST_ROWS) - slack
    panel_bytes = round_up(block_k, recipe.panels.depth_unit) * recipe.engine.instruction.b.format.bytes
    if most_rows < 2 * tallest or (recipe.path == "staged" and panel_bytes * block_n > B_CAPACITY):
        raise TileryError(
            f"blocks of {block_k} x {block_n} do not fit: a thread has {A_CAPACITY} bytes for A and {B_CAPACITY} for B"
        )
    most_rows = max(2 * tallest, min(most_rows, schedule.block_m or (1050 if recipe.path == "staged" else 528)))
    row_tasks = ceil_div(m, most_rows)
    kept_rows = slack + (ceil_div(m, row_tasks) if k > block_k else 0)
    most_columns = (SUMS_CAPACITY // kept_rows - 192) // recipe.sum_format.bytes // unit * unit
    row_tasks, task_n = _share(problem, recipe, threads, row_tasks, ceil_div(n, most_columns))
    block_n = round_up(ceil_div(task_n, ceil_div(task_n, block_n)), unit)
    a, b, out, bias = problem.a, problem.b, problem.out, problem.bias or problem.out
    stage_a = recipe.reads_panels and task_n >= 2048 and m > 2 * tallest  # a compact copy, if it is read often
    column_tasks = ceil_div(n, task_n)
    strides = (a.row, a.column, b.row, b.column, out.row, out.column, bias.row, bias.column)
    return Geometry(
        m, n, k, *strides, row_tasks, column_tasks, task_n, block_k, block_n, int(stage_a)
    ), row_tasks * column_tasks


def _blocks(problem: Problem, recipe: Recipe, schedule: Schedule) -> tuple[int, int]:
    """The depth and columns of a block of B."""
    instruction, target = recipe.engine.instruction, recipe.target
    size, k = recipe.b.format.bytes, max(problem.k, 1)
    if recipe.path == "dot":
        # A strip of A stays in the L1 cache.
        depth = 16384 // (recipe.heights[-1] * instruction.a.format.bytes) * (4 if problem.m <= 2 else 1)
        block_k = round_up(ceil_div(k, ceil_div(k, depth)), 64)
        block_n = 1024 if problem.m <= recipe.heights[-1] else 16
    elif recipe.path == "in place":
        # Each row of a block is a stream to the hardware's prefetcher, which follows only a few.
        cached = problem.n * k * size <= target.l2_bytes
        block_k = round_up(min(max(8, (32768 if cached else 8192) // (problem.n * size)), 2048), max(8, instruction.k))
        block_n = 1 << 30
    else:
        block_k = problem.b.block_k or block_depth(k, instruction.b.format, target)
        if recipe.path == "staged":
            block_n = min(target.l2_bytes * 3 // 8, B_CAPACITY) // (
                round_up(block_k, recipe.panels.depth_unit) * instruction.b.format.bytes
            )
        else:
            # This block and the next share the L2 cache. Between few strips, smaller ones stay nearer.
            share = 8 if TALLEST < problem.m <= 16 * TALLEST else 4
            block_n = target.l2_bytes // share // (block_k * size)
    if schedule.block_k and problem.b.panels and schedule.block_k != block_k:
        raise TileryError(f"this operand was packed in blocks of {block_k} along K; leave out the schedule's block_k")
    unit = recipe.column_unit
    return schedule.block_k or block_k, max(1, (schedule.block_n or block_n) // unit) * unit


def _share(problem: Problem, recipe: Recipe, threads: int, row_tasks: int, column_tasks: int) -> tuple[int, int]:
    """At least that many tasks each way, cut so that the slowest thread ends soonest: row tasks, and task columns."""
    m, n, unit = problem.m, problem.n, recipe.column_unit
    if threads == 1:
        return row_tasks, round_up(ceil_div(n, column_tasks), unit)
    # Every task reads, and may stage, its own operands. In columns or rows of arithmetic, that costs about:
    a_cost, b_cost = 8 if recipe.can_read_a_in_place else 24, 24 if recipe.path == "staged" else 6

    def finish_time(cut: tuple[int, int]) -> float:
        rows, columns = cut
        rounds = ceil_div(rows * ceil_div(n, columns), threads) + UNEVENNESS
        height = ceil_div(m, rows) + b_cost
        return rounds * (height * (min(columns, n) + a_cost) + TASK_COST / (problem.k + 8))

    most = max(row_tasks, m // (2 * recipe.heights[-1]))
    least = round_up(row_tasks, threads)
    choices = {*range(row_tasks, row_tasks + isqrt(threads) + 1), least, 2 * least, 4 * least}
    cuts = [
        (rows, round_up(ceil_div(n, finer * round_up(rows * column_tasks, threads) // rows), unit))
        for rows in sorted(choices)
        for finer in (1, 2, 4, 8)
        if rows <= most
    ]
    return min(cuts, key=finish_time)
