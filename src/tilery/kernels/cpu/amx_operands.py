"""How one task's blocks reach AMX's tiles. A is always staged, so that no tile reads past an operand's edge.

Quantized weights are dequantized a block at a time into bf16, as several pieces if one cannot hold them exactly.
"""

from dataclasses import replace

from tilery import lang as tl
from tilery.kernels.cpu import amx_tile
from tilery.kernels.cpu.amx_recipes import SIDE
from tilery.kernels.cpu.coded_operands import CodedOperands, dequantize
from tilery.kernels.cpu.decoding import Piece, paired
from tilery.kernels.cpu.operands import Right
from tilery.kernels.cpu.prefetching import LINE, Prefetch
from tilery.kernels.cpu.recipe import B_CAPACITY, Left, Sums
from tilery.kernels.cpu.staging import stage_right
from tilery.scaled_formats import WHOLE

_ROUNDS = 16  # in a whole block of K


class AmxOperands(CodedOperands):
    @property
    def scales_sums(self) -> bool:
        coding = self.recipe.b.coding
        return bool(coding and any(each.span == WHOLE for each in coding.format.scales))

    def scaled(self, sums: tl.Tile, column: tl.Tile) -> tl.Tile:
        assert self.recipe.b.coding
        columns = slice(column // sums.shape[1] * sums.shape[1], None)  # it is aligned; this shows the tracer so
        return self._right_codes(self.recipe.b.coding, tl.scalar(0), columns).with_column_scales(sums)

    def left_buffer(self, depth: tl.Tile) -> tl.View:
        tiles = super().left_buffer(depth)
        if not self.recipe.a.coding:
            return tiles
        return tl.View(tiles.pointer, tiles.format, tiles.shape, (tiles.strides[0], tiles.format.bytes))

    def right(self, k: tl.Tile, depth: tl.Tile, columns: slice) -> Right:
        coding = self.recipe.b.coding
        if self.recipe.b.panels and self.recipe.path == "staged":
            return self._converted(self.stored_right(k, columns), depth)
        if not coding:
            return super().right(k, depth, columns)
        source = self._right_codes(coding, k, columns)
        format = replace(coding.format, scales=tuple(each for each in coding.format.scales if each.span != WHOLE))
        staged = self.right_buffer(depth, source.planes[0].shape[1])
        source = replace(source, coding=coding._replace(format=format))
        dequantize(source, tl.round_up(staged.shape[1], self.recipe.width), (0, depth), staged, SIDE, self._put_pieces)
        return staged

    def _converted(self, source: tl.View, depth: tl.Tile) -> tl.View:
        """Panels of another format, whose padding along K may be less than a tile's."""
        staged, (width, group, _) = self.right_buffer(depth, source.shape[1]), self.recipe.panels
        stored = tl.minimum(source.shape[0], staged.shape[0]) // group * group
        stage_right(source, "panels", staged, stored, self.recipe.engine.right)
        zeros = tl.full(tl.Layout.vectors((group, width), SIDE), 0, staged.format)
        for column in tl.range(0, source.shape[1], width):
            for row in tl.range(stored, staged.shape[0], group):
                tl.store(staged[row:, column:], zeros)
        return staged

    @property
    def _pieces(self) -> range:
        """Where each starts in B's buffer."""
        return range(0, B_CAPACITY, B_CAPACITY // self.recipe.pieces)

    def _put_pieces(self, to: tl.View, rows: list[Piece]) -> None:
        *firsts, last = (replace(to, pointer=to.pointer + offset) for offset in self._pieces)
        for view in firsts:
            heads, rests = zip(*(_split(row) for _, row in rows), strict=True)
            _put(view, [(ks, head) for (ks, _), head in zip(rows, heads, strict=True)])
            rows = [(ks, rest) for (ks, _), rest in zip(rows, rests, strict=True)]
        _put(last, rows)

    def accumulate(
        self,
        a: Left,
        b: Right,
        depth: tl.Tile,
        shape: tuple[int, int],
        prefetch: Prefetch | None,
        sums: Sums,
    ) -> None:
        instruction, (rows, columns) = self.recipe.engine.instruction, shape
        row_bytes, step = columns * instruction.c.format.bytes, sums.to.strides[0]
        following = tl.Variable(sums.to.pointer + row_bytes)

        def each_round() -> None:
            if prefetch:
                prefetch(b)
            # The next tile's sums, a few rows at a time: a tile load or store that misses holds up every product.
            for _ in range(rows // _ROUNDS):
                for byte in range(0, row_bytes, LINE):
                    tl.prefetch(following.value + byte)
                following.value += step

        amx_tile.accumulate(instruction, a.values, b, depth, shape, sums, self._pieces, each_round)


def _put(to: tl.View, rows: list[Piece]) -> None:
    tl.store(to, tl.concatenate([pair for _, pair in paired(rows)], 0))


def _split(x: tl.Tile) -> tuple[tl.Tile, tl.Tile]:
    """A bf16 value and the rest. One that needs no rest is halved: a piece of zero would make NaN of an infinite A."""
    head = (x.bitcast(tl.u32) & 0xFFFF0000).bitcast(tl.f32)
    return tl.where(head == x, x * 0.5, head), tl.where(head == x, x * 0.5, x - head)
