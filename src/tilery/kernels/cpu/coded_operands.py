"""How one task's blocks reach its register tiles when either operand is quantized."""

from collections.abc import Callable

from tilery import lang as tl
from tilery.kernels.cpu import coded_tile, planes
from tilery.kernels.cpu.decoding import Codes, Piece, round_depth
from tilery.kernels.cpu.integer_left import IntegerLeft
from tilery.kernels.cpu.operands import Operands, Right
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import Left
from tilery.kernels.problem import Coding


class CodedOperands(Operands):
    def left(self, k: tl.Tile, depth: tl.Tile) -> Left:
        if self.recipe.integer_block:
            integers = IntegerLeft(self.recipe, self.left_buffer(depth), self.staged_b)
            if self.recipe.a.coding:
                return integers.decode(self._left_codes(k))
            return (integers.split if self.recipe.digits > 1 else integers.round)(self.stored_left(k))
        if not self.recipe.a.coding:
            return super().left(k, depth)
        staged = self.left_buffer(depth)
        # A dense B has blocks of its own, which may straddle A's.
        for top in tl.range(k // planes.BLOCK_K * planes.BLOCK_K, k + depth, planes.BLOCK_K):
            first, stop = tl.maximum(k, top), tl.minimum(k + depth, top + planes.BLOCK_K)
            to, lanes = staged[:, first - k :].T, self.recipe.target.vector_bytes // 4
            dequantize(self._left_codes(top), self.height, (first - top, stop - top), to, lanes)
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
        dequantize(
            source, tl.round_up(staged.shape[1], self.recipe.width), (0, depth), staged, min(width, source.coding.width)
        )
        return staged

    def multiply(self, a: Left, b: Right, depth: tl.Tile, shape: tuple[int, int], prefetch: Prefetch | None) -> tl.Tile:
        if self.recipe.path == "coded":
            return coded_tile.multiply(self.recipe, a, b, depth, shape, prefetch)
        return super().multiply(a, b, depth, shape, prefetch)

    def _right_codes(self, coding: Coding, k: tl.Tile, columns: slice) -> Codes:
        return Codes(coding, planes.block_views(coding, self.b, self.geometry.k, self.geometry.n, k))[:, columns]

    def _left_codes(self, k: tl.Tile) -> Codes:
        """A quantized A lies as its transpose would."""
        coding = self.recipe.a.coding
        assert coding
        return Codes(coding, planes.block_views(coding, self.a, self.geometry.k, self.geometry.m, k))[:, self.rows]


def _put(to: tl.View, rows: list[Piece]) -> None:
    tl.store(to, tl.concatenate([row for _, row in rows], 0).to(to.format))


def dequantize(
    source: Codes,
    columns: tl.Index,
    rows: tuple[tl.Index, tl.Index],
    to: tl.View,
    width: int,
    put: Callable[[tl.View, list[Piece]], None] = _put,
) -> None:
    """Write the values of a range of a block's rows, rounded up to 32, `width` columns at a time."""
    step, size = round_depth(source.element), min(source.coding.format.block or 32, 32)
    for column in tl.range(0, columns, width):
        part = source[:, column:]
        for top in tl.range(rows[0], tl.round_up(rows[1], 32), size):
            scale, offset = part.scale(top, width), part.offset(top, width)
            for k in (top + at for at in tl.range(0, size, step)):
                pieces = sorted(part.values(k // step, width, scale, offset), key=lambda piece: piece[0])
                put(to[k - rows[0] :, column:], pieces)
