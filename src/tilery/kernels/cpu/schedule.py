"""Planning a product on a CPU: its recipe, its threads, and for panels their cache blocks and tasks."""

from math import isqrt, prod
from typing import NamedTuple

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.kernels.cpu import amx_recipes, direct_tasks
from tilery.kernels.cpu.batches import batch_table
from tilery.kernels.cpu.packing import block_depth
from tilery.kernels.cpu.recipe import (
    A_CAPACITY,
    B_CAPACITY,
    MOST_ROWS,
    SUMS_CAPACITY,
    TASK_PRODUCTS,
    Geometry,
    Recipe,
    Schedule,
    does_not_fit,
)
from tilery.kernels.cpu.recipes import TALLEST, choose_recipe
from tilery.kernels.problem import Problem
from tilery.lang import ceil_div, round_up

WORK_PER_THREAD = 12_000  # instructions that repay waking a thread
MOST_PRODUCTS = 128  # in the time of one vector instruction: an AMX instruction takes that of many
TASK_COST = 400_000  # multiply-adds that a task's start is worth, with its streams from memory starting cold
UNEVENNESS = 0.06  # of a task: how far behind the slowest core falls, which smaller tasks make up for


class Plan(NamedTuple):
    recipe: Recipe
    geometry: Geometry[int]
    problem: Problem  # as the kernel sees it
    transposed: bool  # whether that is the transpose of what was asked
    programs: int
    threads: int
    work: int  # roughly, in instructions

    @property
    def operand_order(self) -> tuple[int, ...]:
        """Which of the caller's a, b, out and bias the kernel takes as each of its own."""
        return (1, 0, 2, 3) if self.transposed else (0, 1, 2, 3)

    @property
    def batch_table(self) -> list[int]:
        problem = self.problem
        shape = list(problem.batch)
        if self.geometry.batch > 1:
            shape[direct_tasks.run_axis(problem.batch)] = 1
        return batch_table(shape, [each.batch for each in problem.operands])


def plan(
    problem: Problem, target: Target, threads: int, schedule: Schedule | None = None, instruction: str | None = None
) -> Plan:
    schedule = schedule or Schedule()
    if (packed := problem.b.block_k) and schedule.block_k not in (None, packed):
        raise TileryError(f"this operand was packed in blocks of {packed} along K; leave out the schedule's block_k")
    recipe, transposed, block_k = choose_recipe(problem, target, (schedule.rows, schedule.columns), instruction)
    problem = problem.T if transposed else problem
    m, n, k = problem.m, problem.n, problem.k
    each, batches = recipe.engine.instruction, prod(problem.batch)
    # Reading an operand costs about as much as a few rows of arithmetic on it.
    depth = k + (8 if recipe.reads_panels else 1)  # and finishing a tile as much as some steps of K
    work = batches * (m + 3) * (n + 8) * depth // min(each.m * each.n * each.k, MOST_PRODUCTS)
    threads = max(1, min(threads, work // WORK_PER_THREAD))
    if block_k:
        geometry = direct_tasks.geometry(problem, recipe, schedule, block_k, threads, work)
    else:
        geometry = _geometry(problem, recipe, schedule, ceil_div(threads, batches))
    runs = batches // geometry.batch * ceil_div(geometry.batch, geometry.task_batch)
    programs = runs * geometry.row_tasks * geometry.column_tasks
    return Plan(recipe, geometry, problem, transposed, programs, min(threads, programs), work)


def _geometry(problem: Problem, recipe: Recipe, schedule: Schedule, threads: int) -> Geometry[int]:
    """The parameters of a kernel that reads panels, for `threads` to share one batch."""
    m, n, k, unit = problem.m, problem.n, problem.k, recipe.column_unit
    block_k, block_n = _blocks(problem, recipe, schedule)
    least_rows = 2 * max(recipe.heights[-1], recipe.task_row_unit)  # so that even shares leave none too few
    slack = 16 + least_rows  # rows that rounding, staging and the last tile may add
    most_rows = min(A_CAPACITY // recipe.staged_a_stride(block_k), MOST_ROWS) - slack
    panel_bytes = round_up(block_k, recipe.panels.depth_unit) * recipe.engine.instruction.b.format.bytes
    if most_rows < least_rows or (recipe.path == "staged" and panel_bytes * recipe.pieces * block_n > B_CAPACITY):
        raise does_not_fit(block_k, block_n)
    usual_rows = amx_recipes.TASK_ROWS if recipe.uses_amx else 1050 if recipe.path == "staged" else 528
    area = TASK_PRODUCTS // max(k, 1)
    most_rows = max(least_rows, min(most_rows, schedule.block_m or min(usual_rows, isqrt(area))))
    row_tasks = ceil_div(m, most_rows)
    kept_rows = slack + (ceil_div(m, row_tasks) if k > block_k else 0)
    sums_bytes = amx_recipes.SUMS_BYTES if recipe.uses_amx else SUMS_CAPACITY
    most_columns = (sums_bytes // kept_rows - 192) // recipe.sum_format.bytes // unit * unit
    most_columns = min(most_columns, round_up(area // ceil_div(m, row_tasks) + 1, unit))
    row_tasks, task_n = _share(problem, recipe, threads, row_tasks, ceil_div(n, most_columns))
    block_n = round_up(ceil_div(task_n, ceil_div(task_n, block_n)), unit)
    stage_a = task_n >= 2048 and m > least_rows  # a compact copy, if it is read often
    column_tasks = ceil_div(n, task_n)
    return Geometry(m, n, k, *problem.strides, row_tasks, column_tasks, task_n, block_k, block_n, int(stage_a))


def _blocks(problem: Problem, recipe: Recipe, schedule: Schedule) -> tuple[int, int]:
    """The depth and columns of a block of B."""
    instruction, target = recipe.engine.instruction, recipe.target
    size, block_k = (
        recipe.b.format.bytes,
        problem.b.block_k or block_depth(max(problem.k, 1), instruction.b.format, target),
    )
    if recipe.uses_amx:
        block_n = amx_recipes.B_BYTES // (round_up(block_k, 64) * instruction.b.format.bytes * recipe.pieces)
    elif recipe.path == "staged":
        # Shallow blocks leave little of A in the cache, and wider ones write longer runs of the result.
        room = min(target.l2_bytes * (4 if block_k <= 64 else 3) // 8, B_CAPACITY)
        block_n = room // (round_up(block_k, recipe.panels.depth_unit) * instruction.b.format.bytes)
    else:
        # This block and the next share the L2 cache. Between few strips, smaller ones stay nearer.
        share = 8 if TALLEST < problem.m <= 16 * TALLEST or recipe.b.coding else 4
        block_n = target.l2_bytes // share // (block_k * (recipe.b.format.bits if recipe.b.coding else 8 * size) // 8)
    unit = recipe.column_unit
    return schedule.block_k or block_k, max(1, (schedule.block_n or block_n) // unit) * unit


def _share(problem: Problem, recipe: Recipe, threads: int, row_tasks: int, column_tasks: int) -> tuple[int, int]:
    """At least that many tasks each way, cut so that the slowest thread ends soonest: row tasks, and task columns."""
    m, n, unit = problem.m, problem.n, recipe.column_unit
    if threads == 1:
        return row_tasks, round_up(ceil_div(n, column_tasks), unit)
    # Every task reads, and may stage, its own operands. In columns or rows of arithmetic, that costs about:
    a_cost, b_cost = 8 if recipe.can_read_a_in_place else 24, 24 if recipe.path == "staged" else 6
    if recipe.uses_amx:
        a_cost, b_cost = 4 * a_cost, 4 * b_cost

    def finish_time(cut: tuple[int, int]) -> float:
        rows, columns = cut
        rounds = ceil_div(rows * ceil_div(n, columns), threads) + UNEVENNESS
        height = ceil_div(m, rows) + b_cost
        return rounds * (height * (min(columns, n) + a_cost) + TASK_COST / (problem.k + 8))

    most = max(row_tasks, m // (2 * max(recipe.heights[-1], recipe.task_row_unit)))
    least = round_up(row_tasks, threads)
    choices = {*range(row_tasks, row_tasks + isqrt(threads) + 1), least, 2 * least, 4 * least}
    cuts = [
        (rows, round_up(ceil_div(n, finer * round_up(rows * column_tasks, threads) // rows), unit))
        for rows in sorted(choices)
        for finer in (1, 2, 4, 8)
        if rows <= most
    ]
    return min(cuts, key=finish_time)
