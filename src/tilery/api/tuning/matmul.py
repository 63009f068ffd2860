"""`tilery.tune`: the matmul's schedules, timed on the hardware, or for an absent chip ranked by their reports."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilery.api import call, options
from tilery.api.compile import CompiledMatmul, compile_matmul
from tilery.api.matmul import matmul
from tilery.api.tuning import search, winners
from tilery.api.tuning.estimate import issue_cost
from tilery.api.tuning.search import Fields, Run, Trial, Tuning
from tilery.api.tuning.winners import Choice
from tilery.api.user import places
from tilery.formats import element
from tilery.kernels import choice
from tilery.kernels.cpu import schedule
from tilery.kernels.cpu.recipe import Schedule
from tilery.kernels.cpu.schedule import Plan
from tilery.kernels.gpu.defaults import BUSY
from tilery.kernels.gpu.schedule import GpuSchedule
from tilery.kernels.problem import Problem
from tilery.lang import ceil_div, round_up
from tilery.runtime.entry import Door

_BYTES_PER_CYCLE = 16  # that one SIMD can expect from the L2 cache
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
    place = places.find((a, b))
    kind = Schedule if place.target.is_cpu else GpuSchedule
    first = multiply(schedule=kind())
    with place.current():
        signatures = [None if each is None else place.inspect("an operand", each)[0] for each in (a, b, bias, None)]
        settings = options.activation_from(activation), None if out_dtype is None else element(out_dtype), precision
        made = call.prepare(*signatures, *settings, kind(), place.target, place.threads, _Unplanned)
    if 0 in made.result.shape:
        return Tuning((), {}, 1, measured=True)
    problem, seen = made.problem, set()

    def essence(wanted: Any) -> object:
        if place.target.is_cpu:
            return schedule.plan(problem, place.target, place.threads, wanted)[:2]
        return repr(choice.plan(problem, place.target, wanted))

    def prepare(fields: Choice) -> Run | None:
        wanted = kind(**fields)  # type: ignore[arg-type]
        if (key := essence(wanted)) in seen:
            return None
        seen.add(key)
        return partial(multiply, schedule=wanted)

    if place.target.is_cpu:
        fields = _cpu_fields(schedule.plan(problem, place.target, place.threads, None))
    else:
        counts = choice.describe(choice.plan(problem, place.target), named=False).schedule
        fields = _halved_and_doubled(counts, (*_GPU_FIELDS, "waves_k", "split_k")) | {"stages": range(1, 6)}
    found = search.race(fields, prepare, check or search.like(first), seconds, "Tuning")
    winners.keep((problem, place.target, place.threads), found.winner)
    call.prepare.cache_clear()
    return found


class _Unplanned(call.Call):
    """Only its problem is wanted."""

    def _launcher(self, problem: Problem) -> Door:
        return self.run


def _halved_and_doubled(counts: Mapping[str, int | str], names: Sequence[str]) -> dict[str, Sequence[int]]:
    sizes = {name: size for name in names if isinstance(size := counts.get(name), int)}
    return {name: [size // 2] * (size > 1) + [2 * size] for name, size in sizes.items()}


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

    def attempt(fields: Choice) -> Trial | None:
        kernel = compile_matmul(target, **problem, schedule=fields) if fields else default
        if (key := repr(kernel.schedule)) in seen:
            return None
        seen.add(key)
        return Trial(fields, _estimate(kernel))

    # A CPU's blocks leave no mark on its report.
    names = ("columns", "rows") if default.function.target.is_cpu else _GPU_FIELDS
    return search.rank(_halved_and_doubled(default.schedule, names), attempt, seconds)


def _estimate(kernel: CompiledMatmul) -> float:
    """A SIMD's cycles for each useful multiply-add. On a GPU, loads, edges and idle compute units count too."""
    report, problem, target, cost = kernel.report, kernel.problem, kernel.function.target, issue_cost(kernel.report)
    if target.is_cpu:
        return cost
    counts = {name: int(value) for name, value in kernel.schedule.items() if isinstance(value, int)}
    # A warpgroup's instruction is four waves tall.
    wave_shape = report.shape[0] * target.wave // kernel.engine.instruction.lanes, report.shape[1]
    rows, columns = (
        size * counts.get(f"waves_{axis}", 1) * counts.get(f"tiles_{axis}", 1)
        for axis, size in zip("mn", wave_shape, strict=True)
    )
    cost += (problem.a.format.bits / columns + problem.b.format.bits / rows) / 8 / _BYTES_PER_CYCLE
    # Each compute unit has four SIMDs, and is held for whole rounds of waves.
    simds, waves = 4 * BUSY[target.features[0]], kernel.function.waves
    programs = ceil_div(problem.m, rows) * ceil_div(problem.n, columns) * counts.get("split_k", 1)
    held = round_up(programs * waves, simds) / waves
    return cost * held * rows * columns / (problem.m * problem.n * counts.get("split_k", 1))
