"""The CPU matmul's loop nest for thin, shallow and small products, which would not repay panels.

    for each block of K
      for each register tile      multiply, add the sums of earlier blocks, and keep them or finish

Every tile has the same shape, so the kernel holds one and has no edge code. Where the last would overhang, it moves
back over its neighbour and writes some results again. A tile is a row of runs, each moved by one load or store, and
if the matrix is narrower than the tile, the last run moves back in the same way.
"""

from collections.abc import Iterator
from dataclasses import replace

from tilery import lang as tl
from tilery.kernels.cpu import direct_tile, prefetching
from tilery.kernels.cpu.operands import Operands
from tilery.kernels.cpu.recipe import SUMS_CAPACITY, Geometry, Left, Recipe
from tilery.kernels.epilogue import finish, is_long


class Task:
    def __init__(
        self, recipe: Recipe, geometry: Geometry[tl.Tile], region: tuple[slice, slice], *pointers: tl.Tile
    ) -> None:
        a, b, out, bias = pointers
        self.recipe, self.geometry, self.columns = recipe, geometry, region[1]
        self.operands = Operands(recipe, geometry, a, b, region[0])
        self.out, self.bias = recipe.results(geometry, out, bias, region)
        self.height, self.run_width = recipe.heights[0], recipe.panels.width
        self.span = tl.minimum(self.out.shape[1], recipe.width) if recipe.width > self.run_width else recipe.width

    def run(self) -> None:
        recipe, geometry, scratch = self.recipe, self.geometry, tl.scratch(SUMS_CAPACITY)
        for k in tl.range(0, tl.maximum(geometry.k, 1), geometry.block_k):  # once if K is 0, for the epilogue
            depth = tl.minimum(geometry.k - k, geometry.block_k)
            b, place = self.operands.right(k, depth, self.columns), tl.Variable(scratch)
            for a, row, column in self._tiles(k, depth):
                if recipe.fetches_out and recipe.out.order == "rows":
                    later = replace(self.out, pointer=self.out[row:, column:].pointer + geometry.out_ahead)
                    prefetching.tile_lines(later, (self.height, recipe.width))
                starts = [*range(0, recipe.width - self.run_width, self.run_width), self.span - self.run_width]
                runs = [b[:, column:][:, start:] for start in starts]
                total = tl.Variable(direct_tile.multiply(recipe, a, runs, depth, geometry))
                shape, size, last = total.value.shape, recipe.sum_format.bytes, k + depth >= geometry.k
                kept = tl.View(place.value, recipe.sum_format, shape, (shape[1] * size, size))
                with tl.when(k > 0):
                    total.value += tl.load(kept, total.value.layout)
                with tl.when(~last):
                    tl.store(kept, total.value)
                with tl.when(last):
                    self._finish(total.value, kept, row, column)
                place.value += tl.where(geometry.k > geometry.block_k, shape[0] * shape[1] * size, 0)

    def _tiles(self, k: tl.Tile, depth: tl.Tile) -> Iterator[tuple[Left, tl.Index, tl.Index]]:
        """Each one's rows of A, and its first row and column."""
        recipe, (rows, columns) = self.recipe, self.out.shape
        down, across = (rows, self.height, self.height), (columns, recipe.width, self.span)
        whole = None if recipe.copies_strips else self.operands.left(k, depth)
        if whole and recipe.columns_first:
            for column in _starts(*across):
                for row in _starts(*down):
                    yield whole.below(row), row, column
            return
        for row in _starts(*down):
            strip = whole.below(row) if whole else self.operands.part(row, self.height).left(k, depth)
            for column in _starts(*across):
                yield strip, row, column

    def _finish(self, total: tl.Tile, spare: tl.View, row: tl.Index, column: tl.Index) -> None:
        runs = self.recipe.width // self.run_width
        held = total.shape[1] // runs  # more than a run, if the matrix is narrower than a vector
        last = self.span - self.run_width
        if self._is_short(total):
            layout = tl.Layout.vectors((self.height, held), total.layout.size("element"))
            for run in range(runs):
                part = tl.take(total, 1, range(run * held, run * held + held), layout)
                self._store(part, row, column + (run * held if run + 1 < runs else last))
            return
        tl.store(spare, total)
        # A few rows at a time, since one vector's long chain of operations would leave the pipes idle.
        rows = 3 if self.height % 3 == 0 else min(self.height, 2)
        for at in _starts(self.height, rows, rows):
            for start in tl.range(0, runs * held, held):
                part = tl.load(spare[at:, start:], tl.Layout.vectors((rows, held), total.layout.size("element")))
                self._store(part, row + at, column + tl.minimum(start, last))

    def _is_short(self, total: tl.Tile) -> bool:
        """Whether the epilogue is worth unrolling, so that it takes the sums from their registers."""
        recipe = self.recipe
        if is_long(recipe.activation):
            return len(total.values) == 1
        in_rows = all(each.order == "rows" for each in (recipe.out, recipe.bias) if each)
        return in_rows or total.shape[0] * self.recipe.width <= 32

    def _store(self, sums: tl.Tile, row: tl.Index, column: tl.Index) -> None:
        def part(view: tl.View) -> tl.View:
            return replace(view[row:, column:], shape=(sums.shape[0], self.run_width))

        masked = self.run_width < sums.shape[1]
        bias = tl.load(part(self.bias), sums.layout, masked) if self.bias else None
        tl.store(part(self.out), finish(sums, bias, self.recipe.activation, self.recipe.out.format), masked)


def _starts(extent: tl.Index, step: int, span: tl.Index) -> Iterator[tl.Index]:
    for start in tl.range(0, extent, step):
        yield tl.minimum(start, extent - span)
