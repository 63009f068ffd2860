"""Hopper's matmul: persistent, and warp-specialised.

One lane of the first warpgroup keeps a ring of stages full through TMA. Each other warpgroup
multiplies 64 rows of the tile with wgmma. Two mbarriers for each stage say that it is full, and that
it is free again. The ring runs on from one tile to the next, so loads continue during an epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilery import lang as tl
from tilery.ir import Function
from tilery.kernels.gpu.order import Pointers, at_indices, batch_indices, in_bands
from tilery.kernels.hopper.output import Output
from tilery.kernels.hopper.recipe import ROW_BYTES, Factor, Recipe

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232  # for three warpgroups, which start with 168 each
_ATOM_BYTES = 8 * ROW_BYTES  # the swizzle repeats every 8 rows
_MBARRIER_BYTES = 8

Corner = tuple[list[tl.Tile], tl.Tile, tl.Tile]  # a tile's batch indices, first row and first column


def trace(recipe: Recipe) -> Function:
    def matmul(m: tl.Index = recipe.problem.m, **pointers: tl.Tile) -> None:
        ring, output = _Ring(recipe), Output(recipe, m)
        wave = tl.exchange(tl.wave_id().to(tl.i32), 0).to(tl.i64)  # which tells ptxas that the lanes agree
        with tl.when(wave < 4):
            if recipe.consumers > 1:
                tl.nvidia.release_registers(_PRODUCER_REGISTERS)
            with tl.when(tl.lane_id() == 0):
                _produce(recipe, ring, pointers["a"], pointers["b"])
            tl.nvidia.stop()
        if recipe.consumers > 1:
            tl.nvidia.claim_registers(_CONSUMER_REGISTERS)
        _consume(recipe, ring, output, pointers, wave - 4)

    params = dict.fromkeys(recipe.problem.matrices, tl.pointer) | dict.fromkeys(recipe.launches[0].numbers, tl.i64)
    return tl.trace(matmul, recipe.target, params, "matmul", waves=recipe.threads // 32)


class _Ring:
    def __init__(self, recipe: Recipe) -> None:
        self.stages, self.stage_bytes = recipe.stages, recipe.stage_bytes
        self.memory = tl.scratch(recipe.stages * recipe.stage_bytes, alignment=_ATOM_BYTES)
        self._mbarriers = tl.scratch(2 * recipe.stages * _MBARRIER_BYTES)
        with tl.when(tl.lane_id() == 0):
            for stage in range(recipe.stages):
                tl.nvidia.mbarrier_init(self.full(stage), 1)
                tl.nvidia.mbarrier_init(self.free(stage), 4 * recipe.consumers)
            tl.nvidia.proxy_fence()  # the copy engine updates them too
        tl.barrier()

    def full(self, stage: tl.Index) -> tl.Tile:
        return self._mbarriers + stage * _MBARRIER_BYTES

    def free(self, stage: tl.Index) -> tl.Tile:
        return self.full(stage + self.stages)

    def release(self, stage: tl.Tile, wanted: tl.Tile | bool = True) -> None:
        """A wave waits only for its own share of a wgmma, so each arrives for itself."""
        with tl.when((tl.lane_id() % 32 == 0) & wanted):
            tl.nvidia.mbarrier_arrive(self.free(stage))


class _Cursor:
    """One side's place in the ring, and whether it is on an odd lap."""

    def __init__(self, ring: _Ring, odd: bool) -> None:
        self._stages, self._stage, self._odd = ring.stages, tl.Variable(tl.scalar(0, tl.i32)), tl.Variable(odd)

    def take(self) -> tuple[tl.Tile, tl.Tile]:
        stage, odd = self._stage.value, self._odd.value
        wraps = stage == self._stages - 1
        self._stage.value, self._odd.value = tl.where(wraps, 0, stage + 1), odd ^ wraps
        return stage.to(tl.i64), odd


def _corners(recipe: Recipe) -> Iterator[Corner]:
    """This program's tiles, in a loop of the kernel's."""
    down, across = recipe.grid
    for number in tl.range(tl.program_id(), recipe.tiles, tl.program_count()):
        number = number.to(tl.u32)  # 64-bit division is slow
        indices = batch_indices(recipe.problem, number // (down * across))
        i, j = in_bands(number % (down * across), down, across)
        yield indices, i.to(tl.i64) * recipe.rows, j.to(tl.i64) * recipe.columns


def _produce(recipe: Recipe, ring: _Ring, a: tl.Tile, b: tl.Tile) -> None:
    cursor = _Cursor(ring, odd=True)  # every stage starts free, and a new mbarrier's odd phase counts as over
    for indices, row, column in _corners(recipe):
        for k in tl.range(0, recipe.problem.k, recipe.depth):
            stage, odd = cursor.take()
            tl.nvidia.mbarrier_wait(ring.free(stage), odd)
            tl.nvidia.mbarrier_arrive(ring.full(stage), expect_bytes=ring.stage_bytes)
            to = ring.memory + stage * ring.stage_bytes
            for factor, tensor, start in ((recipe.a, a, row), (recipe.b, b, column)):
                batch = [indices[axis] for axis in factor.batch_axes]
                for box in range(factor.boxes):
                    corner = (start + box * factor.map.box[0], k) if factor.transposed else (k, start)
                    tl.nvidia.tensor_load(to, ring.full(stage), tensor, factor.map, *corner, *batch)
                    to += factor.map.box_bytes


def _descriptor(factor: Factor, start: tl.Tile) -> tuple[tl.Tile, int]:
    """A factor's descriptor in the first stage, and the bytes from one instruction's K to the next's."""
    if factor.transposed:  # each row is one k, and each box 64 more of M or N
        return tl.nvidia.descriptor(start, factor.map.box_bytes, _ATOM_BYTES, ROW_BYTES), 2 * _ATOM_BYTES
    return tl.nvidia.descriptor(start, 16, _ATOM_BYTES, ROW_BYTES), 32


class _Multiplier:
    """One consumer warpgroup's way through the ring."""

    def __init__(self, recipe: Recipe, ring: _Ring, group: tl.Tile) -> None:
        self.recipe, self.ring, self.cursor = recipe, ring, _Cursor(ring, odd=False)
        self.a = _descriptor(recipe.a, ring.memory + group * (64 * ROW_BYTES))
        self.b = _descriptor(recipe.b, ring.memory + recipe.rows * ROW_BYTES)

    def start(self, sums: tl.Variable, accumulates: bool) -> tl.Tile:
        """Start the next stage's wgmmas as one group, and give that stage."""
        recipe, (stage, odd) = self.recipe, self.cursor.take()
        tl.nvidia.mbarrier_wait(self.ring.full(stage), odd)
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


def _consume(recipe: Recipe, ring: _Ring, output: Output, pointers: Pointers, wave: tl.Tile) -> None:
    multiplier = _Multiplier(recipe, ring, wave // 4)
    for indices, row, column in _corners(recipe):
        sums = multiplier.promoted() if recipe.promotes else multiplier.overlapped()
        output.write(sums, wave, at_indices(recipe.problem, pointers, indices), row + 16 * wave, column)
