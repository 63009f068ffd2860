"""How one task's blocks reach its register tiles when either operand is quantized."""

from __future__ import annotations

from tilery import lang as tl
from tilery.kernels import codes
from tilery.kernels.cpu import coded_tile, planes
from tilery.kernels.cpu.decoding import Codes, integer_order, round_depth
from tilery.kernels.cpu.operands import Operands, Right
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import MOST_ROWS, Left
from tilery.kernels.cpu.staging import stage_left
from tilery.kernels.problem import Coding

_BLOCKS = planes.BLOCK_K // 16  # the most scales that one row has in a block of K
_ROWS_AT_ONCE = 16  # of a dense A on its way to int8


class CodedOperands(Operands):
    def left(self, k: tl.Tile, depth: tl.Tile) -> Left:
        if self.recipe.integer_block:
            return self._integer_left(k, depth)
        if not self.recipe.a.coding:
            return super().left(k, depth)
        staged = self.left_buffer(depth)
        # A dense B has blocks of its own, which may straddle A's.
        for top in tl.range(k // planes.BLOCK_K * planes.BLOCK_K, k + depth, planes.BLOCK_K):
            first, stop = tl.maximum(k, top), tl.minimum(k + depth, top + planes.BLOCK_K)
            to, lanes = staged[:, first - k :].T, self.recipe.target.vector_bytes // 4
            _dequantize(self._left_codes(top), self.height, (first - top, stop - top), to, lanes)
        return Left(staged)

    def stored_right(self, k: tl.Tile, columns: slice) -> tl.View:
        coding = self.recipe.b.coding
        return self._right_codes(coding, k, columns).planes[0] if coding else super().stored_right(k, columns)

    def right(self, k: tl.Tile, depth: tl.Tile, columns: slice) -> Right:
        if not self.recipe.b.coding:
            return super().right(k, depth, columns)
        source = self._right_codes(self.recipe.b.coding, k, columns)
        if self.recipe.path == "coded":
            return source
        staged = self.right_buffer(depth, source.planes[0].shape[1])
        width = self.recipe.target.vector_bytes // 4 * self.recipe.target.registers // 8
        _dequantize(
            source, tl.round_up(staged.shape[1], self.recipe.width), (0, depth), staged, min(width, source.coding.width)
        )
        return staged

    def multiply(
        self, a: Left, b: Right, depth: tl.Tile, shape: tuple[int, int], prefetch: Prefetch | None, masked: bool
    ) -> tl.Tile:
        if self.recipe.path == "coded":
            return coded_tile.multiply(self.recipe, a, b, depth, shape, prefetch)
        return super().multiply(a, b, depth, shape, prefetch, masked)

    def _right_codes(self, coding: Coding, k: tl.Tile, columns: slice) -> Codes:
        return Codes(coding, planes.block_views(coding, self.b, self.geometry.k, self.geometry.n, k))[:, columns]

    def _left_codes(self, k: tl.Tile) -> Codes:
        """A quantized A lies as its transpose would."""
        coding = self.recipe.a.coding
        assert coding
        return Codes(coding, planes.block_views(coding, self.a, self.geometry.k, self.geometry.m, k))[:, self.rows]

    def _integer_left(self, k: tl.Tile, depth: tl.Tile) -> Left:
        """A as bytes in B's order of K, with a factor for each block. B is never staged, so its buffer is free."""
        recipe, size = self.recipe, 4 * _BLOCKS * MOST_ROWS
        corrections, factors = (
            tl.View(self.staged_b + at * size, format, (MOST_ROWS, _BLOCKS), (4 * _BLOCKS, 4))
            for at, format in enumerate((tl.i32, tl.f32))
        )
        left, blocks = Left(self.left_buffer(depth), corrections, factors), tl.ceil_div(depth, recipe.integer_block)
        assert recipe.b.coding
        element = recipe.b.coding.format.element
        order = [start + at for start in range(0, recipe.integer_block, 8) for at in integer_order(element)]
        if recipe.a.coding:
            self._decode_rows(self._left_codes(k), left, blocks, order, element.quantum)
        else:
            floats = tl.View(self.staged_b + 2 * size, tl.f32, (_ROWS_AT_ONCE, depth), (4 * planes.BLOCK_K + 64, 4))
            self._quantize_rows(self.stored_left(k), floats, left, blocks, order, element.quantum)
        if recipe.engine.b_shift:
            self._find_corrections(left, blocks)
        return left

    def _decode_rows(self, source: Codes, left: Left, blocks: tl.Tile, order: list[int], unit: float) -> None:
        size, lanes, element = self.recipe.integer_block, self.recipe.lanes, source.element
        assert left.factors
        given = [start + at for start in range(0, size, 8) for at in integer_order(element)]
        for row in tl.range(0, self.height, lanes):
            part = source[:, row:]
            for block in tl.range(blocks):
                fours = [each for at in range(size // 8) for each in part.integers(block * (size // 8) + at, lanes, 0)]
                ordered = tl.take(tl.concatenate(fours, 0), 0, [given.index(k) for k in order])
                tl.store(left.values[row:, block * size :], ordered.bitcast(tl.i8).T)
                scale = part.scale(block * size, lanes)
                assert scale is not None
                tl.store(left.factors[row:, block:], (part.with_column_scales(scale) * (unit * element.quantum)).T)

    def _quantize_rows(
        self, source: tl.View, floats: tl.View, left: Left, blocks: tl.Tile, order: list[int], unit: float
    ) -> None:
        recipe, size = self.recipe, self.recipe.integer_block
        assert left.factors
        layout, padded = tl.Layout.vectors((1, size), recipe.lanes), tl.round_up(self.height, recipe.row_unit)
        for top in tl.range(0, padded, _ROWS_AT_ONCE):
            count = tl.minimum(padded - top, _ROWS_AT_ONCE)
            part = source[top : top + _ROWS_AT_ONCE]
            stage_left(
                part, recipe.a.order, floats, (count, blocks * size), lambda x: codes.decode(x, recipe.a.format, tl.f32)
            )
            for row in tl.range(count):
                for block in tl.range(blocks):
                    x = tl.load(floats[row:, block * size :], layout)
                    # A NaN or an infinity becomes the scale, and so reaches every sum of its row.
                    scale = tl.reduce(codes.magnitude_bits(x), 1, tl.maximum).bitcast(tl.f32) * (1 / 127)
                    ratio = tl.minimum(tl.maximum(x / tl.maximum(scale, tl.f32.quantum), -127), 127)
                    integers = codes.nearest_integer(ratio).relayout(tl.Layout.vectors((1, size), size)).to(tl.i8)
                    tl.store(left.values[top + row :, block * size :], tl.take(integers, 1, order))
                    tl.store(left.factors[top + row :, block:], scale * unit)

    def _find_corrections(self, left: Left, blocks: tl.Tile) -> None:
        """Minus what B's shift adds to each block's sums: the instruction's own result for a B of that shift."""
        instruction, size = self.recipe.engine.instruction, self.recipe.integer_block
        assert left.corrections
        shift = tl.full(instruction.b.layout.tiled((size, instruction.n)), self.recipe.engine.b_shift, tl.u8)
        for row in tl.range(tl.round_up(self.height, self.recipe.row_unit)):
            for block in tl.range(blocks):
                a = tl.load(left.values[row:, block * size :], instruction.a.layout.tiled((1, size)))
                added = tl.mma(a, shift, tl.accumulator(instruction, 1, instruction.n), instruction)
                first = tl.take(coded_tile.as_words(-added), 1, [0], tl.Layout((1, 1)))
                tl.store(left.corrections[row:, block:], first)


def _dequantize(source: Codes, columns: tl.Index, rows: tuple[tl.Index, tl.Index], to: tl.View, width: int) -> None:
    """Write the values of a range of a block's rows, rounded up to 32, `width` columns at a time."""
    step, size = round_depth(source.element), min(source.coding.format.block or 32, 32)
    for column in tl.range(0, columns, width):
        part = source[:, column:]
        for top in tl.range(rows[0], tl.round_up(rows[1], 32), size):
            scale, offset = part.scale(top, width), part.offset(top, width)
            for k in (top + at for at in tl.range(0, size, step)):
                pieces = sorted(part.values(k // step, width, scale, offset), key=lambda piece: piece[0])
                tl.store(to[k - rows[0] :, column:], tl.concatenate([row for _, row in pieces], 0).to(to.format))
