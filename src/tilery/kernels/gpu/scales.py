"""A quantized operand's scales. They are few, so each wave reads its own straight from global memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import mul

from tilery import lang as tl
from tilery.kernels import codes
from tilery.kernels.gpu import words
from tilery.kernels.gpu.memory import Planes
from tilery.kernels.gpu.staging import as_operand
from tilery.kernels.gpu.tiling import Tiling

_ONE = 127  # as an e8m0 code


class Scales:
    """Those that change along K, for one wave's rows or columns. An operand that has none has no `planes`."""

    def __init__(
        self, tiling: Tiling, axis: int, planes: Planes | None, pointer: tl.Tile, first: tl.Tile, part_of_k: tl.Tile
    ) -> None:
        self.tiling, self.axis, self.planes, self.pointer = tiling, axis, planes, pointer
        self.side = tiling.engine.sides[axis]
        self.levels = [number for number, level in enumerate(self.side.stored.levels) if level.span]
        self.first = tl.minimum(first, planes.width - tiling.wave_shape[axis]) if planes else first
        self.first_k = part_of_k * (tiling.steps * tiling.step)

    def fetch(self, index: tl.Index, is_last: bool = False) -> list[tl.Tile]:
        """Start loading the scales for a slice of K, a step after another. The last slice may be short."""
        if not (self.planes and self.levels):
            return []
        load: Callable[[tl.Index, int, bool], list[tl.Tile]] = self._lines
        if self.tiling.engine.instruction.scale_a:
            start, stop = self.planes.starts[:2]
            load = partial(self._words, self.planes, words.Reader(self.pointer + start, words.WIDEST, stop - start))
        return [each for step in range(self.tiling.steps) for each in load(index, step * self.tiling.step, is_last)]

    def _words(self, planes: Planes, reader: words.Reader, index: tl.Index, k: int, is_last: bool) -> list[tl.Tile]:
        """A lane's scales for up to four tiles lie side by side, so one register takes them."""
        level, woven = self.side.stored.levels[0], self.tiling.woven[self.axis]
        row, group = self.side.place(tl.lane_id().to(tl.u32))
        block, blocks = (self.first_k + k) // level.span + group, self.tiling.depth // level.span
        left = planes.blocks(level) - index * blocks
        # Past the end of K the last scale is repeated. It meets zeros, and a NaN would already have spoilt the sum.
        own = reader.offset(tl.minimum(block, left - 1) if is_last else block, planes.width)
        own += reader.offset(self.first + row * woven, 1)
        offsets = range(0, self.tiling.wave_shape[self.axis], woven * self.side.rows)
        return [reader.load(reader.offset(index, blocks * planes.width), own + at, woven).to(tl.u32) for at in offsets]

    def _lines(self, index: tl.Index, k: int, is_last: bool) -> list[tl.Tile]:
        """Each level's words, for the rows or columns of this lane's sums."""
        lines = []
        for number in self.levels:
            assert self.planes
            level, layout = self.side.stored.levels[number], _line(self.tiling, self.axis)
            block = (self.first_k + (index * self.tiling.depth + k)) // level.span
            last = self.planes.blocks(level) - 1
            at = plane(self.planes, number, self.pointer, tl.minimum(block, last) if is_last else block, self.first)
            at = replace(at, alignment=words.WIDEST)
            loaded = tl.load(at if self.axis else at.T, layout)
            line = words.in_words(tl.Tile(words.vector(layout.size("element")), loaded.values))
            lines.append(tl.where(block <= last, line, 0) if is_last else line)
        return lines

    def operand(self, fetched: list[tl.Tile], step: int, tile: int, number: int) -> tl.Tile:
        """A tile's scale for instruction `number`, in the low byte. The compiler turns the shift into op_sel."""
        register, byte = divmod(tile, self.tiling.woven[self.axis])
        if fetched:
            word = fetched[step * len(fetched) // self.tiling.steps + register] >> 8 * byte
        else:
            word = tl.full(words.vector(1), _ONE, tl.u32)
        return as_operand(word, self.tiling, f"scale_{'ab'[self.axis]}")

    def factors(self, fetched: list[tl.Tile], step: int) -> tuple[tl.Tile | None, tl.Tile | None]:
        """The product of a step's scales, and that of its offsets."""
        format, sums = self.side.stored, self.tiling.engine.instruction.c.format
        found: tuple[list[tl.Tile], list[tl.Tile]] = [], []
        for number, line in zip(self.levels, fetched[step * len(self.levels) :], strict=False):
            level = format.levels[number].format
            stored = tl.Tile(_line(self.tiling, self.axis), words.recast(line, codes.container(level)).values)
            found[number >= len(format.scales)].append(codes.decode(stored, level, sums))
        return reduce(mul, found[0]) if found[0] else None, reduce(mul, found[1]) if found[1] else None


def plane(planes: Planes, number: int, pointer: tl.Tile, block: tl.Index, first: tl.Index) -> tl.View:
    """One row of a level's plane, from column `first`."""
    format = codes.container(planes.format.levels[number].format)
    at = words.as_index(block) * planes.width + words.as_index(first)
    return tl.View(pointer + planes.starts[number] + at * format.bytes, format, (1, planes.width), (0, format.bytes))


def sums_layout(tiling: Tiling) -> tl.Layout:
    """A wave's sums: a register for each tile, row by row."""
    own, woven = tiling.engine.instruction.c.layout, tiling.woven
    lane, element = (
        [(dim.size, dim.axis, dim.stride * woven[dim.axis]) for dim in own.along(hardware)]
        for hardware in ("lane", "element")
    )
    register = [
        digit
        for axis in (1, 0)
        for digit in ((woven[axis], axis, 1), (tiling.tiles[axis] // woven[axis], axis, woven[axis] * own.shape[axis]))
    ]
    return tl.Layout.of(tiling.wave_shape, lane, register, element)


def _line(tiling: Tiling, axis: int) -> tl.Layout:
    """One value for each row or each column of a wave's sums, as one vector in the lanes that hold those."""
    whole = sums_layout(tiling)
    lanes = (dim if dim.axis == axis else dim._replace(stride=0) for dim in whole.along("lane"))
    own = (dim._replace(hardware="element") for dim in whole.dims if dim.axis == axis and dim.hardware != "lane")
    shape = (1, whole.shape[1]) if axis else (whole.shape[0], 1)
    return tl.Layout(shape, (*lanes, *sorted(own, key=lambda dim: dim.stride)))
