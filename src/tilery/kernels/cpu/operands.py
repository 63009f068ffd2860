"""How one task's blocks of dense operands reach its register tiles."""

from copy import copy
from dataclasses import replace
from typing import Any

from tilery import lang as tl
from tilery.kernels.cpu import prefetching, register_tile
from tilery.kernels.cpu.planes import BLOCK_K
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import A_CAPACITY, B_CAPACITY, MOST_ROWS, Geometry, Left, Recipe, Sums
from tilery.kernels.cpu.staging import stage_left, stage_right

Right = Any  # a block of B: a view, or whatever a subclass's `multiply` takes. Its columns can be sliced.


class Operands:
    def __init__(self, recipe: Recipe, geometry: Geometry[tl.Tile], a: tl.Tile, b: tl.Tile, rows: slice) -> None:
        self.recipe, self.geometry, self.a, self.b, self.rows = recipe, geometry, a, b, rows
        self.height = tl.minimum(rows.stop, geometry.m) - rows.start
        self.staged_a, self.staged_b = tl.scratch(A_CAPACITY), tl.scratch(B_CAPACITY)

    def part(self, row: tl.Index, height: int) -> Operands:
        """For only some of the task's rows."""
        part, first = copy(self), self.rows.start + row
        part.rows, part.height = slice(first, first + height), height
        return part

    def left(self, k: tl.Tile, depth: tl.Tile) -> Left:
        """The task's rows of A, for one block of K."""
        recipe, source, staged = self.recipe, self.stored_left(k), self.left_buffer(depth)
        if recipe.reads_a_directly:
            values = source
        else:
            copies = tl.scalar(not recipe.can_read_a_in_place) | (self.geometry.stage_a != 0)
            copies |= depth % recipe.a_unit != 0
            with tl.when(copies):
                extent = tl.round_up(self.height, recipe.row_unit), tl.round_up(depth, recipe.a_unit)
                stage_left(source, recipe.a.order, staged, extent, recipe.engine.left)
            values = either(copies, staged, source) if recipe.can_read_a_in_place else staged
        if not recipe.engine.b_shift:
            return Left(values)
        corrections = tl.View(tl.scratch(4 * MOST_ROWS), tl.i32, (MOST_ROWS, 1), (4, 0))
        register_tile.undo_shift(recipe, values, corrections)
        return Left(values, corrections)

    def stored_left(self, k: tl.Tile) -> tl.View:
        geometry = self.geometry
        whole = self.recipe.a.view(self.a, (geometry.m, geometry.k), geometry.a_row, geometry.a_column)
        return whole[self.rows, k : k + geometry.block_k]

    def left_buffer(self, depth: tl.Tile) -> tl.View:
        instruction = self.recipe.engine.instruction
        # A stride that is known here costs the register tile no address arithmetic.
        size = instruction.a.format.bytes
        stride_for = self.recipe.staged_a_stride
        stride = stride_for(BLOCK_K) if self.recipe.b.coding else stride_for(self.geometry.block_k)
        view = tl.View(self.staged_a, instruction.a.format, (self.height, depth), (stride, instruction.m * size))
        if instruction.m == 1:
            return view
        return replace(
            view, blocking=(tl.Blocking(instruction.m, instruction.k * size), tl.Blocking(instruction.k, size))
        )

    def stored_right(self, k: tl.Tile, columns: slice) -> tl.View:
        """A block of B where it lies."""
        geometry, b = self.geometry, self.recipe.b
        if not b.panels:
            column = self.recipe.depth * b.format.bytes if self.recipe.takes_points else geometry.b_column
            whole = b.view(self.b, (geometry.k, geometry.n), geometry.b_row, column)
            return whole[k : k + geometry.block_k, columns]
        depth = tl.minimum(geometry.k - k, geometry.block_k)
        return b.panels.view(self.b + k * geometry.b_row, b.format, depth, geometry.n)[:, columns]

    def right(self, k: tl.Tile, depth: tl.Tile, columns: slice) -> Right:
        recipe, source = self.recipe, self.stored_right(k, columns)
        if recipe.path not in ("staged", "copied"):
            return source
        staged = self.right_buffer(depth, source.shape[1])
        stage_right(source, recipe.b.order, staged, tl.round_up(depth, recipe.a_unit), recipe.engine.right)
        return staged

    def right_buffer(self, depth: tl.Tile, columns: tl.Index) -> tl.View:
        panels, format = self.recipe.panels, self.recipe.engine.instruction.b.format
        if self.recipe.reads_panels:
            return panels.view(self.staged_b, format, depth, columns)
        # An odd multiple of 16 columns, so that rows fall in different sets of the cache.
        strides = (tl.round_up(columns, 16) | 16) * format.bytes, panels.group * format.bytes
        blocking = tl.Blocking(panels.group, format.bytes), tl.Blocking()
        return tl.View(self.staged_b, format, (depth, columns), strides, blocking)

    def prefetch(self, next_k: tl.Tile, next_columns: slice, block_n: tl.Tile) -> Prefetch | None:
        recipe = self.recipe
        strips = tl.ceil_div(self.height, recipe.heights[-1])
        if recipe.path == "packed" and recipe.width > recipe.panels.width:
            return None  # each panel is read once, as a plain stream, which the hardware follows best by itself
        return prefetching.next_block(recipe, self.stored_right(next_k, next_columns), strips)

    @property
    def scales_sums(self) -> bool:
        """Whether finished sums must go through `scaled`."""
        return False

    def scaled(self, sums: tl.Tile, column: tl.Tile) -> tl.Tile:
        """Finished sums from B's `column` on, times whatever scales were left until now."""
        return sums

    def accumulate(
        self,
        a: Left,
        b: Right,
        depth: tl.Tile,
        shape: tuple[int, int],
        prefetch: Prefetch | None,
        sums: Sums,
    ) -> None:
        if self.recipe.least_strips > 1:
            # They have left the cache since the last block of K, or were never in it.
            with tl.when(sums.has_earlier):
                prefetching.tile_lines(sums.earlier, shape)
            with tl.when(sums.is_result):
                prefetching.tile_lines(sums.to, shape)
        total = tl.Variable(self.multiply(a, b, depth, shape, prefetch))
        with tl.when(sums.has_earlier):
            total.value += tl.load(sums.earlier, total.value.layout)
        tl.store(sums.to, total.value)

    def multiply(self, a: Left, b: Right, depth: tl.Tile, shape: tuple[int, int], prefetch: Prefetch | None) -> tl.Tile:
        return a.corrected(register_tile.multiply(self.recipe, a.values, b, depth, shape, prefetch))


def either(condition: tl.Tile, yes: tl.View, no: tl.View) -> tl.View:
    """One of two views with contiguous rows, chosen at run time so that both share the code that follows."""
    stride = tl.where(condition, yes.strides[0], no.strides[0])
    return replace(no, pointer=tl.where(condition, yes.pointer, no.pointer), strides=(stride, no.strides[1]))
