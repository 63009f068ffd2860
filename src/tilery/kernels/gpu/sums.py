"""One wave's sums, and how a step's fragments are added to them."""

from functools import cache
from itertools import product

from tilery import lang as tl
from tilery.kernels.gpu import words
from tilery.kernels.gpu.scales import Scales, sums_layout
from tilery.kernels.gpu.staging import as_operand
from tilery.kernels.gpu.tiling import Tiling

Fragments = list[list[tl.Tile]]  # for each tile, an operand for each instruction of the step


class Sums:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.instruction, self.layout = tiling, tiling.engine.instruction, sums_layout(tiling)
        self.zeros = tl.full(self.layout, 0, self.instruction.c.format)
        self.total = tl.Variable(self.zeros)
        # Where one operand is shifted, the sums of the other's rows or columns make up for it.
        self.lines = {
            axis: [tl.Variable(self._tiles(self.zeros)[0]) for _ in range(tiling.tiles[axis])]
            for axis in (0, 1)
            if tiling.engine.sides[1 - axis].shift
        }

    def _tiles(self, whole: tl.Tile) -> list[tl.Tile]:
        return [tl.Tile(self.instruction.c.layout, [value]) for value in whole.values]

    def _whole(self, tiles: list[tl.Tile]) -> tl.Tile:
        return tl.Tile(self.layout, (tile.values[0] for tile in tiles))

    def add(self, a: Fragments, b: Fragments, scales: list[Scales], fetched: list[list[tl.Tile]], step: int) -> None:
        if self.tiling.engine.block:
            self._add_scaled(a, b, *(each.factors(own, step) for each, own in zip(scales, fetched, strict=True)))
            return
        promotes = self.tiling.engine.promotes
        sums, columns = self._tiles(self.zeros if promotes else self.total.value), len(b)

        @cache
        def scale(axis: int, tile: int, number: int) -> tl.Tile:
            return scales[axis].operand(fetched[axis], step, tile, number)

        for number, i, j in product(range(len(a[0])), range(len(a)), range(columns)):
            others = (
                {"scale_a": scale(0, i, number), "scale_b": scale(1, j, number)} if self.instruction.scale_a else {}
            )
            at = i * columns + j
            sums[at] = tl.issue(self.instruction, a[i][number], b[j][number], sums[at], **others)
        self.total.value = self.total.value + self._whole(sums) if promotes else self._whole(sums)
        for axis, lines in self.lines.items():
            for line, fragments in zip(lines, (a, b)[axis], strict=True):
                line.value = self._line_sums(fragments, axis, line.value)

    def _product(self, a: list[tl.Tile], b: list[tl.Tile], total: tl.Tile) -> tl.Tile:
        for left, right in zip(a, b, strict=True):
            total = tl.issue(self.instruction, left, right, total)
        return total

    def _line_sums(self, fragments: list[tl.Tile], axis: int, total: tl.Tile) -> tl.Tile:
        """`total`, plus the sum along K of each row of A or column of B: a product with ones."""
        name = "ba"[axis]
        other = self.instruction.inputs[name]
        vector = tl.full(words.vector(other.width), 1, tl.f32 if other.format.is_float else other.format)
        exact = vector if other.format.bits == 32 else vector.to(other.format)
        ones = [as_operand(words.recast(exact, tl.u32), self.tiling, name)] * len(fragments)
        return self._product(*((ones, fragments) if axis else (fragments, ones)), total)

    def _add_scaled(
        self,
        a: Fragments,
        b: Fragments,
        left: tuple[tl.Tile | None, tl.Tile | None],
        right: tuple[tl.Tile | None, tl.Tile | None],
    ) -> None:
        """Scales are applied to a block's own sums, which rounds no element."""
        (a_scale, _), (b_scale, b_offset) = left, right
        zero, terms = self._tiles(self.zeros)[0], []
        terms.append((self._whole([self._product(x, y, zero) for x, y in product(a, b)]), b_scale))
        if b_offset is not None:
            rows = [self._line_sums(x, 0, zero) for x in a]
            terms.append((self._whole([row for row in rows for _ in b]), -b_offset))
        for part, factor in terms:
            first, last = (a_scale, factor) if factor is not None else (None, a_scale)
            assert last is not None
            self.total.value = tl.fma(part if first is None else part * first, last, self.total.value)

    def finished(self, depth: tl.Index) -> tl.Tile:
        """The sums, after this wave has been through `depth` elements of K."""
        total, (a, b) = self.total.value, self.tiling.engine.sides
        for axis, lines in self.lines.items():
            places = product(*map(range, self.tiling.tiles))
            total += self._whole([lines[place[axis]].value for place in places]) * (b, a)[axis].shift
        return total + tl.scalar(depth).to(tl.i32) * (a.shift * b.shift) if a.shift and b.shift else total
