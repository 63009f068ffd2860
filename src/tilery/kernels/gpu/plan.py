"""Everything that one GPU matmul kernel is compiled from, and how to launch it."""

from math import gcd, prod
from typing import NamedTuple

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.kernels.gpu.defaults import FEW_ROWS, choose_tiling
from tilery.kernels.gpu.engines import choose_engine
from tilery.kernels.gpu.memory import Planes, Source
from tilery.kernels.gpu.nvidia_choices import with_copies
from tilery.kernels.gpu.schedule import GpuSchedule
from tilery.kernels.gpu.tiling import Tiling
from tilery.kernels.problem import Problem
from tilery.lang import NEAR, ceil_div, round_up
from tilery.scaled_formats import unscaled


class Launch(NamedTuple):
    programs: int
    numbers: dict[str, int]  # the kernel's parameters that are not pointers


class Plan(NamedTuple):
    problem: Problem
    tiling: Tiling
    sources: tuple[Source, Source]
    swapped: bool = False  # `problem` is the transpose of what was asked, so the kernel exchanges a and b
    passed_over: str = ""  # why a faster kernel could not take it
    given_m: int = 0  # if not 0, each launch gives this as the asked M, and `problem` has it rounded up to whole blocks

    def in_size_class(self) -> Plan:
        """With a ragged M left until the launch, if A's addresses do not depend on it. One row has its own strides."""
        axis, asked = int(self.swapped), self.problem.T if self.swapped else self.problem
        whole = round_up(asked.m, self.tiling.block[axis])
        if asked.m in (1, whole) or asked.a.coding or self.sources[axis].step is not None:
            return self
        problem = self.problem._replace(n=whole) if self.swapped else self.problem._replace(m=whole)
        return self._replace(problem=problem, sources=_sources(problem), given_m=asked.m)

    @property
    def kernel(self) -> Plan:
        """The same for all the plans that compile to one kernel."""
        return self._replace(given_m=min(self.given_m, 1), passed_over="")

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def maps(self) -> tuple[()]:
        return ()

    @property
    def planes(self) -> tuple[Planes | None, ...]:
        return planes_of(self.problem)

    @property
    def width(self) -> int:
        """How many neighbouring results a lane finishes at once."""
        return 1 if self.swapped and self.given_m else gcd(self.problem.n, 4)

    @property
    def workspace_bytes(self) -> int:
        """For the sums of each part of K, as (batch, part, M, N)."""
        problem, parts = self.problem, self.tiling.split_k
        size = self.tiling.engine.instruction.c.format.bytes
        return prod(problem.batch) * parts * problem.m * problem.n * size if parts > 1 else 0

    @property
    def finishers(self) -> int:
        """The workgroups that add up the parts of one product."""
        return ceil_div(self.problem.m * self.problem.n, self.width * self.tiling.threads)

    @property
    def launches(self) -> tuple[Launch, ...]:
        """Each must end before the next starts."""
        programs, m = self.tiling.programs(self.problem), {"m": self.given_m} if self.given_m else {}
        if self.tiling.split_k == 1:
            return (Launch(programs, m),)
        finishers = prod(self.problem.batch) * self.finishers
        return Launch(programs, {"finishing": 0} | m), Launch(finishers, {"finishing": 1} | m)


def _sources(problem: Problem) -> tuple[Source, Source]:
    return Source.of(problem.a, problem.m, problem.k), Source.of(problem.b.T, problem.n, problem.k)


def planes_of(problem: Problem) -> tuple[Planes | None, ...]:
    pairs = (problem.a.coding, problem.m), (problem.b.coding, problem.n)
    return tuple(coding and Planes(coding.format, problem.k, outer) for coding, outer in pairs)


def plan(problem: Problem, target: Target, schedule: GpuSchedule | None = None) -> Plan:
    schedule = schedule or GpuSchedule()
    if schedule.cluster:
        raise TileryError("a schedule has a cluster only on sm_90, beside an instruction that is a wgmma")
    if not schedule.counts and not schedule.instruction and _is_few_rows(problem, target):
        # As the instruction's A, each weight meets half as much padding, and half as many scales are decoded.
        turned = _plan(problem.T, target, schedule)
        if turned.tiling.engine.decodes:
            return turned._replace(swapped=True)
    return _plan(problem, target, schedule)


def _is_few_rows(problem: Problem, target: Target) -> bool:
    has_offsets = problem.b.coding and problem.b.coding.format.offsets
    is_narrow = problem.b.format.bits < problem.a.format.bits and not has_offsets
    return target.architecture == "nvidia" and is_narrow and problem.m <= FEW_ROWS


def _plan(problem: Problem, target: Target, schedule: GpuSchedule) -> Plan:
    a, b = (each.coding.format if each.coding else unscaled(each.format) for each in (problem.a, problem.b))
    if a.offsets:
        raise TileryError(f"on a GPU only the right operand can be {a}; dequantize the left one")
    engine = choose_engine(target, a, b, problem.precision, schedule.instruction)
    sources = _sources(problem)
    engine = with_copies(engine, target, sources, schedule.counts)
    chosen = Plan(problem, choose_tiling(problem, target, engine, sources, schedule.counts), sources)
    _check_size(chosen)
    return chosen


def _check_size(chosen: Plan) -> None:
    problem, target = chosen.problem, chosen.tiling.target
    if max(problem.m, problem.n, problem.k) >= NEAR:
        raise TileryError(f"on a GPU, M, N and K must be below {NEAR}; multiply the operands in parts")
    # AMD counts a grid in threads, and NVIDIA in workgroups.
    most = ((1 << 32) - 1) // chosen.tiling.threads if target.architecture == "amd" else NEAR - 1
    if (programs := max(launch.programs for launch in chosen.launches)) > most:
        raise TileryError(
            f"this product needs {programs} workgroups, and one launch on {target.name} has at most {most}; "
            "multiply the operands in parts"
        )
