"""Cutting a product that runs without panels into blocks of K and tasks."""

from math import prod

from tilery.kernels.cpu.recipe import (
    A_CAPACITY,
    B_CAPACITY,
    MOST_ROWS,
    TASK_PRODUCTS,
    Geometry,
    Recipe,
    Schedule,
    does_not_fit,
)
from tilery.kernels.problem import Problem
from tilery.lang import ceil_div, round_up

_TASK_WORK = 100_000  # instructions, beside which a task's start is nothing


def run_axis(batch: tuple[int, ...]) -> int:
    """The axis of batches that a task runs along: the last that is long."""
    return max(range(len(batch)), key=lambda axis: (min(batch[axis], 64), axis))


def geometry(
    problem: Problem, recipe: Recipe, schedule: Schedule, block_k: int, threads: int, work: int
) -> Geometry[int]:
    (m, n, k), rows, width = problem[:3], recipe.heights[0], recipe.column_unit
    even = round_up(ceil_div(k, ceil_div(max(k, 1), block_k)), max(8, recipe.depth))
    block_k = schedule.block_k or (even if k > block_k * 5 // 4 else k)
    block_k = max(k if recipe.takes_points else min(block_k, k), 1)
    block_k = problem.b.block_k or block_k
    # In whole tiles, and any panels. The last task each way also takes what is left over.
    strips, across = m // rows, max(n // width, 1)
    most_strips, most_across = _most_tiles(problem, recipe, schedule, block_k, strips, across)
    row_tasks, column_tasks = ceil_div(strips, most_strips), ceil_div(across, most_across)

    batches = prod(problem.batch)
    # Several tasks for each thread even out their speeds. But B streams best in long runs of its rows.
    spare = 1 if threads == 1 or (recipe.path == "in place" and k > block_k and n > m) else 4
    wanted = threads * min(max(work // threads // _TASK_WORK, 1), spare)
    wanted = max(wanted, 16 * work // TASK_PRODUCTS)
    if (each := ceil_div(wanted, batches)) > 1:
        tasks = round_up(row_tasks * column_tasks, each)
        # A shallow product mostly writes its result, which goes best in whole rows.
        is_shallow = k <= 32 and m >= 24 * tasks
        if is_shallow or m // row_tasks > n // column_tasks or across == column_tasks:
            row_tasks = min(strips, tasks // column_tasks)
        else:
            column_tasks = min(across, tasks // row_tasks)
    task_n = ceil_div(across, column_tasks) * width

    tasks_across = ceil_div(across * width, task_n)
    found = Geometry(m, n, k, *problem.strides, row_tasks, tasks_across, task_n, block_k, task_n, stage_a=0)
    stride = problem.a.column if recipe.fetches == "a" else problem.b.row
    found = found._replace(ahead=_ahead(block_k, stride), out_ahead=_ahead(rows, problem.out.row))
    if batches == 1:
        return found
    axis = run_axis(problem.batch)
    together = min(batches // wanted, _TASK_WORK * batches // (work + 1)) if row_tasks * column_tasks == 1 else 1
    a, b, out, bias = (each.batch[axis] for each in problem.operands)
    return found._replace(
        batch=problem.batch[axis], task_batch=max(together, 1), a_batch=a, b_batch=b, out_batch=out, bias_batch=bias
    )


def _ahead(rows: int, stride: int) -> int:
    """To the next `rows` rows, or further along rows so long that they are streams of their own."""
    return rows * stride if abs(stride) <= 4096 else 256


def _most_tiles(
    problem: Problem, recipe: Recipe, schedule: Schedule, depth: int, strips: int, across: int
) -> tuple[int, int]:
    """Of one task, down and across: its copies must fit its scratch memory, and should stay in the L2 cache."""
    rows, width, each = recipe.heights[0], recipe.column_unit, recipe.engine.instruction
    room, column_bytes = (
        min(recipe.target.l2_bytes // 4, B_CAPACITY // 2),
        round_up(depth + 1, 64) * each.b.format.bytes,
    )
    most_rows, most_columns = schedule.block_m or problem.m, schedule.block_n or problem.n
    if not recipe.reads_a_directly or recipe.engine.b_shift:
        row_bytes = recipe.staged_a_stride(depth)
        if (2 * rows + 16) * row_bytes > A_CAPACITY:
            raise does_not_fit(depth, width)
        if not recipe.copies_strips:
            most_rows = min(most_rows, MOST_ROWS - rows, room // row_bytes)
    if recipe.path == "copied" and (min(problem.n, 2 * width) + 32) * column_bytes > B_CAPACITY:
        raise does_not_fit(depth, width)
    if recipe.path == "copied":
        # A shallow copy touches little of its padding, and its result is written best in whole rows.
        touched = column_bytes if depth > 32 else depth * each.b.format.bytes
        most_columns = min(most_columns, room // touched, B_CAPACITY // 2 // column_bytes)
    elif strips > 1 and not recipe.columns_first:
        most_columns = min(most_columns, room // (depth * 4 + 1))
    strips, across = min(strips, max(most_rows // rows, 1)), min(across, max(most_columns // width, 1))
    if problem.k > depth:  # each tile's sums are kept between blocks
        kept = max(room // (rows * round_up(width, each.n) * recipe.sum_format.bytes), 1)
        if problem.m > problem.n:
            strips = min(strips, max(kept // across, 1))
        across = min(across, max(kept // strips, 1))
        strips = min(strips, max(kept // across, 1))
    return strips, across
