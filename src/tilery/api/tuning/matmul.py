"""`tilery.tune`: the matmul's schedules, timed on this CPU, or ranked by their reports for a chip that is not here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from tilery.api import call, options
from tilery.api.compile import CompiledMatmul, compile_matmul
from tilery.api.matmul import matmul
from tilery.api.tuning import search, winners
from tilery.api.tuning.estimate import issue_cost
from tilery.api.tuning.search import Fields, Run, Trial, Tuning
from tilery.api.tuning.winners import Choice
from tilery.formats import element
from tilery.kernels.cpu import schedule
from tilery.kernels.cpu.schedule import Plan, Schedule
from tilery.kernels.gpu.defaults import BUSY
from tilery.lang import ceil_div
from tilery.runtime import threads
from tilery.runtime.arrays import inspect
from tilery.runtime.host import stand_in

# Those whose effect a report shows. It cannot tell what more stages, or a split of K, would hide.
_GPU_FIELDS = ("waves_m", "waves_n", "tiles_m", "tiles_n", "tiles_k")


def tune(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    seconds: float = 30,
    check: Callable[[Any], bool] | None = None,
) -> Tuning:
    """Search this product's schedules for up to about `seconds`. Later calls like it use the winner.

    A candidate's result must pass `check`, or by default agree with the default schedule's.
    """
    multiply = partial(matmul, a, b, bias=bias, activation=activation, out_dtype=out_dtype, precision=precision)
    first = multiply(schedule=Schedule())
    signatures = inspect(a, "a")[0], inspect(b, "b")[0], None if bias is None else inspect(bias, "bias")[0], None
    settings = options.activation_from(activation), out_dtype and element(out_dtype), precision
    made = call.prepare(*signatures, *settings, Schedule(), stand_in(), threads.chosen)
    if 0 in made.result.shape:
        return Tuning((), {}, 1, measured=True)
    planned, seen = partial(schedule.plan, made.problem, made.target, made.most_threads), set()

    def prepare(choice: Choice) -> Run | None:
        wanted = Schedule(**choice)  # type: ignore[arg-type]
        if (key := planned(wanted)[:2]) in seen:
            return None
        seen.add(key)
        return partial(multiply, schedule=wanted)

    found = search.race(_cpu_fields(planned(None)), prepare, check or search.like(first), seconds, "Tuning")
    winners.keep((made.problem, made.target, made.most_threads), found.winner)
    call.prepare.cache_clear()
    return found


def _cpu_fields(plan: Plan) -> Fields:
    recipe, geometry = plan.recipe, plan.geometry
    blocks = {
        "block_k": geometry.block_k,
        "block_n": geometry.block_n,
        "block_m": ceil_div(geometry.m, geometry.row_tasks),
    }
    if plan.problem.b.block_k:  # it was fixed when B was packed
        del blocks["block_k"]
    around = {name: _around(size, 8 if name == "block_m" else 32) for name, size in blocks.items()}
    if recipe.uses_amx:  # its tile is all the registers that there are
        return around
    rows, columns = recipe.heights[-1], recipe.width
    heights = [each for each in (1, 2, 3, 4, 5, 6, 8, 12) if rows / 2 <= each <= 2 * rows]
    # Narrower comes before taller, and shorter before wider, since each makes room for the other.
    return {"columns": [max(columns // 2, 1), 2 * columns], "rows": heights, **around}


def _around(size: int, unit: int) -> list[int]:
    return list(dict.fromkeys(max(round(size * factor / unit), 1) * unit for factor in (0.25, 0.5, 0.75, 1.5, 2, 4)))


def rank(target: str, *, seconds: float = 30, **problem: Any) -> Tuning:
    """Search by the static report alone. It takes `compile_matmul`'s arguments, runs nothing and stores nothing."""
    default, seen = compile_matmul(target, **problem), set()

    def attempt(choice: Choice) -> Trial | None:
        kernel = compile_matmul(target, **problem, schedule=choice) if choice else default
        if (key := repr(kernel.schedule)) in seen:
            return None
        seen.add(key)
        return Trial(choice, _estimate(kernel))

    # A CPU's blocks leave no mark on its report.
    names = ("columns", "rows") if default.function.target.is_cpu else _GPU_FIELDS
    sizes = {name: size for name in names if isinstance(size := default.schedule.get(name), int)}
    around = {name: [size // 2] * (size > 1) + [2 * size] for name, size in sizes.items()}
    return search.rank(around, attempt, seconds)


def _estimate(kernel: CompiledMatmul) -> float:
    """Instructions issued in the main loop for each useful multiply-add, given edges and idle compute units."""
    report, tiling, problem, target = kernel.report, kernel.schedule, kernel.problem, kernel.function.target
    assert problem
    (m, n, _), cost = report.shape, issue_cost(report)
    if target.is_cpu:
        return cost
    counts = {name: int(value) for name, value in tiling.items() if isinstance(value, int)}
    tile = m * n * prod(counts.get(name, 1) for name in ("waves_m", "waves_n", "tiles_m", "tiles_n"))
    # Every compute unit is held for whole rounds of workgroups, and has four SIMDs for their waves.
    units, waves = BUSY[target.features[0]], kernel.function.waves
    held = ceil_div(counts["programs"] * waves, 4 * units) * 4 * units / waves
    return cost * held * tile / (problem.m * problem.n * counts.get("split_k", 1))
