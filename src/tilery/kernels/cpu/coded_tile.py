"""The innermost loop for quantized weights, which are decoded in registers.

Each block's products are summed with no scale, and the scales are applied to those partial sums.
"""

from collections.abc import Callable
from functools import reduce

from tilery import lang as tl
from tilery.catalog import Instruction
from tilery.kernels.cpu.decoding import Codes, round_depth
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import Left, Recipe
from tilery.kernels.selection import choose_engine

Pieces = list[tuple[int, tl.Tile]]  # rows of B for the instruction, each with the first K that it meets in A


def multiply(
    recipe: Recipe, a: Left, b: Codes, depth: tl.Tile, shape: tuple[int, int], prefetch: Prefetch | None
) -> tl.Tile:
    """The top-left `shape` of a @ b, as f32. Both are padded with zeros to whole blocks."""
    tile, format = _Tile(recipe, a, b, shape, prefetch), b.coding.format
    if not format.block:
        return b.with_column_scales(tile.float_sums(0, depth))
    total = tl.Variable(tl.full(tile.layout, 0, tl.f32))
    for entry in tl.range(tl.ceil_div(depth, format.block) if a.entries is None else a.entries):
        block = tl.peek(a.origins[:, entry:].pointer, tl.i32).to(tl.i64) if a.origins else entry
        k = block * format.block
        scales = b.planes[1][block:]
        for column in range(0, shape[1], b.coding.width):  # those of the next tile
            tl.prefetch(scales.pointer + (recipe.column_unit + column) * scales.strides[1])
        if format.offsets:
            total.value += tile.dequantized_sums(k, format.block)
            continue
        size = format.block if format.block <= recipe.a_unit else tl.minimum(depth - k, format.block)
        sums = tile.integer_sums(block, entry) if recipe.integer_block else tile.float_sums(k, size)
        scale = b.scale(k, shape[1])
        assert scale is not None
        if recipe.integer_block:
            scale = tl.load(a.per_block(a.factors, entry), tile.layout) * scale
        total.value = tl.fma(sums, scale, total.value)
    return b.with_column_scales(total.value)


def as_sums(words: tl.Tile, instruction: Instruction) -> tl.Tile:
    """32-bit words as an integer instruction's accumulator, which may keep two 16-bit sums in each."""
    if instruction.c.format is words.format:
        return words
    return tl.reinterpret(words, tl.i16, 1).relabel(tl.accumulator(instruction, *words.shape).layout)


def as_words(sums: tl.Tile) -> tl.Tile:
    if sums.format is not tl.i16:
        return sums
    rows, columns, _ = sums.shape
    return tl.reinterpret(sums.relabel(tl.Layout.vectors((rows, 2 * columns), sums.layout.size("element"))), tl.i32, 1)


class _Tile:
    def __init__(self, recipe: Recipe, a: Left, b: Codes, shape: tuple[int, int], prefetch: Prefetch | None) -> None:
        self.recipe, self.a, self.b, self.prefetch = recipe, a, b, prefetch
        self.instruction, self.rows, self.columns = recipe.engine.instruction, shape[0] * recipe.digits, shape[1]
        self.layout = tl.Layout.vectors(shape, self.instruction.n)
        # Columns are decoded a few vectors at a time, since each needs several registers on the way.
        vectors = 2 if b.element.bits == 6 else recipe.target.registers // 8
        self.group = min(self.columns, vectors * self.instruction.n)
        self.group_layout = tl.Layout.vectors((self.rows, self.group), self.instruction.n)

    def float_sums(self, k: tl.Index, depth: tl.Index) -> tl.Tile:
        def pieces(index: tl.Tile, column: int) -> Pieces:
            return [
                (ks[0], rows) for ks, rows in self.b[:, column:].floats(index, self.group, self.instruction.b.format)
            ]

        sums = self._sums(tl.full(self.group_layout, 0, tl.f32), k, depth, pieces)
        return sums if self.b.unit == 1 else sums * self.b.unit

    def dequantized_sums(self, k: tl.Tile, depth: int) -> tl.Tile:
        """For formats with offsets, which cannot wait for the partial sums."""
        parts = {column: self.b[:, column:] for column in range(0, self.columns, self.group)}
        levels = {column: (b.scale(k, self.group), b.offset(k, self.group)) for column, b in parts.items()}

        def pieces(index: tl.Tile, column: int) -> Pieces:
            return [(ks[0], row) for ks, row in parts[column].values(index, self.group, *levels[column])]

        return self._sums(tl.full(self.group_layout, 0, tl.f32), k, depth, pieces)

    def integer_sums(self, block: tl.Tile, entry: tl.Tile) -> tl.Tile:
        shift, size = self.recipe.engine.b_shift, self.recipe.integer_block

        def pieces(index: tl.Tile, column: int) -> Pieces:
            fours = self.b[:, column:].integers(index, self.group, shift)
            return [(4 * at, each.bitcast(self.instruction.b.format)) for at, each in enumerate(fours)]

        # Starting from the correction for B's shift costs nothing, and 16-bit sums may then wrap on the way.
        start = tl.full(self.group_layout, 0, tl.i32)
        if shift:
            start = tl.load(self.a.per_block(self.a.corrections, entry), self.group_layout)
        words = self._sums(start, block * size, size, pieces, entry * size)
        words, rows = words if self.instruction.c.format is tl.i32 else self._added_halves(words), self.layout.shape[0]
        digits = [tl.take(words, 0, range(top, top + rows), self.layout) for top in range(0, self.rows, rows)]
        return reduce(lambda higher, digit: (higher << 8) + digit, digits[::-1]).to(tl.f32)

    def _added_halves(self, words: tl.Tile) -> tl.Tile:
        adder, count = choose_engine(tl.target(), tl.i16, tl.i16).instruction, self.rows * self.columns
        halves = tl.reinterpret(words, tl.i16, 0).relabel(adder.b.layout.tiled((2, count)))
        ones = tl.full(adder.a.layout, 1, tl.i16)
        return tl.mma(ones, halves, tl.accumulator(adder, 1, count), adder).relabel(words.layout)

    def _sums(
        self,
        start: tl.Tile,
        k: tl.Index,
        depth: tl.Index,
        pieces: Callable[[tl.Tile, int], Pieces],
        a_k: tl.Index | None = None,
    ) -> tl.Tile:
        """Add to `start` the products of `depth` rows of B from `k`, and of A's columns from there or `a_k`."""
        values = self.a.values[:, k if a_k is None else a_k :]
        instruction, step = self.instruction, round_depth(self.b.element)
        sums = {column: tl.Variable(as_sums(start, instruction)) for column in range(0, self.columns, self.group)}
        left = instruction.a.layout.tiled((self.rows, instruction.k))
        unroll = self.recipe.depth // step
        for offset in tl.range(0, tl.ceil_div(depth, step), unroll):
            if self.prefetch:
                self.prefetch(self.b.planes[0])
            for index in (offset + each for each in range(unroll)):
                for column, total in sums.items():
                    for at, right in pieces(k // step + index, column):
                        a = tl.load(values[:, index * step + at :], left)
                        total.value = tl.mma(a, right, total.value, instruction)
        return tl.concatenate([as_words(total.value) for total in sums.values()], 1).relayout(
            tl.Layout.vectors((self.rows, self.columns), instruction.n)
        )
