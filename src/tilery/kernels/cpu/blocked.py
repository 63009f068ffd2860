"""The CPU matmul's loop nest for a B in panels: packed, quantized, or staged on the way.

for each block of K               stage the task's rows of A
  for each block of columns       stage B's block, which then stays in the L2 cache
    for each strip of rows        its part of A stays in the L1 cache
      for each register tile      add to the sums of earlier blocks of K
      after the last block of K   finish the strip and store it
"""

from dataclasses import dataclass, field, replace

from tilery import lang as tl
from tilery.kernels.cpu.amx_operands import AmxOperands
from tilery.kernels.cpu.coded_operands import CodedOperands
from tilery.kernels.cpu.operands import Operands, Right, either
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import SUMS_CAPACITY, Geometry, Left, Recipe, Sums
from tilery.kernels.epilogue import finish, is_long
from tilery.kernels.problem import Storage


@dataclass
class _Strip:
    """The rows of one register tile, across one block of columns and of K."""

    a: Left
    b: Right
    depth: tl.Tile
    sums: tl.View
    out: tl.View
    has_sums: tl.Tile  # whether earlier blocks of K left any
    may_store: tl.Tile  # whether whole tiles go straight to `out`
    prefetch: Prefetch | None
    stored: tl.Variable = field(default_factory=lambda: tl.Variable(0))  # how many columns did


class Task:
    def __init__(
        self, recipe: Recipe, geometry: Geometry[tl.Tile], region: tuple[slice, slice], *pointers: tl.Tile
    ) -> None:
        self.recipe, self.geometry = recipe, geometry
        a, b, out, bias = pointers
        unit, self.first_column = recipe.column_unit, region[1].start
        self.block_n, self.task_n = geometry.block_n // unit * unit, geometry.task_n // unit * unit
        kind = AmxOperands if recipe.uses_amx else CodedOperands if recipe.a.coding or recipe.b.coding else Operands
        self.operands = kind(recipe, geometry, a, b, region[0])
        self.out, self.bias = recipe.results(geometry, out, bias, region)
        strides = recipe.sums_stride(self.task_n), recipe.sum_format.bytes
        self.sums = tl.View(tl.scratch(SUMS_CAPACITY), recipe.sum_format, self.out.shape, strides)

    def run(self) -> None:
        geometry = self.geometry
        for k in tl.range(0, tl.maximum(geometry.k, 1), geometry.block_k):  # once if K is 0, for the epilogue
            depth = tl.minimum(geometry.k - k, geometry.block_k)
            a = self.operands.left(k, depth)
            for n in tl.range(0, self.out.shape[1], self.block_n):
                self._block(a, k, depth, n)

    def _columns(self, n: tl.Tile) -> slice:
        """B's columns of the block that starts at the task's column `n`."""
        return slice(self.first_column + n, self.first_column + tl.minimum(n + self.block_n, self.task_n))

    def _block(self, a: Left, k: tl.Tile, depth: tl.Tile, n: tl.Tile) -> None:
        recipe, geometry, (rows, columns) = self.recipe, self.geometry, self.out.shape
        b = self.operands.right(k, depth, self._columns(n))
        wraps = n + self.block_n >= columns
        following = tl.where(wraps, k + geometry.block_k, k), self._columns(tl.where(wraps, 0, n + self.block_n))
        prefetch = self.operands.prefetch(*following, self.block_n)
        last, only = k + depth >= geometry.k, geometry.k <= geometry.block_k
        plain = recipe.out == Storage(recipe.sum_format, "rows") and not (recipe.bias or recipe.activation)
        plain = plain and not self.operands.scales_sums

        position, unit = tl.Variable(0), recipe.row_unit
        for _ in tl.while_(lambda: position.value < rows):
            row = position.value // unit * unit
            height = _next_height(tl.round_up(rows - row, unit), recipe.heights[-1], unit)
            region = slice(row, row + height), slice(n, n + self.block_n)
            # With one block of K no sums are kept, so every strip reuses the same few cache lines.
            sums = self.sums[tl.where(only, 0, row) :, tl.where(only, 0, n) :]
            may_store = last & (row + height <= rows) & plain
            strip = _Strip(a.below(row), b, depth, sums, self.out[region], k > 0, may_store, prefetch)
            for each in recipe.heights:
                with tl.when(height == each if len(recipe.heights) > 1 else True):
                    self._strip(strip, each)
            with tl.when(last & (strip.stored.value < strip.out.shape[1])):
                self._finish(strip, self.bias and self.bias[region], self.first_column + n)
            position.value = row + height

    def _strip(self, strip: _Strip, height: int) -> None:
        recipe, width, columns = self.recipe, self.recipe.width, strip.out.shape[1]
        if width <= recipe.panels.width:
            # Panels are padded, so a tile may overhang. The tallest, which does most of the work, has narrow forms.
            has_narrow = height == recipe.heights[-1] > 2 and width == recipe.panels.width and recipe.path != "coded"
            narrow_widths = range(recipe.lanes, width, recipe.lanes) if has_narrow else ()
            for column in tl.range(0, columns - max(narrow_widths, default=0), width):
                self._tile(strip, column, (height, width))
            for narrow in narrow_widths:
                with tl.when(tl.round_up(columns % width, recipe.lanes) == narrow):
                    self._tile(strip, columns // width * width, (height, narrow))
            return
        # A tile of several panels may not overhang the last, so single ones take what is left.
        narrow = recipe.panels.width
        whole = tl.round_up(columns, narrow) // width * width
        for column in tl.range(0, whole, width):
            self._tile(strip, column, (height, width))
        for column in tl.range(whole, columns, narrow):
            self._tile(strip, column, (height, narrow))

    def _tile(self, strip: _Strip, column: tl.Index, shape: tuple[int, int]) -> None:
        recipe, columns = self.recipe, shape[1]
        sums, out = strip.sums[:, column:], strip.out[:, column:]
        direct = strip.may_store & (out.shape[1] >= columns)
        prefetch = strip.prefetch if columns == recipe.width else None
        places = Sums(sums, strip.has_sums, either(direct, out, sums), direct)
        self.operands.accumulate(strip.a, strip.b[:, column:], strip.depth, shape, prefetch, places)
        strip.stored.value = tl.where(direct, column + columns, strip.stored.value)

    def _finish(self, strip: _Strip, bias: tl.View | None, first_column: tl.Tile) -> None:
        recipe = self.recipe
        # Two vectors fill a store of 16-bit results, and overlap the long chains of an activation.
        is_double = recipe.out.order == "rows" and (recipe.out.format.bytes == 2 or is_long(recipe.activation))
        vector = recipe.lanes * (1 + is_double)
        layout = tl.Layout.vectors((1, vector), vector if recipe.out.format.bytes == 2 else recipe.lanes)
        start, (rows, columns) = strip.stored.value, strip.out.shape
        whole = start + (columns - start) // vector * vector
        for row in tl.range(rows):
            for first, stop, masked in ((start, whole, False), (whole, columns, True)):
                for column in tl.range(first, stop, vector):
                    at = slice(row, None), slice(column, None)
                    added = tl.load(_one_row(bias[at]), layout, masked) if bias else None
                    sums = tl.load(strip.sums[at], layout)
                    sums = self.operands.scaled(sums, first_column + column) if self.operands.scales_sums else sums
                    result = finish(sums, added, recipe.activation, recipe.out.format)
                    tl.store(_one_row(strip.out[at]), result, masked)


def _one_row(view: tl.View) -> tl.View:
    return replace(view, shape=(1, view.shape[1]))


def _next_height(left: tl.Index, tallest: int, unit: int) -> tl.Tile:
    """The tallest tile, unless that would leave a very short one: two middling tiles are faster."""
    halves = tl.round_up(tl.ceil_div(left, 2), unit)
    return tl.where(left <= tallest, left, tl.where(3 * left >= 5 * tallest, tallest, halves))
