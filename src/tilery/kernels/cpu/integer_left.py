"""Turning rows of A into bytes, for integer instructions to multiply by quantized weights.

Each block of a row becomes bytes in B's order of K, a factor, and a correction for B's shift. There are three ways:

    decode    A is quantized already, and its elements are small integers
    round     precision="int8": the block is rounded to 8 bits
    split     the block is cut, exactly, into three rows of bytes: the digits of one fixed-point number
"""

from dataclasses import replace

from tilery import lang as tl
from tilery.kernels import codes
from tilery.kernels.cpu.coded_tile import as_words
from tilery.kernels.cpu.decoding import Codes, integer_order
from tilery.kernels.cpu.planes import BLOCK_K
from tilery.kernels.cpu.recipe import B_CAPACITY, MOST_ROWS, Left, Recipe
from tilery.kernels.cpu.staging import stage_left

_ROWS_AT_ONCE = 16  # of a dense A, as f32
_SPLIT_BITS = 21  # below a block's leading bit. With 4-bit weights, a block's sum then fits an i32.
_MOST_PASSES = 20  # each takes at least 14 bits off the 261 that bf16 spans


class IntegerLeft:
    def __init__(self, recipe: Recipe, values: tl.View, spare: tl.Tile) -> None:
        """`values` takes the bytes, and `spare` points to the buffer of a B that is never staged."""
        assert recipe.b.coding
        self.recipe, self.size, self.height = recipe, recipe.integer_block, values.shape[0]
        self.blocks, element = tl.ceil_div(values.shape[1], self.size), recipe.b.coding.format.element
        self.unit = element.quantum  # of B's integers
        self.order = [start + at for start in range(0, self.size, 8) for at in integer_order(element)]
        passes = _MOST_PASSES if recipe.digits > 1 else 1
        rows, stride = MOST_ROWS // passes, 4 * passes * BLOCK_K // 16
        corrections, factors, origins = (
            tl.View(spare + at * rows * stride, format, (rows, stride // 4), (stride, 4))
            for at, format in enumerate((tl.i32, tl.f32, tl.i32))
        )
        self.floats = tl.View(spare + B_CAPACITY * 3 // 4, tl.f32, (_ROWS_AT_ONCE, BLOCK_K), (4 * BLOCK_K + 64, 4))
        self.left = Left(values, corrections, factors)
        if recipe.digits > 1:
            self.left = Left(replace(values, strides=(passes * BLOCK_K + 64, 1)), corrections, factors, origins)
        self.values, self.corrections, self.factors = self.left.values, corrections, factors

    def decode(self, source: Codes) -> Left:
        size, lanes = self.size, self.recipe.lanes
        given = [start + at for start in range(0, size, 8) for at in integer_order(source.element)]
        for row in tl.range(0, self.height, lanes):
            part = source[:, row:]
            for block in tl.range(self.blocks):
                fours = [each for at in range(size // 8) for each in part.integers(block * (size // 8) + at, lanes, 0)]
                ordered = tl.take(tl.concatenate(fours, 0), 0, [given.index(k) for k in self.order])
                tl.store(self.values[row:, block * size :], ordered.bitcast(tl.i8).T)
                scale = part.scale(block * size, lanes)
                assert scale is not None
                factor = part.with_column_scales(scale) * (self.unit * source.element.quantum)
                tl.store(self.factors[row:, block:], factor.T)
        return self._corrected(self.left, tl.round_up(self.height, self.recipe.row_unit), self.blocks)

    def round(self, source: tl.View) -> Left:
        padded = tl.round_up(self.height, self.recipe.row_unit)
        for top in tl.range(0, padded, _ROWS_AT_ONCE):
            count = tl.minimum(padded - top, _ROWS_AT_ONCE)
            self._widen(source[top : top + _ROWS_AT_ONCE], count)
            for row in tl.range(count):
                for block in tl.range(self.blocks):
                    x = self._block(row, block)
                    # A NaN or an infinity becomes the factor, and so reaches every sum of its row.
                    scale = _largest(x).bitcast(tl.f32) * (1 / 127)
                    ratio = tl.minimum(tl.maximum(x / tl.maximum(scale, tl.f32.quantum), -127), 127)
                    self._store(top + row, block, codes.nearest_integer(ratio))
                    tl.store(self.factors[top + row :, block:], scale * self.unit)
        return self._corrected(self.left, padded, self.blocks)

    def split(self, source: tl.View) -> Left:
        """Digit d of row r becomes row d * rows + r.

        An element far below its block's largest leaves a remainder. The block then gets a further entry for
        what remains, and so on, so nothing is ever rounded. Few blocks need that.
        """
        rows, entry = self.recipe.heights[-1], tl.Variable(0)
        assert self.left.origins
        self._widen(source, rows)
        for block in tl.range(self.blocks):
            rests, again = [tl.Variable(self._block(row, block)) for row in range(rows)], tl.Variable(True)
            for _ in tl.while_(lambda: again.value):
                tl.poke(self.left.origins[:, entry.value :].pointer, block.to(tl.i32))
                again.value = False
                for row, rest in enumerate(rests):
                    rest.value = self._split_once(rest.value, row, rows, entry.value)
                    again.value |= _largest(rest.value).relabel(tl.Layout(())) != 0
                entry.value += 1
        return self._corrected(self.left._replace(entries=entry.value), self.recipe.digits * rows, entry.value)

    def _split_once(self, x: tl.Tile, row: int, rows: int, entry: tl.Tile) -> tl.Tile:
        largest = _largest(x)
        leading, finite = (largest & 0x7F800000).bitcast(tl.f32), codes.is_finite(largest)
        # An infinity or a NaN becomes the factor. Infinities count as 1 or -1, so that they keep their signs.
        unit = tl.where(
            finite, tl.maximum(leading * 2.0**-_SPLIT_BITS, self.recipe.a.format.quantum), largest.bitcast(tl.f32)
        )
        ratio = tl.where(codes.is_finite(codes.magnitude_bits(x)), x / unit, tl.where(x < 0, -1.0, 1.0))
        number = codes.nearest_integer(ratio)
        for digit in range(self.recipe.digits):
            # Each digit is signed, so a negative one carries into the next.
            self._store(digit * rows + row, entry, number + (0, 0x80, 0x8080)[digit] >> 8 * digit)
        tl.store(self.factors[row:, entry:], unit * self.unit)
        return tl.where(finite.relayout(x.layout), tl.fma(-number.to(tl.f32), unit, x), 0)

    def _widen(self, source: tl.View, rows: tl.Index) -> None:
        a = self.recipe.a
        extent = rows, self.blocks * self.size
        stage_left(source, a.order, self.floats, extent, lambda tile: codes.decode(tile, a.format, tl.f32))

    def _block(self, row: tl.Index, block: tl.Tile) -> tl.Tile:
        return tl.load(self.floats[row:, block * self.size :], tl.Layout.vectors((1, self.size), self.recipe.lanes))

    def _store(self, row: tl.Index, entry: tl.Tile, integers: tl.Tile) -> None:
        """The low byte of each."""
        whole = tl.Layout.vectors((1, self.size), self.size)
        tl.store(self.values[row:, entry * self.size :], tl.take(integers.relayout(whole).to(tl.i8), 1, self.order))

    def _corrected(self, left: Left, rows: tl.Index, entries: tl.Index) -> Left:
        """Note what takes B's shift out of each block's sums: minus the instruction's result for a B of that shift."""
        instruction, shift = self.recipe.engine.instruction, self.recipe.engine.b_shift
        for row in tl.range(rows) if shift else ():
            for entry in tl.range(entries):
                a = tl.load(self.values[row:, entry * self.size :], instruction.a.layout.tiled((1, self.size)))
                b = tl.full(instruction.b.layout.tiled((self.size, instruction.n)), shift, tl.u8)
                added = tl.mma(a, b, tl.accumulator(instruction, 1, instruction.n), instruction)
                tl.store(self.corrections[row:, entry:], tl.take(as_words(-added), 1, [0], tl.Layout((1, 1))))
        return left


def _largest(x: tl.Tile) -> tl.Tile:
    return tl.reduce(codes.magnitude_bits(x), 1, tl.maximum)
