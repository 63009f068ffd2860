"""Whether Hopper's kernel can take a problem, and with which tiles."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from tilery import catalog
from tilery import lang as tl
from tilery.catalog import Instruction, Target
from tilery.formats import Format, f32, tf32
from tilery.kernels.gpu.engines import block_scales
from tilery.kernels.gpu.memory import Source
from tilery.kernels.gpu.plan import Launch
from tilery.kernels.problem import Matrix, Problem
from tilery.kernels.selection import sum_format

ROW_BYTES = 128  # of a stage: the widest swizzle
STAGING_BYTES = 16 * (ROW_BYTES + 32)  # for each wave's epilogue
PROCESSORS = 132  # of an H100 SXM. It only guides the choice of tile: the kernel runs on a grid of any size.
FEW = 16  # with no more rows or columns than this, a tile would be mostly padding
_MOST_STAGES = 8
# Tiles, with the share of the engine's rate that each is assumed to reach. A narrow one waits for shared memory.
_TILES = {(128, 256): 1.0, (128, 128): 0.85, (64, 256): 0.7, (128, 64): 0.6, (64, 128): 0.55, (64, 64): 0.4}


class Unfit(Exception):
    """Why another kernel must take the problem."""


class Factor(NamedTuple):
    """A or B's transpose, as TMA reads it."""

    map: tl.nvidia.TensorMap
    transposed: bool  # contiguous along M or N, not K
    boxes: int  # for each stage
    batch_axes: tuple[int, ...]  # those that the map has; it is the same along the others


class Recipe(NamedTuple):
    problem: Problem
    target: Target
    instruction: Instruction
    rows: int
    stages: int
    a: Factor
    b: Factor
    most_programs: int = PROCESSORS
    given_m: int = 0  # if not 0, each launch gives this as M, and `problem` has it rounded up to whole tiles

    def in_size_class(self) -> Recipe:
        """With a ragged M left until the launch, if A's addresses do not depend on it."""
        m = self.problem.m
        if m % self.rows == 0 or self.problem.a.coding or self.a.transposed:
            return self
        return self._replace(problem=self.problem._replace(m=tl.round_up(m, self.rows)), given_m=m)

    @property
    def kernel(self) -> Recipe:
        """The same for all the recipes that compile to one kernel. A map's shape is no part of the code."""
        if not self.given_m:
            return self
        k, _, *batch = self.a.map.shape
        a = self.a._replace(map=self.a.map._replace(shape=(k, self.problem.m, *batch)))
        return self._replace(a=a, given_m=self.problem.m)

    @property
    def columns(self) -> int:
        return self.instruction.n

    @property
    def consumers(self) -> int:
        return self.rows // 64

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumers)

    @property
    def depth(self) -> int:
        return ROW_BYTES // self.instruction.a.format.bytes

    @property
    def steps(self) -> int:
        return tl.ceil_div(self.problem.k, self.depth)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    @property
    def grid(self) -> tuple[int, int]:
        return tl.ceil_div(self.problem.m, self.rows), tl.ceil_div(self.problem.n, self.columns)

    @property
    def tiles(self) -> int:
        return prod(self.grid) * prod(self.problem.batch)

    @property
    def counts(self) -> dict[str, int]:
        return {"waves_m": 4 * self.consumers, "stages": self.stages}

    @property
    def launches(self) -> tuple[Launch, ...]:
        return (Launch(min(self.tiles, self.most_programs), {"m": self.given_m} if self.given_m else {}),)

    @property
    def workspace_bytes(self) -> int:
        return 0

    @property
    def promotes(self) -> bool:
        return _promotes(self.instruction)


def _promotes(instruction: Instruction) -> bool:
    return instruction.a.format.is_float and instruction.a.format.bits == 8


def choose(problem: Problem, target: Target, name: str | None, given: dict[str, int]) -> Recipe:
    """The recipe, with any instruction `name` and schedule's counts. It raises `Unfit` if there is none."""
    if given.keys() - {"waves_m", "stages"} or given.get("waves_m", 4) not in (4, 8):
        raise Unfit("its schedule has only stages, and waves_m of 4 or 8")
    heights = [16 * given["waves_m"]] if "waves_m" in given else [128, 64]
    instructions = _instructions(problem, target)
    if name is None and min(problem.m, problem.n) <= FEW:
        raise Unfit(f"its tiles have 64 rows and columns or more, and this result has {min(problem.m, problem.n)}")
    tiles = [(rows, each) for each in instructions for rows in heights if name in (None, each.name)]
    if not tiles:
        raise Unfit(f"it multiplies these types with {', '.join(each.name for each in instructions)}")

    def time(tile: tuple[int, Instruction]) -> float:
        rows, columns = tile[0], tile[1].n
        count = tl.ceil_div(problem.m, rows) * tl.ceil_div(problem.n, columns) * prod(problem.batch)
        return tl.ceil_div(count, PROCESSORS) * rows * columns / _TILES[rows, columns]

    rows, instruction = min(tiles, key=time)
    room = target.scratch_bytes - rows // 16 * STAGING_BYTES - 128  # the last is for the mbarriers
    most = min(_MOST_STAGES, room // ((rows + instruction.n) * ROW_BYTES))
    if not 2 <= (stages := given.get("stages", most)) <= most:
        raise Unfit(f"a {rows}x{instruction.n} tile has from 2 to {most} stages, not {stages}")
    a = _factor("A", problem, problem.a, instruction.a.format, problem.m, rows)
    b = _factor("B", problem, problem.b.T, instruction.b.format, problem.n, instruction.n)
    recipe = Recipe(problem, target, instruction, rows, stages, a, b)
    if recipe.tiles >= 1 << 31 or max(problem[:3]) > 1 << 30:
        raise Unfit("its coordinates have 32 bits")
    return recipe


def _instructions(problem: Problem, target: Target) -> list[Instruction]:
    if any(each.coding and block_scales(each.coding.format) for each in (problem.a, problem.b)):
        raise Unfit("wgmma has no block scales")
    a, b = (
        tf32 if each.format is f32 and problem.precision == "tf32" else each.format for each in (problem.a, problem.b)
    )
    if not problem.k:
        raise Unfit("K is zero")
    found = [
        each
        for each in catalog.instructions(target)
        if each.unit == "warpgroup"
        and (each.a.format, each.b.format, each.c.format) == (a, b, sum_format(a, b))
        and (64, each.n) in _TILES
        and not (each.sparse or each.setting("clamp"))
        and not (_promotes(each) and each.n > 128)  # two accumulators must fit in the registers
    ]
    if not found:
        raise Unfit(f"wgmma does not multiply {a} by {b}")
    return found


def _factor(name: str, problem: Problem, matrix: Matrix, format: Format, extent: int, tile: int) -> Factor:
    size, depth = format.bytes, ROW_BYTES // format.bytes
    source = Source.of(matrix, extent, problem.k)
    transposed = source.step is not None
    if transposed and source.row != size:
        raise Unfit(f"TMA needs a contiguous axis, and {name} has none")
    if transposed and size != 2:
        order = "column-major, as from tilery.pack or with b_layout='nk'" if name == "B" else "row-major"
        raise Unfit(f"wgmma transposes only 16-bit factors, so {name} would have to be {order}")
    if matrix.alignment < 16:
        raise Unfit(f"TMA needs an address that is a multiple of 16 bytes, and {name}'s is not")
    axes = tuple(at for at, stride in enumerate(matrix.batch) if stride and problem.batch[at] > 1)[::-1]
    shape = (*((extent, problem.k) if transposed else (problem.k, extent)), *(problem.batch[at] for at in axes))
    strides = (source.row if source.step is None else source.step, *(matrix.batch[at] for at in axes))
    box = (depth, depth if transposed else tile, *[1] * len(axes))
    map = tl.nvidia.TensorMap(format, shape, strides, box, ROW_BYTES)
    if obstacle := map.obstacle():
        raise Unfit(f"TMA needs {obstacle}, and {name} has shape {shape[::-1]} and strides {(*strides[::-1], size)}")
    return Factor(map, transposed, tile // depth if transposed else 1, axes)


def notes(recipe: Recipe, named: bool) -> Iterator[str]:
    instruction = recipe.instruction
    reason = "was asked for" if named else "is the wgmma whose tiles should fill an H100 best"
    yield f"{instruction.name} {reason}. It sums in {instruction.c.format}."
    if instruction.a.format is tf32:
        yield "A and B are rounded from f32 to tf32 as TMA loads them, as precision='tf32' permits."
    if recipe.promotes:
        yield f"The engine sums only {recipe.depth} of K at a time, and those partial sums are added in f32."
    yield (
        f"This is the warp-specialised kernel: one lane feeds {recipe.stages} stages through TMA, "
        f"{4 * recipe.consumers} waves compute {recipe.rows}x{recipe.columns} sums, "
        f"and each workgroup takes its turn at {recipe.tiles} tiles."
    )
    yield "This kernel has not run on a GPU."
