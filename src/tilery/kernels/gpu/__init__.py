"""Choosing a GPU's kernels for a problem, and how to launch them."""

from __future__ import annotations

from typing import NamedTuple

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.ir import Function
from tilery.kernels import portable
from tilery.kernels.problem import Problem
from tilery.kernels.selection import Engine, choose_engine


class Launch(NamedTuple):
    function: Function  # its parameters are pointers, named from a, b, out, bias and workspace
    programs: int


class Plan(NamedTuple):
    launches: tuple[Launch, ...]  # each ends before the next starts
    workspace_bytes: int  # uninitialised, and shared by the launches
    engine: Engine
    schedule: dict[str, int | str]
    notes: list[str]


def plan(problem: Problem, target: Target, schedule: object = None, instruction: str | None = None) -> Plan:
    if schedule is not None:
        raise TileryError(f"the kernel for {target.name} takes no schedule yet; leave it out")
    if coding := problem.a.coding or problem.b.coding:
        raise TileryError(f"there is no kernel for {coding.format} on {target.name} yet; CPU targets have one")
    engine = choose_engine(target, problem.a.format, problem.b.format, problem.precision, name=instruction)
    (rows, columns), programs = portable.tile_shape(engine), portable.programs(problem, engine)
    note = "This is the portable kernel: one wave for each tile, with no shared memory. It has not run on a GPU."
    launch = Launch(portable.trace(problem, engine, target), programs)
    return Plan((launch,), 0, engine, {"rows": rows, "columns": columns, "programs": programs}, [note])
