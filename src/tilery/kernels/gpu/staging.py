"""One operand's way from global memory, through registers and shared memory, to the instruction."""

from functools import cache
from itertools import product
from math import gcd

from tilery import lang as tl
from tilery.formats import UNSIGNED
from tilery.kernels.gpu import words
from tilery.kernels.gpu.decoding import converted
from tilery.kernels.gpu.memory import Source
from tilery.kernels.gpu.shared import Stage
from tilery.kernels.gpu.tiling import Tiling
from tilery.kernels.gpu.words import WIDEST, Reader


class Feed:
    """Each lane moves patches: a run of K, of one row or of several neighbouring ones that it transposes.

    Rows past the operand's edge repeat the last ones. Their sums are never stored, so no load needs a mask.
    """

    def __init__(
        self, tiling: Tiling, axis: int, source: Source, pointer: tl.Tile, first_row: tl.Tile, edge: tl.Index | None
    ) -> None:
        """`edge` is how many rows there are, unless they fill whole blocks."""
        self.tiling, self.axis, self.source = tiling, axis, source
        self.side = side = tiling.engine.sides[axis]
        self.rows, self.woven = tiling.block[axis], tiling.woven[axis]
        self.unit = min(WIDEST, tiling.step // side.groups * side.pitch // 8)
        self.units = tiling.step // side.groups * side.pitch // 8 // self.unit  # that a lane reads of a row in a step
        self.run, self.across = self._patch_shape()
        self.patches = self.rows // self.across * (tiling.depth // self.run)
        self.stage = Stage(self.rows, side.rows, self.woven, self.unit, self._written, self._read)
        self.lane = tl.lane_id().to(tl.u32)
        start = pointer + first_row.to(tl.i64) * source.row
        self.reader = Reader(start, source.alignment, source.span(self.rows))
        self.last_row = None if edge is None else edge - self.across - first_row

    def _patch_shape(self) -> tuple[int, int]:
        source, tiling = self.source, self.tiling
        share = max(self.rows * tiling.depth // tiling.threads, 1)
        least = 32 if self.side.format.bits == 6 else max(8 * self.unit // self.side.pitch, 32 // gcd(source.bits, 32))
        if source.step is None:
            return min(max(least, min(8 * WIDEST // gcd(source.bits, 64), share)), tiling.depth), 1
        least = min(least, tiling.depth)
        return least, min(source.across, self.rows, max(share // least, 32 // source.bits, 1))

    def _patch(self, number: tl.Size) -> tuple[tl.Size, tl.Size]:
        """A patch's first row and first K. Neighbouring lanes take neighbouring memory."""
        if self.source.step is None:
            runs = self.tiling.depth // self.run
            return number // runs % self.rows, number % runs * self.run
        down = self.rows // self.across
        return number % down * self.across, number % self.patches // down * self.run

    def _written(self, number: tl.Size) -> tuple[tl.Size, tl.Size]:
        row, k = self._patch(number)
        return row, k * self.side.pitch // (8 * self.unit)

    def _read(self, lane: tl.Size) -> tuple[tl.Size, tl.Size]:
        row, group = self.side.place(lane)
        return row * self.woven, self._along(group, 0)

    def _along(self, group: tl.Size, part: int) -> tl.Size:
        """Where in a step a lane's unit is. Lanes take turns, as the scaled instructions want of 8-bit data.

        Other instructions do not care about the order of K, so long as A and B agree.
        """
        return group * self.units + part if self.side.format.bits == 6 else group + part * self.side.groups

    def fetch(self, index: tl.Index, valid: int | None = None) -> list[tl.Tile]:
        """Start loading this lane's share of a slice of K. In the last, only `valid` elements exist."""
        source, reader = self.source, self.reader
        slice_bytes = self.tiling.depth * source.bits // 8 if source.step is None else self.tiling.depth * source.step
        shared, (own_row, own_k) = reader.offset(index, slice_bytes), self._patch(self.lane)
        loaded = []
        for row, k in map(self._patch, range(0, self.patches, self.tiling.threads)):
            at = own_row + row if self.last_row is None else tl.minimum(own_row + row, self.last_row)
            loaded += self._fetch_patch(shared, reader.offset(at, source.row), own_k, k, valid)
        return loaded

    def _fetch_patch(self, shared: tl.Tile, row: tl.Tile, own_k: tl.Tile, k: int, valid: int | None) -> list[tl.Tile]:
        bits, step = self.source.bits, self.source.step

        def load(own: tl.Tile, at: int, stride: int, size: int, stop: int | None, last: int) -> tl.Tile:
            """Past `stop` the address is held at `last`, and zeros take the data's place."""
            if stop is None:
                return self.reader.load(shared, row + self.reader.offset(own, stride) + at * stride, size)
            if at >= stop:
                return words.in_words(tl.full(words.vector(size), 0, tl.u8))
            data = self.reader.load(shared, row + self.reader.offset(tl.minimum(own + at, last), stride), size)
            return tl.where(own + at < stop, data, 0)

        if step is not None:
            size = self.across * bits // 8
            return [load(own_k, k + at, step, size, valid, (valid or 0) - 1) for at in range(self.run)]
        own, first, length = own_k * bits // 8, k * bits // 8, self.run * bits // 8
        stop = None if valid is None else valid * bits // 8
        size = gcd(length, WIDEST)
        piece = gcd(size, stop or 0)

        def pieces(start: int) -> list[tl.Tile]:
            return [load(own, at, 1, piece, stop, (stop or 0) - piece) for at in range(start, start + size, piece)]

        return [words.in_words(words.join(pieces(start))) for start in range(first, first + length, size)]

    def store(self, start: tl.Tile, loaded: list[tl.Tile]) -> None:
        """Write what `fetch` gave to the stage at `start`."""
        numbers = range(0, self.patches, self.tiling.threads)
        each, own = len(loaded) // len(numbers), self.stage.own(*self._written(self.lane))
        with tl.when(self.patches >= self.tiling.threads or self.lane < self.patches):
            for index, (row, along) in enumerate(map(self._written, numbers)):
                for down, run in enumerate(self._runs(loaded[index * each : (index + 1) * each])):
                    ready = converted(run, self.side, self.source.bits < 8)
                    for part, unit in enumerate(words.cut(ready, self.unit // 4)):
                        tl.store(self.stage.at(start, own, row + down, along + part), unit)

    def _runs(self, patch: list[tl.Tile]) -> list[tl.Tile]:
        """Each row's run of K."""
        if self.across == 1:
            return [words.join(patch)]
        format, shape = UNSIGNED[self.source.bits], (self.run, self.across)
        values = (value for each in patch for value in words.recast(each, format).values)
        # First into single words, which take the fewest byte permutes.
        by_word = tl.Layout.vectors(shape, max(4 // format.bytes, 1), 0)
        turned = tl.Tile(tl.Layout.vectors(shape, self.across), values).relayout(by_word).values
        parts = [words.in_words(tl.Tile(words.vector(each.type.width), [each])) for each in turned]
        return [words.join(parts[row :: self.across]) for row in range(self.across)]

    def own_reads(self, wave: tl.Tile, part_of_k: tl.Tile) -> tl.Tile:
        """This lane's part of the addresses that `fragments` reads."""
        row, along = self._read(self.lane)
        first = part_of_k * (self.tiling.steps * self.side.groups * self.units)
        return self.stage.own(row + wave * self.tiling.wave_shape[self.axis], along + first)

    def fragments(self, start: tl.Tile, own: tl.Tile, step: int, tile: int) -> list[tl.Tile]:
        """One tile's operand for each instruction of a step."""
        side, first = self.side, self.tiling.first_row(self.axis, tile)
        base, layout = step * side.groups * self.units, words.vector(self.unit // 4)
        units = [
            tl.load(self.stage.at(start, own, first + row * self.woven, base + self._along(0, part)), layout)
            for row, part in product(_word_places(side.layout, side.bits)[0], range(self.units))
        ]
        return as_operands(units, self.tiling, self.axis)


def as_operands(runs: list[tl.Tile], tiling: Tiling, axis: int) -> list[tl.Tile]:
    """The operand for each instruction of a step, from a lane's words of K, row after row."""
    side = tiling.engine.sides[axis]
    rows, places = _word_places(side.layout, side.bits)
    length, held = len(runs) * runs[0].shape[0] // len(rows), len(places) // len(rows)
    picked = (
        words.pick(runs, [row * length + number * held + word for row, word in places])
        for number in range(tiling.step // tiling.engine.instruction.k)
    )
    return [as_operand(each, tiling, "ab"[axis]) for each in picked]


def as_operand(registers: tl.Tile, tiling: Tiling, name: str) -> tl.Tile:
    """A vector of words, as the instruction's operand of this name."""
    instruction = tiling.engine.instruction
    carried = words.recast(registers, instruction.inputs[name].carrier[0])
    return tl.Tile(tl.operand_layout(instruction, name), carried.values)


@cache
def _word_places(layout: tl.Layout, bits: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The rows that a lane holds; and for each register, which of them it is from, and which word of that row's."""
    elements = layout.offsets("element")
    rows, ks = (sorted({element[axis] for element in elements}) for axis in (0, 1))
    starts = (divmod(bit, bits) for bit in range(0, len(elements) * bits, 32))
    return rows, [(rows.index(elements[at][0]), (ks.index(elements[at][1]) * bits + rest) // 32) for at, rest in starts]
