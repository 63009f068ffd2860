"""The simplest matmul: one source for any target. Each program computes one tile straight from memory."""

from math import prod

from tilery import lang as tl
from tilery.catalog import Target
from tilery.ir import Function
from tilery.kernels.codes import container
from tilery.kernels.epilogue import finish
from tilery.kernels.problem import Matrix, Problem
from tilery.kernels.selection import Engine


def tile_shape(engine: Engine) -> tuple[int, int]:
    return 2 * engine.instruction.m, 2 * engine.instruction.n


def programs(problem: Problem, engine: Engine) -> int:
    rows, columns = tile_shape(engine)
    return prod(problem.batch) * tl.ceil_div(problem.m, rows) * tl.ceil_div(problem.n, columns)


def trace(problem: Problem, engine: Engine, target: Target) -> Function:
    """The kernel for one fixed shape. It takes pointers to a, b, out and any bias."""
    instruction, (rows, columns) = engine.instruction, tile_shape(engine)
    m, n, k = problem.m, problem.n, problem.k
    ragged = bool(m % rows or n % columns or k % instruction.k)
    across = tl.ceil_div(n, columns)
    tiles = tl.ceil_div(m, rows) * across

    def view(pointer: tl.Tile, matrix: Matrix, *shape: int) -> tl.View:
        rest = tl.program_id() // tiles
        for size, stride in zip(problem.batch[::-1], matrix.batch[::-1], strict=True):
            pointer, rest = pointer + rest % size * stride, rest // size
        return tl.View(pointer, container(matrix.format), shape, (matrix.row, matrix.column))

    def matmul(a: tl.Tile, b: tl.Tile, out: tl.Tile, bias: tl.Tile | None = None) -> None:
        tile = tl.program_id() % tiles if problem.batch else tl.program_id()
        i, j = tile // across * rows, tile % across * columns
        left, right = view(a, problem.a, m, k)[i:], view(b, problem.b, k, n)[:, j:]
        total = tl.Variable(tl.accumulator(instruction, rows, columns))
        for at in tl.range(0, k, instruction.k):
            x = tl.load(left[:, at:], instruction.a.layout.tiled((rows, instruction.k)), ragged)
            y = tl.load(right[at:], instruction.b.layout.tiled((instruction.k, columns)), ragged)
            total.value = tl.mma(engine.left(x), engine.right(y), total.value, instruction)
        added = None
        if bias is not None and problem.bias:
            added = tl.load(view(bias, problem.bias, m, n)[i:, j:], total.value.layout, ragged)
        result = finish(total.value, added, problem.activation, problem.out.format)
        tl.store(view(out, problem.out, m, n)[i:, j:], result, ragged)

    names = ("a", "b", "out", "bias") if problem.bias else ("a", "b", "out")
    return tl.trace(matmul, target, dict.fromkeys(names, tl.pointer), "matmul")
