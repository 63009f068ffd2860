"""NVIDIA's ways from global memory to mma.sync: cp.async into shared memory, and ldmatrix out of it."""

from collections.abc import Callable

from tilery import lang as tl
from tilery.kernels.gpu import words
from tilery.kernels.gpu.decoding import converted
from tilery.kernels.gpu.engines import Side
from tilery.kernels.gpu.memory import Source
from tilery.kernels.gpu.pairs import can_decode, decoded, in_decoded_order
from tilery.kernels.gpu.shared import Pattern, Stage
from tilery.kernels.gpu.staging import Feed, as_operands
from tilery.kernels.gpu.tiling import Tiling
from tilery.kernels.gpu.words import WIDEST

_MATRIX = 8  # rows that ldmatrix reads at once, each one unit of 16 bytes
_UNITS = 4  # of each row in a step


def reads_matrices(tiling: Tiling) -> bool:
    """Whether ldmatrix suits both operands. It orders K otherwise than plain loads do, so they must agree."""
    a, b = tiling.engine.sides
    is_whole_step = tiling.step * a.pitch == 8 * WIDEST * _UNITS
    return tiling.target.architecture == "nvidia" and a.groups == 4 and a.pitch == b.pitch <= 32 and is_whole_step


def _pointed_at(side: Side, lane: tl.Size) -> tuple[tl.Size, tl.Size]:
    """The row and the unit that a lane gives ldmatrix, so that registers come in the instruction's order."""
    return lane % side.rows, lane % 32 // side.rows


def _load_matrices(side: Side, address: Callable[[int], tl.Tile], transposed: bool = False) -> list[tl.Tile]:
    """A step's four words for each row that a lane holds. `address` gives the lane's, so many units further on."""
    halves = side.rows // _MATRIX
    firsts = range(0, _UNITS, _UNITS // halves)
    loaded = [tl.Tile(words.vector(4), tl.nvidia.load_matrices(address(at), 4, transposed).values) for at in firsts]
    return [words.pick(loaded, range(half, 4 * halves, halves)) for half in range(halves)]


class MatrixFeed(Feed):
    """Through registers, for sm_75 and for operands that cp.async cannot take."""

    def _read(self, lane: tl.Size) -> tuple[tl.Size, tl.Size]:
        row, along = _pointed_at(self.side, lane)
        return row * self.woven, along

    def fragments(self, start: tl.Tile, own: tl.Tile, step: int, tile: int) -> list[tl.Tile]:
        first = self.tiling.first_row(self.axis, tile)
        runs = _load_matrices(self.side, lambda at: self.stage.at(start, own, first, step * _UNITS + at).pointer)
        return as_operands(runs, self.tiling, self.axis)


class _Lines(Stage):
    """A stage whose units lie line by line, as they do in global memory."""

    def __init__(self, length: int, tile_rows: int, woven: int, write: Pattern, read: Pattern) -> None:
        self.length = length
        super().__init__(0, tile_rows, woven, WIDEST, write, read)

    def _plain(self, row: tl.Size, along: tl.Size) -> tl.Size:
        return super()._plain(row, along * 0) * self.length + along


class CopiedFeed:
    """Bytes reach shared memory as they are, with no register on the way. Narrow weights are decoded when read.

    A line is a row's slice of K; or if the operand is `turned`, the block's rows at one element of K.
    """

    def __init__(
        self, tiling: Tiling, axis: int, source: Source, pointer: tl.Tile, first_row: tl.Tile, edge: tl.Index | None
    ) -> None:
        self.tiling, self.axis, self.source = tiling, axis, source
        self.side = side = tiling.engine.sides[axis]
        self.turned, self.woven, self.matrices = side.way == "turned", tiling.woven[axis], reads_matrices(tiling)
        rows = tiling.block[axis]
        self.lines, elements = (tiling.depth, rows) if self.turned else (rows, tiling.depth)
        self.length = elements * side.pitch // (8 * WIDEST)
        self.run = tiling.step // side.groups * side.pitch // 8  # bytes that a lane reads of a row in a step
        lanes = max(WIDEST // self.run, 1)  # that share a unit, and so one of its passes through the banks
        self.stage = _Lines(self.length, side.rows, self.woven, self._written, lambda at: self._read(at * lanes))
        self.lane = tl.lane_id().to(tl.u32)
        self.stride = (source.step or 0) if self.turned else source.row
        line, along = self._written(self.lane)
        self.first = pointer + first_row.to(tl.i64) * source.row + line.to(tl.i64) * self.stride
        self.first += (along * WIDEST).to(tl.i64)
        self.rows_left = None if edge is None else words.as_index(edge) - first_row.to(tl.i64)

    def _written(self, number: tl.Size) -> tuple[tl.Size, tl.Size]:
        return number // self.length % self.lines, number % self.length

    def _read(self, lane: tl.Size) -> tuple[tl.Size, tl.Size]:
        if not self.matrices:
            row, group = self.side.place(lane)
            return row * self.woven, group * min(self.run, WIDEST) // WIDEST
        row, along = _pointed_at(self.side, lane)
        return (along * _MATRIX + row % _MATRIX, row // _MATRIX) if self.turned else (row * self.woven, along)

    def copy(self, start: tl.Tile, index: tl.Index, valid: tl.Index | None = None) -> None:
        """Start copying this lane's share of a slice of K. What is past `valid` elements, or an edge, is zero."""
        threads, units = self.tiling.threads, self.lines * self.length
        slice_bytes = self.lines * self.stride if self.turned else self.length * WIDEST
        source, (own_line, own_along) = self.first + words.as_index(index) * slice_bytes, self._written(self.lane)
        own = self.stage.own(own_line, own_along)
        lines, elements = (valid, self.rows_left) if self.turned else (self.rows_left, valid)
        with tl.when(units >= threads or self.lane < units):
            for line, along in map(self._written, range(0, units, threads)):
                count: tl.Index | None = None
                if elements is not None:
                    count = elements * self.side.pitch // 8 - ((own_along + along) * WIDEST).to(tl.i64)
                if lines is not None:
                    count = tl.where((own_line + line).to(tl.i64) < lines, WIDEST if count is None else count, 0)
                to = self.stage.at(start, own, line, along).pointer
                tl.nvidia.copy_async(to, source + (line * self.stride + along * WIDEST), WIDEST, count)

    def own_reads(self, wave: tl.Tile, part_of_k: tl.Tile) -> tl.Tile:
        """This lane's part of the addresses that `fragments` reads."""
        tiling, (line, along) = self.tiling, self._read(self.lane)
        row, k = wave * tiling.wave_shape[self.axis], part_of_k * (tiling.steps * tiling.step)
        if self.turned:
            return self.stage.own(line + k, along + row // _MATRIX)
        own = self.stage.own(line + row, along + k * self.side.pitch // (8 * WIDEST))
        return own + self.side.place(self.lane)[1] * self.run % WIDEST

    def fragments(self, start: tl.Tile, own: tl.Tile, step: int, tile: int) -> list[tl.Tile]:
        """One tile's operand for each instruction of a step."""
        side, first = self.side, self.tiling.first_row(self.axis, tile)
        base = step * self.run * side.groups // WIDEST

        def address(at: int) -> tl.Tile:
            line, along = ((base + at) * _MATRIX, first // _MATRIX) if self.turned else (first, base + at)
            return self.stage.at(start, own, line, along).pointer

        if self.matrices:
            runs = _load_matrices(side, address, self.turned)
        else:
            rows = sorted({row for row, _ in side.layout.offsets("element")})
            runs = [self._load_run(start, own, first + row * self.woven, base) for row in rows]
        return as_operands([*map(self._values, runs)], self.tiling, self.axis)

    def _load_run(self, start: tl.Tile, own: tl.Tile, row: int, base: int) -> tl.Tile:
        length, groups = min(self.run, WIDEST) // 4, self.side.groups
        units = (self.stage.at(start, own, row, base + part * groups) for part in range(max(self.run // WIDEST, 1)))
        return words.join([tl.load(words.view(each.pointer, tl.u32, length), words.vector(length)) for each in units])

    def _values(self, run: tl.Tile) -> tl.Tile:
        side, other = self.side, self.tiling.engine.sides[1 - self.axis]
        if side.pitch < other.pitch and can_decode(side.stored.element, side.format, tl.target()):
            return decoded(run, side.stored.element, side.format, 16 // side.pitch)
        if side.pitch < other.pitch:
            return in_decoded_order(converted(run, side, is_packed=True), side.pitch)
        return in_decoded_order(run, other.pitch) if other.pitch < side.pitch else run
