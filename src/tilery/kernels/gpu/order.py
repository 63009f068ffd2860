"""What each workgroup and wave computes, in an order that keeps their operands in the L2 cache."""

from math import prod
from typing import NamedTuple

from tilery import lang as tl
from tilery.kernels.gpu.plan import Plan
from tilery.kernels.problem import Problem

Pointers = dict[str, tl.Tile]
Edges = tuple[tl.Index, tl.Index]  # the rows and columns of the result
_BAND = 8  # blocks down that neighbouring workgroups cover before they move across
_DIES = {"cdna3": 8, "cdna4": 8}  # each has its own L2 cache, and workgroups are dealt to them in turn


class Task(NamedTuple):
    pointers: Pointers  # to this product's matrices
    edges: Edges
    corner: tuple[tl.Tile, tl.Tile]  # the first row and column of the workgroup's block
    part: tl.Tile  # of K, where workgroups split it
    wave: tuple[tl.Tile, tl.Tile, tl.Tile]  # this wave's place along M, N and K


def locate(plan: Plan, pointers: Pointers, edges: Edges) -> Task:
    problem, tiling, (rows, columns) = plan.problem, plan.tiling, plan.tiling.block
    down, across = tl.ceil_div(problem.m, rows), tl.ceil_div(problem.n, columns)
    program = _by_die(tl.program_id().to(tl.u32), tiling.programs(problem), _DIES.get(tiling.target.features[0], 1))
    rest, (i, j) = program // (down * across), in_bands(program % (down * across), down, across)
    wave, each = tl.wave_id().to(tl.u32), tiling.waves_m * tiling.waves_n
    return Task(
        at_batch(plan, pointers, rest // tiling.split_k),
        edges,
        (i * rows, j * columns),
        rest % tiling.split_k,
        (wave % each // tiling.waves_n, wave % tiling.waves_n, wave // each),
    )


def at_batch(plan: Plan, pointers: Pointers, batch: tl.Tile) -> Pointers:
    """The pointers, moved to the product at a flat position in the batch."""
    moved = dict(pointers)
    if share := plan.workspace_bytes // prod(plan.problem.batch):
        moved["workspace"] += batch.to(tl.i64) * share
    return at_indices(plan.problem, moved, batch_indices(plan.problem, batch))


def batch_indices(problem: Problem, batch: tl.Tile) -> list[tl.Tile]:
    return [(batch // prod(problem.batch[axis + 1 :]) % size).to(tl.i64) for axis, size in enumerate(problem.batch)]


def at_indices(problem: Problem, pointers: Pointers, indices: list[tl.Tile]) -> Pointers:
    moved = dict(pointers)
    for axis, index in enumerate(indices):
        moved |= {name: moved[name] + index * each.batch[axis] for name, each in problem.matrices.items()}
    return moved


def _by_die(program: tl.Tile, programs: int, dies: int) -> tl.Tile:
    """Renumbered, so that each die's workgroups are consecutive."""
    return first_of(program % dies, programs, dies) + program // dies


def first_of(part: tl.Tile, count: int, parts: int) -> tl.Tile:
    """Where a part starts, when `count` things are shared out as evenly as they can be."""
    each, more = divmod(count, parts)
    return part * each + (tl.minimum(part, more) if more else 0)


def in_bands(block: tl.Tile, down: int, across: int) -> tuple[tl.Tile, tl.Tile]:
    band = min(_BAND, down)
    top, inside = block // (band * across) * band, block % (band * across)
    i, j = inside % band, inside // band
    if short := down % band:
        is_last = top + band > down
        i, j = tl.where(is_last, inside % short, i), tl.where(is_last, inside // short, j)
    return top + i, j
