"""The Hopper kernel's epilogue.

An accumulator gives each lane pairs of columns, which would make narrow stores. So each wave passes
its 16 rows through scratch, 128 bytes of each at a time, and reads them back as whole vectors. That
also makes the epilogue a loop, whose activation is compiled once for a few elements.
"""

from __future__ import annotations

from math import gcd

from tilery import lang as tl
from tilery.kernels.codes import container
from tilery.kernels.epilogue import finish
from tilery.kernels.hopper.recipe import ROW_BYTES, STAGING_BYTES, Recipe
from tilery.kernels.problem import Matrix

_ROWS = 16


class Output:
    def __init__(self, recipe: Recipe, out: tl.Tile, bias: tl.Tile | None) -> None:
        self.recipe, self.out, self.bias = recipe, out, bias
        problem = recipe.problem
        # With nothing else to do, rounding first halves the traffic.
        rounds_first = problem.out.format.bytes == 2 and not (problem.bias or problem.activation)
        self.staged = problem.out.format if rounds_first else recipe.instruction.c.format
        self.width, run = ROW_BYTES // self.staged.bytes, 16 // self.staged.bytes
        self.pitch = ROW_BYTES + 8 * self.staged.bytes  # so that the rows written together fall in other banks
        self.layout = tl.Layout.of((4, self.width), lane=[(8, 1, run), (4, 0, 1)], element=[(run, 1, 1)])
        self.memory = tl.scratch(4 * recipe.consumers * STAGING_BYTES)

    def write(self, sums: tl.Tile, wave: tl.Tile, indices: list[tl.Tile], row: tl.Tile, column: tl.Tile) -> None:
        problem, shape, strides = self.recipe.problem, (_ROWS, self.width), (self.pitch, self.staged.bytes)
        staging = tl.View(self.memory + wave * STAGING_BYTES, self.staged, shape, strides, alignment=16)
        for at in tl.range(0, tl.minimum(problem.n - column, self.recipe.columns), self.width):
            for start in range(0, self.recipe.columns, self.width):
                with tl.when(at == start):
                    tl.store(staging, _columns(sums, start, self.width).to(self.staged))
            tl.barrier("wave", "scratch")
            whole = (row + _ROWS <= problem.m) & (column + at + self.width <= problem.n)
            if problem.m % self.recipe.rows or problem.n % self.width:
                with tl.when(~whole):
                    for down in tl.range(0, tl.minimum(problem.m - row, _ROWS), 4):
                        self._finish(staging[down:], self.layout, indices, (row + down, column + at), masked=True)
            else:
                whole = tl.scalar(True)
            with tl.when(whole):
                self._finish(staging, self.layout.tiled(shape), indices, (row, column + at), masked=False)
            tl.barrier("wave", "scratch")

    def _finish(
        self, staging: tl.View, layout: tl.Layout, indices: list[tl.Tile], corner: tuple[tl.Tile, tl.Tile], masked: bool
    ) -> None:
        problem, added = self.recipe.problem, None
        if self.bias is not None and problem.bias:
            added = tl.load(self._view(self.bias, problem.bias, indices, corner), layout, masked)
        result = finish(tl.load(staging, layout), added, problem.activation, problem.out.format)
        tl.store(self._view(self.out, problem.out, indices, corner), result, masked)

    def _view(
        self, pointer: tl.Tile, matrix: Matrix, indices: list[tl.Tile], corner: tuple[tl.Tile, tl.Tile]
    ) -> tl.View:
        for index, stride in zip(indices, matrix.batch, strict=True):
            pointer += index * stride
        size, problem = matrix.format.bytes, self.recipe.problem
        alignment = gcd(16, matrix.alignment, matrix.row, *matrix.batch) if matrix.column == size else 1
        shape, strides = (problem.m, problem.n), (matrix.row, matrix.column)
        return tl.View(pointer, container(matrix.format), shape, strides, alignment=alignment)[corner[0] :, corner[1] :]


def _columns(sums: tl.Tile, start: int, count: int) -> tl.Tile:
    """Each register holds eight columns."""
    piece = tl.Layout((_ROWS, 8), tuple(dim for dim in sums.layout.dims if dim.hardware != "register"))
    return tl.Tile(piece.tiled((_ROWS, count)), sums.values[start // 8 : (start + count) // 8])
