"""From the waves' sums to the result.

Sums pass through shared memory, a row of tiles at a time. That makes the stores contiguous whatever
the instruction's layout, adds up the parts of K in a fixed order, and lets the epilogue be a loop:
unrolled over a lane's 128 sums, GELU would take longer to compile than all the rest.
"""

from functools import reduce
from math import gcd
from operator import add

from tilery import lang as tl
from tilery.kernels import codes
from tilery.kernels.epilogue import finish
from tilery.kernels.gpu import words
from tilery.kernels.gpu.order import Edges, Pointers, Task, at_batch
from tilery.kernels.gpu.plan import Plan, planes_of
from tilery.kernels.gpu.scales import plane
from tilery.kernels.problem import Problem


def write_sums(plan: Plan, task: Task, sums: tl.Tile, scratch: tl.Tile) -> None:
    tiling, wave = plan.tiling, task.wave
    tile_rows, columns, size = tiling.engine.a.rows, tiling.block[1], sums.format.bytes
    own = ((wave[2] * tiling.waves_m + wave[0]) * tile_rows * columns + wave[1] * tiling.wave_shape[1]) * size
    strides = columns * size, size
    staged = tl.View(scratch + own.to(tl.i64), sums.format, (tile_rows, columns), strides, alignment=words.WIDEST)
    for turn in tl.range(tiling.tiles_m):
        tl.barrier(memory="scratch")
        for row in range(tiling.tiles_m):
            with tl.when(turn == row):
                tl.store(staged, _row_of_tiles(plan, sums, row))
        tl.barrier(memory="scratch")
        _drain(plan, task, scratch, turn.to(tl.u32))


def _drain(plan: Plan, task: Task, scratch: tl.Tile, turn: tl.Tile) -> None:
    """Take each wave's row of tiles out of shared memory, with neighbouring lanes on neighbouring columns."""
    tiling, problem, width = plan.tiling, plan.problem, plan.width
    tile_rows, columns, woven = tiling.engine.a.rows, tiling.block[1], tiling.woven[0]
    count = tiling.waves_m * tile_rows * columns
    top = task.corner[0] + turn // woven * (woven * tile_rows) + turn % woven
    for first in tl.range(0, count, width * tiling.threads):
        at = (first + tl.lane_id() * width).to(tl.u32)
        down = at // columns
        i = top + down // tile_rows * tiling.wave_shape[0] + down % tile_rows * woven
        j = task.corner[1] + at % columns
        with tl.when((at < count) & (i < task.edges[0]) & (j < task.edges[1])):
            total = _added(plan, scratch, at.to(tl.i64), tiling.waves_k, count)
            i, j = i.to(tl.i64), j.to(tl.i64)
            if plan.workspace_bytes:
                place = (task.part.to(tl.i64) * problem.m + i) * problem.n + j
                tl.store(_sums_at(plan, task.pointers["workspace"], place), total)
            else:
                store_finished(plan.problem, total, task.pointers, i, j)


def add_parts(plan: Plan, pointers: Pointers, edges: Edges) -> None:
    """The second launch, where workgroups have split K."""
    (m, n), program = plan.problem[:2], tl.program_id().to(tl.u32)
    pointers = at_batch(plan, pointers, program // plan.finishers)
    at = ((program % plan.finishers).to(tl.i64) * plan.tiling.threads + tl.lane_id()) * plan.width
    i, j = at // n, at % n
    with tl.when((i < words.as_index(edges[0])) & (j < words.as_index(edges[1]))):
        total = _added(plan, pointers["workspace"], at, plan.tiling.split_k, m * n)
        store_finished(plan.problem, total, pointers, i, j)


def _sums_at(plan: Plan, pointer: tl.Tile, at: tl.Tile) -> tl.View:
    format = plan.tiling.engine.instruction.c.format
    return tl.View(pointer + at * format.bytes, format, (1, plan.width), (0, format.bytes), alignment=words.WIDEST)


def _added(plan: Plan, pointer: tl.Tile, at: tl.Tile, parts: int, apart: int) -> tl.Tile:
    layout = tl.Layout.vectors((1, plan.width), plan.width)
    return reduce(add, (tl.load(_sums_at(plan, pointer, at + part * apart), layout) for part in range(parts)))


def _row_of_tiles(plan: Plan, sums: tl.Tile, row: int) -> tl.Tile:
    """One tile's rows, closed up, across the wave's columns."""
    tiling, woven = plan.tiling, plan.tiling.woven[0]
    kept = (dim for dim in sums.layout.dims if dim.axis or dim.hardware != "register")
    dims = tuple(dim if dim.axis else dim._replace(stride=dim.stride // woven) for dim in kept)
    values = sums.values[row * tiling.tiles_n : (row + 1) * tiling.tiles_n]
    return tl.Tile(tl.Layout((tiling.engine.a.rows, tiling.wave_shape[1]), dims), values)


def with_whole_scales(problem: Problem, total: tl.Tile, pointers: Pointers, i: tl.Tile, j: tl.Tile) -> tl.Tile:
    """The sums from row i and column j, times the scales that serve a whole row of A or column of B."""
    for name, planes, first in zip("ab", planes_of(problem), (i, j), strict=True):
        for number, level in enumerate(planes.format.scales if planes else ()):
            if planes and not level.span:
                line = plane(planes, number, pointers[name], 0, first)
                scale = codes.decode(tl.load(line if name == "b" else line.T, total.layout), level.format, total.format)
                total = total / scale if level.divides else total * scale
    return total


def view_of(problem: Problem, name: str, pointers: Pointers, edges: Edges) -> tl.View:
    """The result, or the bias."""
    matrix = problem.matrices[name]
    strides = matrix.row, matrix.column
    apart = strides[: 1 if matrix.column == matrix.format.bytes else 2]
    alignment = gcd(matrix.alignment, words.WIDEST, *apart, *matrix.batch)
    return tl.View(pointers[name], matrix.format, edges, strides, alignment=alignment)


def store_finished(problem: Problem, total: tl.Tile, pointers: Pointers, i: tl.Tile, j: tl.Tile) -> None:
    total = with_whole_scales(problem, total, pointers, i, j)
    bias = tl.load(view_of(problem, "bias", pointers, problem[:2])[i:, j:], total.layout) if problem.bias else None
    result = finish(total, bias, problem.activation, problem.out.format)
    tl.store(view_of(problem, "out", pointers, problem[:2])[i:, j:], result)
