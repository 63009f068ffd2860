"""Which GPU kernel takes a problem: Hopper's own where it can, and otherwise the multi-stage one."""

from typing import NamedTuple

from tilery.catalog import Instruction, Target
from tilery.errors import TileryError
from tilery.ir import Function
from tilery.kernels.gpu import matmul as staged_matmul
from tilery.kernels.gpu import plan as staged
from tilery.kernels.gpu.engines import GpuEngine
from tilery.kernels.gpu.notes import notes
from tilery.kernels.gpu.schedule import GpuSchedule
from tilery.kernels.hopper import matmul as hopper_matmul
from tilery.kernels.hopper import recipe as hopper
from tilery.kernels.hopper import stream, stream_recipe
from tilery.kernels.hopper.stream_recipe import Stream
from tilery.kernels.hopper.tensors import Unfit
from tilery.kernels.problem import Problem, Storage
from tilery.kernels.selection import Engine
from tilery.lang import round_up

Plan = staged.Plan | hopper.Recipe | Stream


class Description(NamedTuple):
    engine: Engine | GpuEngine
    schedule: dict[str, int | str]
    notes: list[str]


def plan(problem: Problem, target: Target, schedule: GpuSchedule | None = None) -> Plan:
    schedule = schedule or GpuSchedule()
    if "sm_90a" not in target.features:
        return staged.plan(problem, target, schedule)
    name = schedule.instruction and schedule.instruction.lower()
    wants_wgmma = bool(name and name.startswith("wgmma"))
    if not wants_wgmma and (name or schedule.counts):
        return staged.plan(problem, target, schedule)
    reasons = []
    if not wants_wgmma and stream_recipe.suits(problem):
        try:
            return stream_recipe.choose(problem, target, {})
        except Unfit as reason:
            reasons.append(f"The kernel for few rows cannot be used: {reason}.")
    try:
        return hopper.choose(problem, target, name, schedule.counts)
    except Unfit as reason:
        if wants_wgmma:
            raise TileryError(f"the warp-specialised kernel cannot use {name} here: {reason}") from None
        reasons.append(f"The warp-specialised kernel cannot be used: {reason}.")
    return staged.plan(problem, target, schedule)._replace(passed_over=" ".join(reasons))


class Family(NamedTuple):
    """Kernels that are so alike that one known answer vouches for them all."""

    instruction: Instruction
    a: Storage
    b: Storage
    precision: str
    schedule: GpuSchedule | None  # None for Hopper's kernel for few rows
    alignment: int
    sizes: tuple[int, int, int]  # of the known product: ragged, and deep enough to use each stage again

    def plan(self, problem: Problem, target: Target) -> Plan:
        problem = problem.at(dict.fromkeys("ab", self.alignment))._replace(precision=self.precision)
        if self.schedule is None:
            return stream_recipe.choose(problem, target, {"columns": 48, "stages": 2}).in_size_class()
        chosen = plan(problem, target, self.schedule).in_size_class()
        # With several tiles for each workgroup.
        return chosen._replace(most_programs=chosen.cluster) if isinstance(chosen, hopper.Recipe) else chosen


def family(plan: Plan) -> Family:
    """The tiling counts too: it chooses between whole ways of moving data, and of keeping the sums."""
    problem, alignment, schedule = plan.problem, 16, None
    if isinstance(plan, Stream):
        instruction, across, sizes = plan.instruction, [False, False], (plan.rows - 1, 104, 800)
    elif isinstance(plan, hopper.Recipe):
        instruction, across = plan.instruction, [plan.a.transposed, plan.b.transposed]
        schedule, sizes = GpuSchedule(instruction.name, **plan.counts), (136, 264, 800)
    else:
        tiling, (rows, columns) = plan.tiling, plan.tiling.block
        instruction, across = tiling.engine.instruction, [each.step is not None for each in plan.sources]
        counts = tiling.counts | {"split_k": min(tiling.split_k, 2)}
        schedule = GpuSchedule(instruction.name, **counts)
        sizes = rows + 8, columns + 8, round_up(tiling.depth * (tiling.stages + 1) * counts["split_k"], 32) + 32
        alignment = 8 if "sm_80" in tiling.target.features and not tiling.engine.copies else 16
    a, b = (
        Storage(matrix.format, "columns" if is_across else "rows", None, matrix.coding)
        for matrix, is_across in zip((problem.a, problem.b), across, strict=True)
    )
    return Family(instruction, a, b, problem.precision, schedule, alignment, sizes)


def trace(plan: Plan) -> Function:
    if isinstance(plan, Stream):
        return stream.trace(plan)
    return hopper_matmul.trace(plan) if isinstance(plan, hopper.Recipe) else staged_matmul.trace(plan)


def describe(plan: Plan, named: bool) -> Description:
    """`named` if the instruction was asked for."""
    programs: dict[str, int | str] = {"programs": plan.launches[0].programs}
    if isinstance(plan, staged.Plan):
        return Description(plan.tiling.engine, plan.tiling.counts | programs, list(notes(plan, named)))
    if isinstance(plan, Stream):
        engine = Engine(plan.instruction, plan.instruction.a.format, plan.instruction.b.format)
        return Description(engine, plan.counts | programs, list(stream_recipe.notes(plan)))
    engine = Engine(plan.instruction, plan.problem.a.format, plan.problem.b.format)
    return Description(engine, plan.counts | programs, list(hopper.notes(plan, named)))
