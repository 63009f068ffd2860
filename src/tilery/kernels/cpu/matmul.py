"""The CPU matmul's loop nest. Each program is a task: a rectangle of one batch's result.

    for each block of K               stage the task's rows of A
      for each block of columns       stage B's block, which then stays in the L2 cache
        for each strip of rows        its part of A stays in the L1 cache
          for each register tile      add to the sums of earlier blocks of K
          after the last block of K   finish the strip and store it

Tasks share nothing, so threads never wait for each other.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilery import lang as tl
from tilery.ir import Function
from tilery.kernels.cpu import prefetching
from tilery.kernels.cpu.batches import at_batch
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import A_CAPACITY, B_CAPACITY, MOST_ROWS, SUMS_CAPACITY, Geometry, Recipe
from tilery.kernels.cpu.register_tile import multiply, undo_shift
from tilery.kernels.cpu.staging import stage_left, stage_right
from tilery.kernels.epilogue import finish
from tilery.kernels.problem import Storage


def trace(recipe: Recipe) -> Function:
    """The kernel for any shape. It takes pointers to a, b, out, bias and a batch table, then a `Geometry`."""

    def matmul(a: tl.Tile, b: tl.Tile, out: tl.Tile, bias: tl.Tile, batches: tl.Tile, **sizes: tl.Tile) -> None:
        geometry = Geometry(**sizes)
        tasks = geometry.row_tasks * geometry.column_tasks
        pointers = at_batch(batches, tl.program_id() // tasks, (a, b, out, bias))
        _Task(recipe, geometry, tl.program_id() % tasks, *pointers).run()

    params = dict.fromkeys(("a", "b", "out", "bias", "batches"), tl.pointer) | dict.fromkeys(Geometry._fields, tl.i64)
    return tl.trace(matmul, recipe.target, params, "matmul")


def trace_fixed(recipe: Recipe, geometry: Geometry[int], transposed: bool) -> Function:
    """The kernel for one shape. It takes pointers to a, b, out and any bias."""

    def matmul(a: tl.Tile, b: tl.Tile, out: tl.Tile, bias: tl.Tile | None = None) -> None:
        constants = Geometry(*map(tl.scalar, geometry))
        a, b = (b, a) if transposed else (a, b)
        _Task(recipe, constants, tl.program_id(), a, b, out, out if bias is None else bias).run()

    names = ("a", "b", "out", "bias") if recipe.bias else ("a", "b", "out")
    return tl.trace(matmul, recipe.target, dict.fromkeys(names, tl.pointer), "matmul")


@dataclass
class _Strip:
    """The rows of one register tile, across one block of columns and of K."""

    a: tl.View
    b: tl.View
    depth: tl.Tile
    sums: tl.View
    corrections: tl.View
    out: tl.View
    has_sums: tl.Tile  # whether earlier blocks of K left any
    may_store: tl.Tile  # whether whole tiles go straight to `out`
    stored: tl.Variable  # how many columns did
    prefetch: Prefetch | None


class _Task:
    def __init__(self, recipe: Recipe, geometry: Geometry[tl.Tile], index: tl.Tile, *pointers: tl.Tile) -> None:
        self.recipe, self.geometry = recipe, geometry
        a, b, out, bias = pointers
        m, n, k = geometry[:3]
        unit, together = recipe.column_unit, recipe.engine.instruction.m
        self.block_n, self.task_n = geometry.block_n // unit * unit, geometry.task_n // unit * unit
        share, groups = index % geometry.row_tasks, tl.ceil_div(m, together)
        rows = slice(*((each * groups // geometry.row_tasks) * together for each in (share, share + 1)))
        self.first_column = index // geometry.row_tasks * self.task_n
        columns = slice(self.first_column, self.first_column + self.task_n)

        self.a = recipe.a.view(a, (m, k), geometry.a_row, geometry.a_column)[rows]
        self.b = recipe.b.view(b, (k, n), geometry.b_row, geometry.b_column)
        self.out = recipe.out.view(out, (m, n), geometry.out_row, geometry.out_column)[rows, columns]
        self.bias = (
            recipe.bias and recipe.bias.view(bias, (m, n), geometry.bias_row, geometry.bias_column)[rows, columns]
        )
        self.staged_a, self.staged_b = tl.scratch(A_CAPACITY), tl.scratch(B_CAPACITY)
        self.sums = tl.scratch(SUMS_CAPACITY)
        self.corrections = tl.View(tl.scratch(4 * MOST_ROWS), tl.i32, (MOST_ROWS, 1), (4, 0))

    def run(self) -> None:
        recipe, geometry = self.recipe, self.geometry
        columns = self.out.shape[1]
        for k in tl.range(0, tl.maximum(geometry.k, 1), geometry.block_k):  # once if K is 0, for the epilogue
            depth = tl.minimum(geometry.k - k, geometry.block_k)
            a = self._left_block(k, depth)
            if recipe.engine.b_shift:
                undo_shift(recipe, a, self.corrections)
            for n in tl.range(0, columns, self.block_n):
                self._block(a, k, depth, n)

    def _left_block(self, k: tl.Tile, depth: tl.Tile) -> tl.View:
        recipe, instruction = self.recipe, self.recipe.engine.instruction
        source, format = self.a[:, k : k + depth], instruction.a.format
        stride = recipe.staged_a_stride(self.geometry.block_k)
        staged = tl.View(self.staged_a, format, source.shape, (stride, instruction.m * format.bytes))
        if instruction.m > 1:
            blocking = (
                tl.Blocking(instruction.m, instruction.k * format.bytes),
                tl.Blocking(instruction.k, format.bytes),
            )
            staged = replace(staged, blocking=blocking)
        unit = recipe.a_unit
        copy = tl.scalar(not recipe.can_read_a_in_place) | (self.geometry.stage_a != 0) | (depth % unit != 0)
        with tl.when(copy):
            stage_left(source, recipe.a.order, staged, tl.round_up(depth, unit), recipe.engine.left)
        if not recipe.can_read_a_in_place:
            return staged
        return _either(copy, staged, source)

    def _stored_right(self, k: tl.Tile, n: tl.Index) -> tl.View:
        """A block of B where it lies."""
        n = self.first_column + n
        if panels := self.recipe.b.panels:
            depth = tl.minimum(self.geometry.k - k, self.geometry.block_k)
            block = panels.view(self.b.pointer + k * self.geometry.b_row, self.b.format, depth, self.b.shape[1])
        else:
            block = self.b[k : k + self.geometry.block_k]
        return block[:, n : tl.minimum(n + self.block_n, self.first_column + self.task_n)]

    def _block(self, a: tl.View, k: tl.Tile, depth: tl.Tile, n: tl.Tile) -> None:
        recipe, geometry = self.recipe, self.geometry
        b = self._stored_right(k, n)
        if recipe.path == "staged":
            staged = recipe.panels.view(self.staged_b, recipe.engine.instruction.b.format, depth, b.shape[1])
            stage_right(b, recipe.b.order, staged, tl.round_up(depth, recipe.a_unit), recipe.engine.right)
            b = staged
        rows, together = self.out.shape[0], recipe.engine.instruction.m
        last, only = k + depth >= geometry.k, geometry.k <= geometry.block_k
        plain = recipe.out == Storage(recipe.sum_format, "rows") and not (recipe.bias or recipe.activation)
        sums = tl.View(
            self.sums, recipe.sum_format, self.out.shape, (recipe.sums_stride(self.task_n), recipe.sum_format.bytes)
        )
        prefetch = self._prefetch(k, n)

        position = tl.Variable(0)
        for _ in tl.while_(lambda: position.value < rows):
            row = position.value // together * together
            height = _next_height(tl.round_up(rows - row, together), recipe.heights[-1], together)
            region = slice(row, row + height), slice(n, n + self.block_n)
            # With one block of K no sums are kept, so every strip reuses the same few cache lines.
            here = sums[tl.where(only, 0, row) :, tl.where(only, 0, n) :]
            may_store = last & (row + height <= rows) & plain
            strip = _Strip(
                a[row:],
                b,
                depth,
                here,
                self.corrections[row:],
                self.out[region],
                k > 0,
                may_store,
                tl.Variable(0),
                prefetch,
            )
            for each in recipe.heights:
                with tl.when(height == each if len(recipe.heights) > 1 else True):
                    self._strip(strip, each)
            with tl.when(last & (strip.stored.value < strip.out.shape[1])):
                self._finish(strip, self.bias and self.bias[region])
            position.value = row + height

    def _prefetch(self, k: tl.Tile, n: tl.Tile) -> Prefetch | None:
        recipe, block_k, (rows, columns) = self.recipe, self.geometry.block_k, self.out.shape
        strips = tl.ceil_div(tl.scalar(rows), recipe.heights[-1])
        if recipe.path == "packed" and recipe.width > recipe.panels.width:
            return prefetching.along_panels(recipe)
        if recipe.reads_panels:
            wraps = n + self.block_n >= columns
            block = self._stored_right(tl.where(wraps, k + block_k, k), tl.where(wraps, 0, n + self.block_n))
            return prefetching.next_block(recipe, block, strips)
        if recipe.path == "dot" and recipe.heights[-1] > 1:
            return prefetching.next_columns(recipe, tl.where(strips > 1, self.block_n, recipe.width))
        return None  # eight plain streams, which the hardware follows best by itself

    def _strip(self, strip: _Strip, height: int) -> None:
        recipe, instruction = self.recipe, self.recipe.engine.instruction
        width, columns = recipe.width, strip.out.shape[1]
        if not recipe.reads_panels:
            # Nothing may be read past the edge: narrow tiles take what is left.
            whole = columns // width * width
            for column in tl.range(0, whole, width):
                self._tile(strip, column, (height, width))
            narrow = 1 if instruction.along_k else min(instruction.c.width, width)
            for column in tl.range(whole, columns, narrow):
                self._tile(strip, column, (height, narrow), masked=not instruction.along_k)
            return
        # Panels are padded, so a tile may overhang. The tallest tile, which does most of the work, has narrow forms.
        vector = instruction.c.width
        narrow_widths = range(vector, width, vector) if height == recipe.heights[-1] > 2 else ()
        for column in tl.range(0, columns - max(narrow_widths, default=0), width):
            self._tile(strip, column, (height, width))
        for narrow in narrow_widths:
            with tl.when(tl.round_up(columns % width, vector) == narrow):
                self._tile(strip, columns // width * width, (height, narrow))

    def _tile(self, strip: _Strip, column: tl.Index, shape: tuple[int, int], masked: bool = False) -> None:
        recipe, columns = self.recipe, shape[1]
        sums, out = strip.sums[:, column:], strip.out[:, column:]
        direct = strip.may_store & (out.shape[1] >= columns)
        prefetch = strip.prefetch if columns == recipe.width else None
        if recipe.least_strips > 1:
            # They have left the cache since the last block of K, or were never in it.
            with tl.when(strip.has_sums):
                prefetching.tile_lines(sums, shape)
            with tl.when(direct):
                prefetching.tile_lines(out, shape)
        total = tl.Variable(multiply(recipe, strip.a, strip.b[:, column:], strip.depth, shape, prefetch, masked))
        if recipe.engine.b_shift:
            total.value += tl.load(strip.corrections, total.value.layout)
        with tl.when(strip.has_sums):
            total.value += tl.load(sums, total.value.layout)
        tl.store(_either(direct, out, sums), total.value)
        strip.stored.value = tl.where(direct, column + columns, strip.stored.value)

    def _finish(self, strip: _Strip, bias: tl.View | None) -> None:
        recipe = self.recipe
        vector = recipe.engine.instruction.c.width
        layout = tl.Layout.vectors((1, vector), vector)
        start, (rows, columns) = strip.stored.value, strip.out.shape
        whole = start + (columns - start) // vector * vector
        for row in tl.range(rows):
            for first, stop, masked in ((start, whole, False), (whole, columns, True)):
                for column in tl.range(first, stop, vector):
                    at = slice(row, None), slice(column, None)
                    added = tl.load(_one_row(bias[at]), layout, masked) if bias else None
                    result = finish(tl.load(strip.sums[at], layout), added, recipe.activation, recipe.out.format)
                    tl.store(_one_row(strip.out[at]), result, masked)


def _one_row(view: tl.View) -> tl.View:
    return replace(view, shape=(1, view.shape[1]))


def _either(condition: tl.Tile, yes: tl.View, no: tl.View) -> tl.View:
    """One of two views with contiguous rows, chosen at run time so that both share the code that follows."""
    stride = tl.where(condition, yes.strides[0], no.strides[0])
    return replace(no, pointer=tl.where(condition, yes.pointer, no.pointer), strides=(stride, no.strides[1]))


def _next_height(left: tl.Index, tallest: int, unit: int) -> tl.Tile:
    """The tallest tile, unless that would leave a very short one: two middling tiles are faster."""
    halves = tl.round_up(tl.ceil_div(left, 2), unit)
    return tl.where(left <= tallest, left, tl.where(3 * left >= 5 * tallest, tallest, halves))
