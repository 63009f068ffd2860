"""Whether Hopper's kernel can take a problem, and with which tiles."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

from tilery import catalog
from tilery import lang as tl
from tilery.catalog import Instruction, Target
from tilery.formats import Format, f32, tf32
from tilery.kernels.gpu.engines import block_scales
from tilery.kernels.gpu.memory import Source
from tilery.kernels.gpu.notes import NOT_RUN
from tilery.kernels.gpu.plan import Launch
from tilery.kernels.hopper.tensors import (
    ATOM_BYTES,
    PROCESSORS,
    ROW_BYTES,
    Mapped,
    Unfit,
    maps_of,
    require_small_coordinates,
)
from tilery.kernels.problem import Problem
from tilery.kernels.selection import sum_format

WAVE_ROWS = 16
BUFFER_BYTES = WAVE_ROWS * ROW_BYTES  # on one wave's way out
FEW = 16  # with no more rows or columns than this, a tile would be mostly padding
_MOST_STAGES, _LEAST_BUFFERS = 8, 2
# Tiles, with the share of the engine's rate that each is assumed to reach. A narrow one waits for shared memory.
_TILES = {
    (128, 256): 1.0, (128, 192): 0.95, (128, 128): 0.85, (128, 64): 0.6,
    (64, 256): 0.7, (64, 192): 0.65, (64, 128): 0.55, (64, 64): 0.4,
}  # fmt: skip


class Factor(NamedTuple):
    """A, or B's transpose."""

    tensor: Mapped
    transposed: bool  # contiguous along M or N, not K
    boxes: int  # for each stage
    sharers: int  # workgroups that each load their part of a box's rows, for all of them


class Recipe(NamedTuple):
    problem: Problem
    target: Target
    instruction: Instruction
    rows: int
    stages: int
    a: Factor
    b: Factor
    out: Mapped | None  # if TMA can write it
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
        """The same for all the recipes that compile to one kernel."""
        if not self.given_m:
            return self
        m = self.problem.m
        a = self.a._replace(tensor=self.a.tensor.with_rows(m))
        return self._replace(a=a, out=self.out and self.out.with_rows(m), given_m=m)

    @property
    def maps(self) -> tuple[tuple[int, tl.nvidia.TensorMap], ...]:
        return maps_of(self.problem, self.a.tensor, self.b.tensor, self.out)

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
    def buffers(self) -> int:
        """For each wave: as many as its share of a tile fills, if the stages leave room."""
        room = _room(self.target) - self.stages * self.stage_bytes
        wanted = self.columns * self.problem.out.format.bytes // ROW_BYTES
        return min(room // (4 * self.consumers * BUFFER_BYTES), wanted, 8)

    @property
    def cluster(self) -> int:
        return self.a.sharers * self.b.sharers

    @property
    def grid(self) -> tuple[int, int]:
        """In clusters. Workgroups that share B lie above each other."""
        problem = self.problem
        return tl.ceil_div(problem.m, self.rows * self.b.sharers), tl.ceil_div(problem.n, self.columns * self.a.sharers)

    @property
    def tiles(self) -> int:
        return prod(self.grid) * self.cluster * prod(self.problem.batch)

    @property
    def counts(self) -> dict[str, int]:
        return {"waves_m": 4 * self.consumers, "stages": self.stages, "cluster": self.cluster}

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


def _room(target: Target) -> int:
    return target.scratch_bytes - ATOM_BYTES  # less the mbarriers


def choose(problem: Problem, target: Target, name: str | None, given: dict[str, int]) -> Recipe:
    """The recipe, with any instruction `name` and schedule's counts. It raises `Unfit` if there is none."""
    if given.keys() - {"waves_m", "stages", "cluster"} or given.get("waves_m", 4) not in (4, 8):
        raise Unfit("its schedule has only stages, cluster, and waves_m of 4 or 8")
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
    room = _room(target) - rows // WAVE_ROWS * _LEAST_BUFFERS * BUFFER_BYTES
    most = min(_MOST_STAGES, room // ((rows + instruction.n) * ROW_BYTES))
    if not 2 <= (stages := given.get("stages", most)) <= most:
        raise Unfit(f"a {rows}x{instruction.n} tile has from 2 to {most} stages, not {stages}")
    sharers = _sharers(tl.ceil_div(problem.m, rows), tl.ceil_div(problem.n, instruction.n), given.get("cluster"))
    a = _factor(problem, "a", instruction.a.format, rows, sharers[0])
    b = _factor(problem, "b", instruction.b.format, instruction.n, sharers[1])
    recipe = Recipe(problem, target, instruction, rows, stages, a, b, _result(problem))
    require_small_coordinates(problem, recipe.tiles)
    return recipe


def _sharers(down: int, across: int, cluster: int | None) -> tuple[int, int]:
    """How many workgroups share A, and how many B. An odd count of tiles would leave one of a pair idle."""
    if cluster == 1 or (cluster is None and down % 2 and across % 2):
        return 1, 1
    return (2, 1) if down % 2 and not across % 2 else (1, 2)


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


def _factor(problem: Problem, name: str, format: Format, tile: int, sharers: int) -> Factor:
    matrix, extent = (problem.a, problem.m) if name == "a" else (problem.b.T, problem.n)
    source, depth = Source.of(matrix, extent, problem.k), ROW_BYTES // format.bytes
    if source.step is None:
        along_k = Mapped.of(problem, name, format, (problem.k, extent), source.row, (depth, tile // sharers))
        return Factor(along_k, False, 1, sharers)
    if source.row != format.bytes:
        raise Unfit(f"TMA needs a contiguous axis, and {name.upper()} has none")
    if format.bytes != 2:
        order = "column-major, as from tilery.pack or with b_layout='nk'" if name == "b" else "row-major"
        raise Unfit(f"wgmma transposes only 16-bit factors, so {name.upper()} would have to be {order}")
    across = Mapped.of(problem, name, format, (extent, problem.k), source.step, (depth, depth // sharers))
    return Factor(across, True, tile // depth, sharers)


def _result(problem: Problem) -> Mapped | None:
    out, size = problem.out, problem.out.format.bytes
    with suppress(Unfit):
        if out.column == size:
            return Mapped.of(
                problem, "out", out.format, (problem.n, problem.m), out.row, (ROW_BYTES // size, WAVE_ROWS)
            )
    return None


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
    if recipe.cluster > 1:
        yield f"Workgroups run in pairs, and each loads half of {'AB'[recipe.b.sharers > 1]} for both."
    if not recipe.out:
        yield "The result's rows are not contiguous and aligned to 16 bytes, so the lanes store it, and not TMA."
    yield NOT_RUN
