"""The CPU matmul's entry. Each program is a task: one rectangle of the result, in one batch or a few.

Tasks share nothing, so threads never wait for each other. `blocked` runs those with B in panels, and `direct` the rest.
"""

from collections.abc import Sequence

from tilery import lang as tl
from tilery.ir import Function
from tilery.kernels.cpu import blocked, direct
from tilery.kernels.cpu.batches import at_batch, divide
from tilery.kernels.cpu.recipe import Geometry, Recipe


def trace(recipe: Recipe) -> Function:
    """The kernel for any shape. It takes pointers to a, b, out, bias and a batch table, then a `Geometry`."""

    def matmul(a: tl.Tile, b: tl.Tile, out: tl.Tile, bias: tl.Tile, batches: tl.Tile, **sizes: tl.Tile) -> None:
        geometry = Geometry(**sizes)
        tasks = geometry.row_tasks * geometry.column_tasks
        index, task = divide(tl.program_id(), tasks)
        region = _region(recipe, geometry, task)
        if recipe.reads_panels:
            _run(recipe, geometry, region, at_batch(batches, index, (a, b, out, bias)))
            return
        # Small products may take less time than finding their place in the table, so a task takes a run of them.
        index, run = divide(index, divide(geometry.batch + geometry.task_batch - 1, geometry.task_batch)[0])
        first, pointers = run * geometry.task_batch, at_batch(batches, index, (a, b, out, bias))
        strides = geometry.a_batch, geometry.b_batch, geometry.out_batch, geometry.bias_batch
        for at in tl.range(first, tl.minimum(first + geometry.task_batch, geometry.batch)):
            _run(recipe, geometry, region, [each + at * stride for each, stride in zip(pointers, strides, strict=True)])

    params = dict.fromkeys(("a", "b", "out", "bias", "batches"), tl.pointer) | dict.fromkeys(Geometry._fields, tl.i64)
    return tl.trace(matmul, recipe.target, params, "matmul")


def trace_fixed(recipe: Recipe, geometry: Geometry[int], transposed: bool) -> Function:
    """The kernel for one shape. It takes pointers to a, b, out and any bias."""

    def matmul(a: tl.Tile, b: tl.Tile, out: tl.Tile, bias: tl.Tile | None = None) -> None:
        constants = Geometry(*map(tl.scalar, geometry))
        a, b = (b, a) if transposed else (a, b)
        _run(recipe, constants, _region(recipe, constants, tl.program_id()), (a, b, out, out if bias is None else bias))

    names = ("a", "b", "out", "bias") if recipe.bias else ("a", "b", "out")
    return tl.trace(matmul, recipe.target, dict.fromkeys(names, tl.pointer), "matmul")


def _run(recipe: Recipe, geometry: Geometry[tl.Tile], region: tuple[slice, slice], pointers: Sequence[tl.Tile]) -> None:
    (blocked.Task if recipe.reads_panels else direct.Task)(recipe, geometry, region, *pointers).run()


def _region(recipe: Recipe, geometry: Geometry[tl.Tile], index: tl.Tile) -> tuple[slice, slice]:
    """A task's rows and columns."""
    together, unit = recipe.task_row_unit, recipe.column_unit
    (across, down), task_n = divide(index, geometry.row_tasks), divide(geometry.task_n, unit)[0] * unit
    groups = tl.ceil_div(geometry.m, together) if recipe.reads_panels else divide(geometry.m, together)[0]
    top, bottom = (divide(each * groups, geometry.row_tasks)[0] * together for each in (down, down + 1))
    left, right = across * task_n, across * task_n + task_n
    if not recipe.reads_panels:  # the last tasks also take what is less than a tile
        bottom = tl.where(down + 1 == geometry.row_tasks, geometry.m, bottom)
        right = tl.where(across + 1 == geometry.column_tasks, geometry.n, right)
    return slice(top, bottom), slice(left, right)
