"""Whether Hopper's kernel for few rows can take a problem, and with which tiles."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from tilery import catalog
from tilery import lang as tl
from tilery.catalog import Instruction, Target
from tilery.formats import Format
from tilery.kernels import codes
from tilery.kernels.gpu.engines import block_scales
from tilery.kernels.gpu.memory import Planes, Source
from tilery.kernels.gpu.notes import NOT_RUN
from tilery.kernels.gpu.pairs import can_decode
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
from tilery.scaled_formats import Scale

MOST_ROWS = 32
WAVES, STEP = 8, 32  # each wave takes its own step of K from every stage
DEPTH = WAVES * STEP
_RING_BYTES = 110 << 10  # so that two workgroups fit a multiprocessor


class Stream(NamedTuple):
    problem: Problem
    target: Target
    instruction: Instruction
    rows: int
    columns: int
    stages: int
    weights: Mapped
    scales: Mapped | None
    a: Mapped
    given_m: int = 0  # if not 0, each launch gives this as M, and `problem` has it rounded up to whole tiles

    def in_size_class(self) -> Stream:
        m = self.problem.m
        return self._replace(problem=self.problem._replace(m=tl.round_up(m, self.rows)), given_m=m)

    @property
    def kernel(self) -> Stream:
        """The same for all the recipes that compile to one kernel."""
        return self._replace(a=self.a.with_rows(self.problem.m), given_m=self.problem.m) if self.given_m else self

    @property
    def maps(self) -> tuple[tuple[int, tl.nvidia.TensorMap], ...]:
        return maps_of(self.problem, self.weights, self.scales, self.a)

    @property
    def level(self) -> Scale | None:
        """The scale that changes along K, if any does."""
        coding = self.problem.b.coding
        return coding.format.scales[0] if coding and self.scales else None

    @property
    def is_light(self) -> bool:
        """Whether its sums leave room for a second workgroup, which may be the next kernel's, without a spill."""
        return self.rows * self.columns <= (512 if self.level and self.level.span < STEP else 1024)

    @property
    def threads(self) -> int:
        return 32 * (WAVES + 1)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The bytes of weights, A and scales in a stage."""
        weights, a = self.columns * DEPTH * self.problem.b.format.bits // 8, self.rows * DEPTH * 2
        return weights, a, self.scales.map.box_bytes if self.scales else 0

    @property
    def stage_bytes(self) -> int:
        return tl.round_up(sum(self.sizes), ATOM_BYTES)

    @property
    def steps(self) -> int:
        return tl.ceil_div(self.problem.k, DEPTH)

    @property
    def grid(self) -> tuple[int, int]:
        return tl.ceil_div(self.problem.m, self.rows), tl.ceil_div(self.problem.n, self.columns)

    @property
    def counts(self) -> dict[str, int]:
        return {"rows": self.rows, "columns": self.columns, "stages": self.stages}

    @property
    def launches(self) -> tuple[Launch, ...]:
        return (Launch(prod(self.grid) * prod(self.problem.batch), {"m": self.given_m} if self.given_m else {}),)

    @property
    def workspace_bytes(self) -> int:
        return 0


def suits(problem: Problem) -> bool:
    """A shorter K would be mostly padding. A very long one, for few columns, is better split between workgroups."""
    is_narrow = problem.n * prod(problem.batch) < 16 * PROCESSORS // 4
    return problem.m <= MOST_ROWS and problem.k >= DEPTH and not (is_narrow and problem.k > 64 * DEPTH)


def choose(problem: Problem, target: Target, given: dict[str, int]) -> Stream:
    """The recipe, with any `given` counts. It raises `Unfit` if there is none."""
    format, element = problem.a.format, problem.b.format
    planes = problem.b.coding and Planes(problem.b.coding.format, problem.k, problem.n)
    _require_types(problem, target)
    a, b = Source.of(problem.a, problem.m, problem.k), Source.of(problem.b.T, problem.n, problem.k)
    if a.step is not None or b.step is not None or b.bits != element.bits:
        raise Unfit("it needs A and B with their elements end to end along K")
    rows = min(tl.round_up(problem.m, 8), MOST_ROWS)
    columns = given.get("columns") or 16 * _tiles(problem, rows)
    weights = Mapped.of(problem, "b", tl.u8, (b.k * b.bits // 8, problem.n), b.row, (ROW_BYTES, columns))
    scales = None
    if planes and block_scales(planes.format):
        level = planes.format.scales[0]
        held, shape, box = (
            codes.container(level.format),
            (problem.n, planes.blocks(level)),
            (columns, DEPTH // level.span),
        )
        scales = Mapped.of(problem, "b", held, shape, planes.width * held.bytes, box, 0, planes.starts[0])
    left = Mapped.of(problem, "a", format, (problem.k, problem.m), a.row, (ROW_BYTES // 2, rows))
    recipe = Stream(problem, target, _instruction(format, target), rows, columns, 0, weights, scales, left)
    require_small_coordinates(problem, recipe.launches[0].programs)
    return recipe._replace(stages=given.get("stages") or min(_RING_BYTES // recipe.stage_bytes, recipe.steps, 8))


def _instruction(format: Format, target: Target) -> Instruction:
    dense = (
        each for each in catalog.instructions(target) if (each.m, each.n, each.k) == (16, 8, 16) and not each.sparse
    )
    return next(each for each in dense if (each.a.format, each.c.format) == (format, tl.f32))


def _require_types(problem: Problem, target: Target) -> None:
    format, element, coding = problem.a.format, problem.b.format, problem.b.coding
    if format not in (tl.f16, tl.bf16):
        raise Unfit("it takes only 16-bit A")
    if element is not format and not (element.bits in (4, 8) and can_decode(element, format, target)):
        raise Unfit(f"it cannot decode {element} to {format}")
    spans = [level.span for level in coding.format.levels if level.span] if coding else []
    if len(spans) > 1 or any(DEPTH % span or span < (16 if element.bits == 4 else STEP) for span in spans):
        raise Unfit("it takes only one level of block scales")


def _tiles(problem: Problem, rows: int) -> int:
    """Of 16 columns each: as few as share the weights evenly between the multiprocessors."""
    most = min(32 // problem.b.format.bits, 128 // rows)
    count = tl.ceil_div(problem.n, 16) * tl.ceil_div(problem.m, rows) * prod(problem.batch)
    rounds = tl.ceil_div(count, most * PROCESSORS)
    return min(tl.ceil_div(count, rounds * PROCESSORS), tl.ceil_div(problem.n, 16))


def notes(recipe: Stream) -> Iterator[str]:
    yield f"The transpose is computed, so that B takes the 16 rows of {recipe.instruction.name}. It sums in f32."
    if recipe.problem.b.format is not recipe.problem.a.format:
        yield f"B stays {recipe.problem.b.format} in shared memory, and is decoded exactly in registers."
    yield (
        f"This is the kernel for few rows: one lane feeds {recipe.stages} stages through TMA, "
        f"and {WAVES} waves share the K of {recipe.rows}x{recipe.columns} sums."
    )
    yield NOT_RUN
