"""Hopper's matmul: persistent, and warp-specialised.

One lane of the first warpgroup keeps a ring of stages full through TMA. Each other warpgroup
multiplies 64 rows of the tile with wgmma. The ring runs on from one tile to the next, so loads
continue during an epilogue. Two workgroups that need the same factor each load half of it for both.
"""

from collections.abc import Iterator

from tilery import lang as tl
from tilery.ir import Function
from tilery.kernels.gpu.order import Pointers, batch_indices, in_bands
from tilery.kernels.hopper.output import Output
from tilery.kernels.hopper.recipe import WAVE_ROWS, Factor, Recipe
from tilery.kernels.hopper.ring import Cursor, Ring, wave_number
from tilery.kernels.hopper.tensors import ATOM_BYTES, ROW_BYTES

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232  # for three warpgroups, which start with 168 each

Corner = tuple[list[tl.Tile], tl.Tile, tl.Tile]  # a tile's batch indices, first row and first column


def trace(recipe: Recipe) -> Function:
    def matmul(m: tl.Index = recipe.problem.m, **pointers: tl.Tile) -> None:
        memory = tl.scratch(recipe.stages * recipe.stage_bytes, alignment=ATOM_BYTES)
        ring, wave = (
            Ring(memory, recipe.stages, recipe.stage_bytes, 4 * recipe.consumers, recipe.cluster),
            wave_number(),
        )
        tl.nvidia.await_previous()
        tl.nvidia.admit_next()
        with tl.when(wave < 4):
            if recipe.consumers > 1:
                tl.nvidia.release_registers(_PRODUCER_REGISTERS)
            with tl.when(tl.lane_id() == 0):
                _produce(recipe, ring, pointers)
            tl.nvidia.stop()
        if recipe.consumers > 1:
            tl.nvidia.claim_registers(_CONSUMER_REGISTERS)
        multiplier, output = _Multiplier(recipe, ring, wave // 4 - 1), Output(recipe, pointers, m, wave - 4)
        for indices, row, column in _corners(recipe):
            sums = multiplier.promoted() if recipe.promotes else multiplier.overlapped()
            output.write(sums, indices, row + WAVE_ROWS * (wave - 4), column)
        output.close()

    params = dict.fromkeys(recipe.problem.matrices, tl.pointer) | dict.fromkeys(recipe.launches[0].numbers, tl.i64)
    return tl.trace(matmul, recipe.target, params, "matmul", waves=recipe.threads // 32)


def _corners(recipe: Recipe) -> Iterator[Corner]:
    """This program's tiles, in a loop of the kernel's."""
    (down, across), program = recipe.grid, tl.program_id()
    for number in tl.range(program, recipe.tiles, tl.program_count()):
        number = number.to(tl.u32) // recipe.cluster  # 64-bit division is slow
        indices = batch_indices(recipe.problem, number // (down * across))
        places = zip(in_bands(number % (down * across), down, across), (recipe.b, recipe.a), strict=True)
        i, j = (at.to(tl.i64) * shared.sharers + program % shared.sharers for at, shared in places)
        yield indices, i * recipe.rows, j * recipe.columns


def _produce(recipe: Recipe, ring: Ring, pointers: Pointers) -> None:
    cursor = Cursor(ring, fills=True)
    for indices, row, column in _corners(recipe):
        for k in tl.range(0, recipe.problem.k, recipe.depth):
            stage = cursor.take()
            tl.nvidia.mbarrier_arrive(ring.full(stage), expect_bytes=ring.stage_bytes)
            to = ring.start(stage)
            for (tensor, transposed, boxes, sharers), start in ((recipe.a, row), (recipe.b, column)):
                map, part = tensor.map, tl.program_id() % sharers
                for box in range(boxes):
                    along, line = (start + box * map.box[0], k) if transposed else (k, start)
                    corner = tensor.corner(along, line + part * map.box[1], indices)
                    own, source = to + part * map.box_bytes, pointers[tensor.parameter]
                    tl.nvidia.tensor_load(own, ring.full(stage), source, map, *corner, multicast=sharers > 1)
                    to += sharers * map.box_bytes
    if recipe.cluster > 1:  # the other workgroup arrives at these mbarriers, so they must outlast that
        for _ in tl.range(recipe.stages):
            cursor.take()


def _descriptor(factor: Factor, start: tl.Tile) -> tuple[tl.Tile, int]:
    """A factor's descriptor in the first stage, and the bytes from one instruction's K to the next's."""
    if factor.transposed:  # each row is one k, and each box 64 more of M or N
        return tl.nvidia.descriptor(
            start, factor.sharers * factor.tensor.map.box_bytes, ATOM_BYTES, ROW_BYTES
        ), 2 * ATOM_BYTES
    return tl.nvidia.descriptor(start, 16, ATOM_BYTES, ROW_BYTES), 32


class _Multiplier:
    """One consumer warpgroup's way through the ring."""

    def __init__(self, recipe: Recipe, ring: Ring, group: tl.Tile) -> None:
        self.recipe, self.ring, self.cursor = recipe, ring, Cursor(ring, fills=False)
        self.a = _descriptor(recipe.a, ring.memory + group * (64 * ROW_BYTES))
        self.b = _descriptor(recipe.b, ring.memory + recipe.rows * ROW_BYTES)

    def start(self, sums: tl.Variable, accumulates: bool) -> tl.Tile:
        """Start the next stage's wgmmas as one group, and give that stage."""
        recipe, stage = self.recipe, self.cursor.take()
        moved, transposed = (stage * (recipe.stage_bytes // 16)).to(tl.u64), (recipe.a.transposed, recipe.b.transposed)
        tl.nvidia.wgmma_fence()
        for at in range(recipe.depth // recipe.instruction.k):
            a, b = (first + moved + at * step // 16 for first, step in (self.a, self.b))
            sums.value = tl.nvidia.wgmma(recipe.instruction, a, b, sums.value, transposed, accumulates or at > 0)
        tl.nvidia.wgmma_commit()
        return stage

    def overlapped(self) -> tl.Tile:
        """A tile's sums. One group is always in flight, so a stage is released a step late."""
        sums, previous = tl.Variable(tl.nvidia.wgmma_zeros(self.recipe.instruction)), tl.Variable(0)
        for step in tl.range(self.recipe.steps):
            stage = self.start(sums, accumulates=True)
            tl.nvidia.wgmma_wait(1)
            self.ring.release(previous.value, step > 0)
            previous.value = stage
        tl.nvidia.wgmma_wait(0)
        self.ring.release(previous.value)
        return tl.nvidia.wgmma_read(sums.value, 0, self.recipe.columns)

    def promoted(self) -> tl.Tile:
        """The same for fp8, whose engine keeps few bits: each stage starts from zero, and is then added in f32."""
        part = tl.Variable(tl.nvidia.wgmma_zeros(self.recipe.instruction))
        total = tl.Variable(tl.nvidia.wgmma_read(part.value, 0, self.recipe.columns))
        for _ in tl.range(self.recipe.steps):
            stage = self.start(part, accumulates=False)
            tl.nvidia.wgmma_wait(0)
            self.ring.release(stage)
            total.value += tl.nvidia.wgmma_read(part.value, 0, self.recipe.columns)
        return total.value
