"""The Hopper kernel's epilogue.

An accumulator gives each lane pairs of columns, which would make narrow stores. So each wave passes
its 16 rows through scratch, 128 bytes of each at a time, and reads them back as whole vectors. That
also makes the epilogue a loop, whose activation is compiled once for a few elements.
"""

from __future__ import annotations

from tilery import lang as tl
from tilery.kernels.gpu.order import Pointers
from tilery.kernels.gpu.output import store_finished
from tilery.kernels.hopper.recipe import ROW_BYTES, STAGING_BYTES, Recipe

_ROWS = 16


class Output:
    def __init__(self, recipe: Recipe, m: tl.Index) -> None:
        self.recipe, self.m, problem = recipe, m, recipe.problem
        # With nothing else to do, rounding first halves the traffic.
        is_plain = not (problem.bias or problem.activation or problem.a.coding or problem.b.coding)
        self.staged = problem.out.format if is_plain and problem.out.format.bytes == 2 else recipe.instruction.c.format
        self.width, run = ROW_BYTES // self.staged.bytes, 16 // self.staged.bytes
        self.pitch = ROW_BYTES + 8 * self.staged.bytes  # so that the rows written together fall in other banks
        self.layout = tl.Layout.of((4, self.width), lane=[(8, 1, run), (4, 0, 1)], element=[(run, 1, 1)])
        self.memory = tl.scratch(4 * recipe.consumers * STAGING_BYTES)

    def write(self, sums: tl.Tile, wave: tl.Tile, pointers: Pointers, row: tl.Tile, column: tl.Tile) -> None:
        problem, shape, strides = self.recipe.problem, (_ROWS, self.width), (self.pitch, self.staged.bytes)
        staging = tl.View(self.memory + wave * STAGING_BYTES, self.staged, shape, strides, alignment=16)
        for at in tl.range(0, tl.minimum(problem.n - column, self.recipe.columns), self.width):
            for start in range(0, self.recipe.columns, self.width):
                with tl.when(at == start):
                    tl.store(staging, _columns(sums, start, self.width).to(self.staged))
            tl.barrier("wave", "scratch")
            self._drain(staging, pointers, row, column + at)
            tl.barrier("wave", "scratch")

    def _drain(self, staging: tl.View, pointers: Pointers, row: tl.Tile, column: tl.Tile) -> None:
        """A mask costs a branch for each element, so only pieces at an edge have one."""
        problem, inside = self.recipe.problem, tl.scalar(True)
        if self.recipe.given_m or problem.m % self.recipe.rows or problem.n % self.width:
            inside = (row + _ROWS <= self.m) & (column + self.width <= problem.n)
            with tl.when(~inside):
                for down in tl.range(0, tl.minimum(self.m - row, _ROWS), self.layout.shape[0]):
                    sums = tl.load(staging[down:], self.layout)
                    store_finished(problem, sums, pointers, row + down, column, (self.m, problem.n))
        with tl.when(inside):
            store_finished(problem, tl.load(staging, self.layout.tiled((_ROWS, self.width))), pointers, row, column)


def _columns(sums: tl.Tile, start: int, count: int) -> tl.Tile:
    """Each register holds eight columns."""
    piece = tl.Layout((_ROWS, 8), tuple(dim for dim in sums.layout.dims if dim.hardware != "register"))
    return tl.Tile(piece.tiled((_ROWS, count)), sums.values[start // 8 : (start + count) // 8])
