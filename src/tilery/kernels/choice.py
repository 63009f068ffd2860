"""Which GPU kernel takes a problem: Hopper's own where it can, and otherwise the multi-stage one."""

from __future__ import annotations

from typing import NamedTuple

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.ir import Function
from tilery.kernels.gpu import matmul as staged_matmul
from tilery.kernels.gpu import plan as staged
from tilery.kernels.gpu.engines import GpuEngine
from tilery.kernels.gpu.notes import notes
from tilery.kernels.gpu.schedule import GpuSchedule
from tilery.kernels.hopper import matmul as hopper_matmul
from tilery.kernels.hopper import recipe as hopper
from tilery.kernels.problem import Problem
from tilery.kernels.selection import Engine

Plan = staged.Plan | hopper.Recipe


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
    try:
        return hopper.choose(problem, target, name, schedule.counts)
    except hopper.Unfit as reason:
        if wants_wgmma:
            raise TileryError(f"the warp-specialised kernel cannot use {name} here: {reason}") from None
        return staged.plan(problem, target, schedule)._replace(passed_over=str(reason))


def trace(plan: Plan) -> Function:
    return hopper_matmul.trace(plan) if isinstance(plan, hopper.Recipe) else staged_matmul.trace(plan)


def describe(plan: Plan, named: bool) -> Description:
    """`named` if the instruction was asked for."""
    programs: dict[str, int | str] = {"programs": plan.launches[0].programs}
    if isinstance(plan, staged.Plan):
        return Description(plan.tiling.engine, plan.tiling.counts | programs, list(notes(plan, named)))
    engine = Engine(plan.instruction, plan.problem.a.format, plan.problem.b.format)
    return Description(engine, plan.counts | programs, list(hopper.notes(plan, named)))
