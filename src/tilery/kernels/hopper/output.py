"""The wgmma kernel's epilogue.

Each wave finishes its 16 rows in pieces 128 bytes wide, and leaves each in scratch for TMA to store.
So the wave is at its next tile while the last one drains, and TMA sees to the result's edges.
"""

from collections.abc import Iterator

from tilery import lang as tl
from tilery.kernels.epilogue import finish, is_long
from tilery.kernels.gpu import words
from tilery.kernels.gpu.order import Pointers, at_indices
from tilery.kernels.gpu.output import view_of, with_whole_scales
from tilery.kernels.hopper.recipe import BUFFER_BYTES, WAVE_ROWS, Recipe
from tilery.kernels.hopper.tensors import ATOM_BYTES, ROW_BYTES, Mapped, swizzled


class Output:
    def __init__(self, recipe: Recipe, pointers: Pointers, m: tl.Index, wave: tl.Tile) -> None:
        self.recipe, self.pointers, self.edges = recipe, pointers, (m, recipe.problem.n)
        self.width, self.lane = ROW_BYTES // recipe.problem.out.format.bytes, tl.lane_id() % 32
        if recipe.out:
            own = recipe.buffers * BUFFER_BYTES
            self.memory = tl.scratch(4 * recipe.consumers * own, alignment=ATOM_BYTES) + wave * own
            self.buffer = tl.Variable(0)

    def write(self, sums: tl.Tile, indices: list[tl.Tile], row: tl.Tile, first: tl.Tile) -> None:
        problem = self.recipe.problem
        pointers = at_indices(problem, self.pointers, indices)
        for total, column in self._pieces(sums, row, first):
            total, bias = with_whole_scales(problem, total, pointers, row, column), None
            if problem.bias:
                loaded = tl.Variable(tl.full(total.layout, 0, problem.bias.format))
                for masked in self._masks(row, column):
                    place = view_of(problem, "bias", pointers, self.edges)[row:, column:]
                    loaded.value = tl.load(place, total.layout, masked)
                bias = loaded.value
            result = finish(total, bias, problem.activation, problem.out.format)
            if out := self.recipe.out:
                self._send(result, out, out.corner(column, row, indices))
                continue
            for masked in self._masks(row, column):
                tl.store(view_of(problem, "out", pointers, self.edges)[row:, column:], result, masked)

    def close(self) -> None:
        if self.recipe.out:
            with tl.when(self.lane == 0):
                tl.nvidia.store_wait()

    def _pieces(self, sums: tl.Tile, row: tl.Tile, first: tl.Tile) -> Iterator[tuple[tl.Tile, tl.Tile]]:
        """Those that are in the result, each with its column. A long epilogue is a loop, so it is compiled once."""
        recipe, (m, n) = self.recipe, self.edges
        pieces = {at: _columns(sums, at, self.width) for at in range(0, recipe.columns, self.width)}
        if recipe.out and not is_long(recipe.problem.activation):
            for at, piece in pieces.items():
                with tl.when((row < m) & (first + at < n)):
                    yield piece, first + at
            return
        for column in tl.range(first, tl.where(row < m, tl.minimum(n, first + recipe.columns), 0), self.width):
            chosen = tl.Variable(pieces[0])
            for at, piece in list(pieces.items())[1:]:
                with tl.when(column == first + at):
                    chosen.value = piece
            yield chosen.value, column

    def _masks(self, row: tl.Tile, column: tl.Tile) -> Iterator[bool]:
        """A mask costs a branch for each element, so only pieces at an edge have one."""
        recipe, (m, n), inside = self.recipe, self.edges, tl.scalar(True)
        if recipe.given_m or recipe.problem.m % WAVE_ROWS or n % self.width:
            inside = (row + WAVE_ROWS <= m) & (column + self.width <= n)
            with tl.when(~inside):
                yield True
        with tl.when(inside):
            yield False

    def _send(self, result: tl.Tile, out: Mapped, corner: tuple[tl.Index, ...]) -> None:
        buffer, size, buffers = self.buffer.value, result.format.bytes, self.recipe.buffers
        self.buffer.value = tl.where(buffer == buffers - 1, 0, buffer + 1)
        start = self.memory + buffer * BUFFER_BYTES
        with tl.when(self.lane == 0):
            tl.nvidia.store_wait(buffers - 1)
        tl.barrier("wave", "scratch")
        # Each register is two neighbouring columns of eight, in a row and in the eighth after it.
        for at, register in enumerate(result.values):
            place = start + swizzled(self.lane // 4, (8 * at + self.lane % 4 * 2) * size)
            for half, pair in enumerate(words.cut(tl.Tile(words.vector(4), [register]), 2)):
                tl.store(words.view(place + half * ATOM_BYTES, result.format, 2, 2 * size), pair)
        tl.nvidia.proxy_fence()
        tl.barrier("wave", "scratch")
        with tl.when(self.lane == 0):
            tl.nvidia.tensor_store(start, self.pointers["out"], out.map, *corner)
            tl.nvidia.store_commit()


def _columns(sums: tl.Tile, start: int, count: int) -> tl.Tile:
    """Each register holds eight columns."""
    piece = tl.Layout((WAVE_ROWS, 8), tuple(dim for dim in sums.layout.dims if dim.hardware != "register"))
    return tl.Tile(piece.tiled((WAVE_ROWS, count)), sums.values[start // 8 : (start + count) // 8])
