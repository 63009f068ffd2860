"""Hopper's matmul for few rows, whose time goes on reading the weights once.

One lane streams a workgroup's columns of B through a ring. Each other wave takes its own 32 of K from
every stage, for all those columns, so it reads and reorders A once for many tiles. The waves' sums
meet in scratch at the end, so there is no second launch. B is the instruction's left operand.
"""

from functools import reduce
from itertools import product
from math import gcd
from operator import add

from tilery import lang as tl
from tilery.ir import Function
from tilery.kernels import codes
from tilery.kernels.gpu import words
from tilery.kernels.gpu.order import Pointers, at_indices, batch_indices
from tilery.kernels.gpu.output import store_finished
from tilery.kernels.gpu.pairs import decoded, in_decoded_order
from tilery.kernels.hopper.ring import Cursor, Ring, wave_number
from tilery.kernels.hopper.stream_recipe import STEP, WAVES, Stream
from tilery.kernels.hopper.tensors import ATOM_BYTES, ROW_BYTES, Mapped, swizzled

_LIGHT_REGISTERS = 96  # with which two workgroups fit a multiprocessor
_PADDING = 8  # sums after each row in scratch, which put the rows that are written together in other banks


def trace(recipe: Stream) -> Function:
    problem, (down, across) = recipe.problem, recipe.grid

    def matmul(m: tl.Index = problem.m, **pointers: tl.Tile) -> None:
        if recipe.is_light:
            tl.nvidia.limit_registers(_LIGHT_REGISTERS)
        size = max(recipe.stages * recipe.stage_bytes, 4 * WAVES * recipe.rows * (recipe.columns + _PADDING))
        ring = Ring(tl.scratch(size, alignment=ATOM_BYTES), recipe.stages, recipe.stage_bytes, WAVES)
        wave, program = wave_number(), tl.program_id().to(tl.u32)
        indices = batch_indices(problem, program // (down * across))
        row, column = (program % down).to(tl.i64) * recipe.rows, (program // down % across).to(tl.i64) * recipe.columns
        with tl.when(tl.lane_id() == 32 * WAVES):
            _Producer(recipe, ring, pointers, indices, row, column).run()
        sums = _Sums(recipe, ring, wave)
        with tl.when(wave < WAVES):
            cursor = Cursor(ring, fills=False)
            for _ in tl.range(recipe.steps):
                sums.add(cursor.take())
        tl.barrier()
        with tl.when(wave < WAVES):
            sums.store()
        tl.barrier()
        _finish(recipe, ring.memory, at_indices(problem, pointers, indices), row, column, m)

    params = dict.fromkeys(problem.matrices, tl.pointer) | dict.fromkeys(recipe.launches[0].numbers, tl.i64)
    return tl.trace(matmul, recipe.target, params, "matmul", waves=WAVES + 1)


class _Producer:
    def __init__(
        self, recipe: Stream, ring: Ring, pointers: Pointers, indices: list[tl.Tile], row: tl.Tile, column: tl.Tile
    ) -> None:
        self.recipe, self.ring, self.pointers, self.indices = recipe, ring, pointers, indices
        self.row, self.column = row, column

    def run(self) -> None:
        """No kernel changes quantized weights, so the ring fills with them while the kernel before still runs."""
        recipe, cursor = self.recipe, Cursor(self.ring, fills=True)
        ahead = min(recipe.stages, recipe.steps) if recipe.problem.b.coding else 0
        for step in tl.range(ahead):
            self._weights(cursor.take(), step)
        tl.nvidia.await_previous()  # the other waves touch no global memory until A has come
        tl.nvidia.admit_next()
        for step in tl.range(recipe.steps):
            stage = tl.Variable(step)
            with tl.when(step >= ahead):
                stage.value = cursor.take()
                self._weights(stage.value, step)
            self._rows(recipe.a, stage.value, recipe.sizes[0], recipe.sizes[1], step, self.row)

    def _weights(self, stage: tl.Tile, step: tl.Tile) -> None:
        recipe, (weights, a, _) = self.recipe, self.recipe.sizes
        tl.nvidia.mbarrier_arrive(self.ring.full(stage), expect_bytes=sum(recipe.sizes))
        self._rows(recipe.weights, stage, 0, weights, step, self.column)
        if recipe.scales:
            self._load(recipe.scales, stage, weights + a, self.column, step * recipe.scales.map.box[1])

    def _rows(self, tensor: Mapped, stage: tl.Tile, start: int, size: int, step: tl.Tile, first: tl.Tile) -> None:
        """A step's K of some rows, in `size` bytes of boxes."""
        map, boxes = tensor.map, size // tensor.map.box_bytes
        for box in range(boxes):
            self._load(tensor, stage, start + box * map.box_bytes, (step * boxes + box) * map.box[0], first)

    def _load(self, tensor: Mapped, stage: tl.Tile, start: int, along: tl.Tile, line: tl.Tile) -> None:
        to, corner = self.ring.start(stage) + start, tensor.corner(along, line, self.indices)
        tl.nvidia.tensor_load(to, self.ring.full(stage), self.pointers[tensor.parameter], tensor.map, *corner)


def _reversed(number: tl.Tile) -> tl.Tile:
    """Which of eight rows of A is an instruction's column. With its bits reversed, no reads meet in a bank."""
    return number % 2 * 4 + (number & 2) + number // 4


def _in_boxes(row: tl.Tile, byte: tl.Tile, rows: int) -> tl.Tile:
    return byte // ROW_BYTES * (rows * ROW_BYTES) + swizzled(row, byte % ROW_BYTES)


class _Sums:
    """One wave's: a tile for each 16 columns of B and 8 rows of A."""

    def __init__(self, recipe: Stream, ring: Ring, wave: tl.Tile) -> None:
        self.recipe, self.ring, self.wave, self.lane = recipe, ring, wave, tl.lane_id() % 32
        self.bits, self.tiles = recipe.problem.b.format.bits, (recipe.columns // 16, recipe.rows // 8)
        self.zeros = tl.full(recipe.instruction.c.layout, 0, tl.f32)
        self.totals = {place: tl.Variable(self.zeros) for place in product(*map(range, self.tiles))}
        # Where this lane reads in a stage. A column's step is `units` of 16 bytes, and a lane gets a word of each.
        self.units = units = STEP * self.bits // 128
        lane, (weights, a, _) = self.lane, recipe.sizes
        pairs = (wave * units + unit + lane // 16 % units for unit in range(0, units, 2))
        self.in_weights = [_in_boxes(lane % 16, 16 * each, recipe.columns) for each in pairs]
        runs = (wave * STEP * 2 + (4 * unit + lane % 4) * 16 // units for unit in range(units))
        self.in_a = [weights + _in_boxes(_reversed(lane // 4), each, recipe.rows) for each in runs]
        self.in_scales: list[list[tl.Tile]] = [[]]  # for each block of the step
        if level := recipe.level:
            columns = [tl.minimum(first + lane, recipe.columns - 1) for first in range(0, recipe.columns, 32)]
            lines = ((wave * STEP + k) // level.span * recipe.columns for k in range(0, STEP, level.span))
            self.in_scales = [[weights + a + (line + each) * level.format.bytes for each in columns] for line in lines]

    def add(self, stage: tl.Tile) -> None:
        start = self.ring.start(stage)
        rows = [self._row(start + tile * ATOM_BYTES) for tile in range(self.tiles[1])]
        rights = [[self._operands("b", [each]) for each in block] for block in self._by_block(rows)]
        scales = [[self._decoded(start + each) for each in block] for block in self.in_scales]
        for tile in range(self.tiles[0]):
            left = self._operands("a", self._weights(start + tile * 2 * ATOM_BYTES))
            for block, decoded_scales in zip(rights, scales, strict=True):
                scale = self._scale(decoded_scales, tile) if decoded_scales else None
                for across, right in enumerate(block):
                    self._multiply(self.totals[tile, across], left, right, scale)
        tl.barrier("wave", "scratch")
        self.ring.release(stage)

    def _multiply(self, total: tl.Variable, left: list[tl.Tile], right: list[tl.Tile], scale: tl.Tile | None) -> None:
        """A scale is applied to its block's own sums, which rounds no weight."""
        part = total.value if scale is None else self.zeros
        for pair in zip(left, right, strict=True):
            part = tl.issue(self.recipe.instruction, *pair, part)
        total.value = part if scale is None else tl.fma(part, scale, total.value)

    def _by_block(self, rows: list[tl.Tile]) -> list[list[tl.Tile]]:
        """Where a step has two blocks, half the lanes hold each. So each is summed with zeros for the other."""
        if len(self.in_scales) == 1:
            return [rows]
        return [[tl.where(self.lane % 4 // 2 == block, each, 0) for each in rows] for block in (0, 1)]

    def _weights(self, start: tl.Tile) -> list[tl.Tile]:
        """This lane's values, in a column of B and in the eighth after it."""
        problem, count = self.recipe.problem, min(2 * self.units, 4)
        loaded = [tl.nvidia.load_matrices(start + each, count).values for each in self.in_weights]
        both = [tl.Tile(words.vector(count), each) for each in loaded]
        halves = [words.pick(both, range(half, 2 * self.units, 2)) for half in (0, 1)]
        if self.bits == 16:
            return halves
        return [decoded(each, problem.b.format, problem.a.format, 16 // self.bits) for each in halves]

    def _row(self, start: tl.Tile) -> tl.Tile:
        """The elements of A that meet this lane's weights."""
        length = 4 // self.units
        runs = [
            tl.load(words.view(start + each, tl.u32, length, 4 * length), words.vector(length)) for each in self.in_a
        ]
        return in_decoded_order(words.join(runs), self.bits)

    def _operands(self, name: str, runs: list[tl.Tile]) -> list[tl.Tile]:
        """For the step's two instructions, from four words of each row that the lane holds."""
        fragment = self.recipe.instruction.inputs[name]
        orders = ([4 * run + first + at for at in (0, 1) for run in range(len(runs))] for first in (0, 2))
        picked = (words.recast(words.pick(runs, order), fragment.carrier[0]) for order in orders)
        return [tl.Tile(tl.operand_layout(self.recipe.instruction, name), each.values) for each in picked]

    def _decoded(self, address: tl.Tile) -> tl.Tile:
        """Four lanes need each scale. One lane decodes it, and the others ask that lane."""
        level = self.recipe.level
        assert level
        return codes.decode(tl.peek(address, codes.container(level.format)), level.format, tl.f32)

    def _scale(self, scales: list[tl.Tile], tile: int) -> tl.Tile:
        lanes = (tile % 2 * 16 + half + self.lane // 4 for half in (0, 8))
        pair = [tl.exchange(scales[tile // 2], each).relabel(words.vector(1)) for each in lanes]
        return tl.Tile(self.zeros.layout, words.pick(pair, (0, 0, 1, 1)).values)

    def store(self) -> None:
        """To scratch, as (wave, row, column)."""
        pitch = self.recipe.columns + _PADDING
        for (tile, across), total in self.totals.items():
            for at, value in enumerate(words.cut(tl.Tile(words.vector(4), total.value.values), 1)):
                row = self.wave * self.recipe.rows + 8 * across + _reversed(self.lane % 4 * 2 + at % 2)
                place = self.ring.memory + 4 * (row * pitch + 16 * tile + at // 2 * 8 + self.lane // 4)
                tl.store(words.view(place, tl.f32, 1, 4), value)


def _finish(recipe: Stream, scratch: tl.Tile, pointers: Pointers, row: tl.Tile, column: tl.Tile, m: tl.Index) -> None:
    """Add up the waves' sums, in a fixed order."""
    problem, pitch = recipe.problem, recipe.columns + _PADDING
    width = gcd(problem.n, 4)
    layout = tl.Layout.vectors((1, width), width)
    for at in tl.range(tl.lane_id() * width, tl.minimum(m - row, recipe.rows) * recipe.columns, recipe.threads * width):
        i, j = (each.to(tl.i64) for each in (at.to(tl.u32) // recipe.columns, at.to(tl.u32) % recipe.columns))
        with tl.when(column + j < problem.n):
            places = (scratch + 4 * ((wave * recipe.rows + i) * pitch + j) for wave in range(WAVES))
            parts = (tl.load(tl.View(each, tl.f32, (1, width), (0, 4), alignment=4 * width), layout) for each in places)
            store_finished(problem, reduce(add, parts), pointers, row + i, column + j)
