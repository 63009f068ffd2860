"""A complete schedule: its sizes, and what it needs of the chip."""

from math import prod
from typing import NamedTuple

from tilery.catalog import Target
from tilery.catalog.targets import MOST_VGPR_SUMS
from tilery.kernels.gpu.engines import GpuEngine
from tilery.kernels.gpu.memory import WIDEST_WAVE
from tilery.kernels.gpu.words import WIDEST
from tilery.kernels.problem import Problem
from tilery.lang import ceil_div

_SPARE_REGISTERS = 16  # for addresses and the like


class Tiling(NamedTuple):
    """Pairs are along M and along N."""

    target: Target
    engine: GpuEngine
    waves_m: int = 1
    waves_n: int = 1
    waves_k: int = 1
    tiles_m: int = 1
    tiles_n: int = 1
    tiles_k: int = 1
    stages: int = 2
    split_k: int = 1

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self._fields[2:]}

    @property
    def waves(self) -> int:
        return self.waves_m * self.waves_n * self.waves_k

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave

    @property
    def tiles(self) -> tuple[int, int]:
        return self.tiles_m, self.tiles_n

    @property
    def wave_shape(self) -> tuple[int, int]:
        return self.tiles_m * self.engine.a.rows, self.tiles_n * self.engine.b.rows

    @property
    def block(self) -> tuple[int, int]:
        return self.waves_m * self.wave_shape[0], self.waves_n * self.wave_shape[1]

    @property
    def depth(self) -> int:
        """The slice of K in one stage."""
        return self.waves_k * self.tiles_k * self.engine.instruction.k

    @property
    def woven(self) -> tuple[int, int]:
        """How many of a wave's tiles take turns at rows, so that a lane's scales and sums are neighbours."""
        a, b = (1 if side.way == "turned" else 4 for side in self.engine.sides)  # ldmatrix turns neighbouring rows
        return min(self.tiles_m, a), min(self.tiles_n, b)

    def first_row(self, axis: int, tile: int) -> int:
        """Where one of a wave's tiles starts."""
        woven = self.woven[axis]
        return tile // woven * woven * self.engine.sides[axis].rows + tile % woven

    @property
    def step(self) -> int:
        """How much of K a wave reads from shared memory at once: one block of scales, or one widest load a lane."""
        return self.engine.block or min(_widest_step(self.engine), self.tiles_k * self.engine.instruction.k)

    @property
    def steps(self) -> int:
        return self.tiles_k * self.engine.instruction.k // self.step

    def stage_bytes(self, axis: int) -> int:
        return self.block[axis] * self.depth * self.engine.sides[axis].pitch // 8

    @property
    def shared_bytes(self) -> int:
        """The stages, or the row of tiles from each wave that takes their place at the end."""
        sums = self.waves_k * self.waves_m * self.engine.a.rows * self.block[1] * self.engine.instruction.c.format.bytes
        return max(self.stages * (self.stage_bytes(0) + self.stage_bytes(1)), sums)

    @property
    def registers(self) -> dict[str, int]:
        """The least that one lane needs, by use."""
        each, sides = self.engine.instruction, self.engine.sides
        a, b = each.a.registers, each.b.registers
        loaded = sum(rows * side.stored.element.bytes for rows, side in zip(self.block, sides, strict=True))
        staged = self.stage_bytes(0) + self.stage_bytes(1) if each.scale_a else loaded * self.depth
        # One operand's tiles stay while the other's pass by, unless a block's sums must all be made first.
        held = min(self.tiles_m * a + b, self.tiles_n * b + a)
        operands = (self.tiles_m * a + self.tiles_n * b if self.engine.block else held) * self.step // each.k
        return {
            "sums": self.tiles_m * self.tiles_n * each.c.registers,
            "operands": operands,
            "loads in flight": 0 if self.engine.copies else ceil_div(staged, 4 * self.threads),
            "addresses": _SPARE_REGISTERS,
        }

    @property
    def register_budget(self) -> int:
        target = self.target
        # RDNA spreads a workgroup over two compute units. Waves are dealt to four SIMDs.
        file_bytes = target.register_file_bytes * (2 if target.features[0].startswith("rdna") else 1)
        has_agprs = "cdna1" in target.features or (self.registers["sums"] > MOST_VGPR_SUMS and not self.engine.block)
        return min(target.registers, 512 if has_agprs else 256, file_bytes // (4 * target.wave * max(self.waves, 4)))

    @property
    def spare_registers(self) -> int:
        return self.register_budget - sum(self.registers.values())

    def programs(self, problem: Problem) -> int:
        blocks = ceil_div(problem.m, self.block[0]) * ceil_div(problem.n, self.block[1])
        return prod(problem.batch) * self.split_k * blocks

    def misfit(self) -> str | None:
        """Why the chip cannot run this, if it cannot."""
        target, k = self.target, self.engine.instruction.k
        if self.threads > target.workgroup_threads:
            most = target.workgroup_threads // target.wave
            return f"it has {self.waves} waves, and a workgroup has at most {most}; use fewer waves"
        if self.tiles_k < (least := least_tiles_k(self.engine)):
            return f"a wave takes {least * k} of K at a time for these formats, so tiles_k must be at least {least}"
        if max(self.wave_shape) > WIDEST_WAVE:
            return f"a wave's tile is {self.wave_shape}, and no side may pass {WIDEST_WAVE}; use fewer tiles"
        if self.shared_bytes > target.scratch_bytes:
            return (
                f"{self.stages} stages of a {self.block[0]}x{self.block[1]}x{self.depth} block need "
                f"{self.shared_bytes} bytes of shared memory, and there are {target.scratch_bytes}; "
                "use fewer stages or tiles"
            )
        if self.spare_registers < 0:
            uses = ", ".join(f"{count} for {use}" for use, count in self.registers.items())
            return (
                f"a lane needs {sum(self.registers.values())} registers ({uses}), "
                f"and with {self.waves} waves it has {self.register_budget}; use fewer tiles"
            )
        return None


def _widest_step(engine: GpuEngine) -> int:
    return max(engine.instruction.k, engine.a.groups * 8 * WIDEST // engine.pitch)


def least_tiles_k(engine: GpuEngine) -> int:
    # NVIDIA's scales need K in its own order, which only ldmatrix keeps.
    if engine.copies or (engine.instruction.scale_a and engine.instruction.lanes == 32):
        return (engine.block or _widest_step(engine)) // engine.instruction.k
    packed = any(side.stored.element.bits < 8 for side in engine.sides)  # their runs must be whole words
    return ceil_div(engine.block or (16 if packed else 1), engine.instruction.k)
