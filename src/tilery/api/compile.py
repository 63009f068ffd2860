"""`tilery.compile_matmul`: a kernel for any target, whether or not that chip is here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tilery.api import amx, options, shapes
from tilery.api.gpu_operands import GpuForm
from tilery.api.packed import PackedForm
from tilery.api.quantized import CodedForm
from tilery.api.report import Report, measure
from tilery.api.shapes import Form
from tilery.api.stages import Stages
from tilery.catalog import Target
from tilery.errors import TileryError, unknown
from tilery.formats import Format, i32
from tilery.kernels import choice
from tilery.kernels.codes import is_coded
from tilery.kernels.cpu import matmul
from tilery.kernels.cpu.recipe import Schedule
from tilery.kernels.gpu.engines import GpuEngine
from tilery.kernels.gpu.schedule import GpuSchedule
from tilery.kernels.problem import Problem
from tilery.kernels.selection import Engine
from tilery.lang import Tile
from tilery.runtime.arrays import Array, contiguous
from tilery.runtime.host import resolve_target
from tilery.scaled_formats import ScaledFormat, unscaled

LARGEST_SIZE = 1 << 30
_PATHS = {
    "packed": "B is read from its packed panels, and the next block is fetched during this one's arithmetic.",
    "staged": "B is copied into panels one cache block at a time, and many rows share each copy.",
    "in place": "The product is too thin or small to repay a copy of B, so its rows are read where they lie.",
    "coded": "B is decoded in registers, and each block's scales are applied to its partial sums in f32.",
    "copied": "The product is too thin or small to repay panels, so B is only copied into plain rows.",
    "dot": "A transpose of B would not pay, so vectors run along K and are summed at the end.",
}


@dataclass(frozen=True)
class CompiledMatmul(Stages):
    """One kernel at each stage of compilation. Each stage is made when it is first read."""

    engine: Engine | GpuEngine
    schedule: dict[str, int | str]
    notes: list[str] = field(repr=False)
    problem: Problem = field(repr=False)
    finishers: int = 0  # where a GPU splits K, the programs of the second launch
    workspace_bytes: int = 0

    @cached_property
    def report(self) -> Report:
        function = self.function
        return measure(
            self.asm, function.target, self.engine.instruction, self.schedule, function.scratch_bytes, self.notes
        )


def compile_matmul(
    target: str = "host",
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    *,
    a: Any = None,
    b: Any = None,
    out: Any = None,
    b_layout: str = "kn",
    bias: bool = False,
    activation: str | Callable[[Tile], Tile] | None = None,
    precision: str = "exact",
    instruction: str | None = None,
    schedule: options.AnySchedule | Mapping[str, int | str] | None = None,
) -> CompiledMatmul:
    """Compile the product of a row-major M x K matrix and a K x N one, stored "kn", "nk" or "packed".

    The types default to each other or f32, and `out` to what `matmul` gives.
    A bias has N elements of the result's type.
    """
    chip = resolve_target(target)
    problem = _problem(chip, (m, n, k), (a, b, out), b_layout, bias)
    problem = problem._replace(
        activation=options.activation_from(activation), precision=options.precision_from(precision)
    )
    options.check_epilogue(problem.bias.format if problem.bias else None, problem.activation, problem.out.format)
    if instruction is not None:
        instruction = str(instruction).lower()
    wanted = options.schedule_from(schedule)
    if chip.is_cpu:
        return _for_cpu(problem, chip, instruction, options.for_cpu(wanted, chip))
    return _for_gpu(problem, chip, instruction, options.for_gpu(wanted, chip) or GpuSchedule())


def _problem(target: Target, sizes: tuple[Any, ...], types: tuple[Any, ...], b_layout: str, bias: bool) -> Problem:
    for name, size in zip("mnk", sizes, strict=True):
        if isinstance(size, bool) or not hasattr(size, "__index__") or not 1 <= size <= LARGEST_SIZE:
            raise TileryError(f"{name} must be an integer from 1 to {LARGEST_SIZE}, not {size!r}")
    if not isinstance(bias, bool):
        raise TileryError(f"bias must be True or False here, not {type(bias).__name__}")
    layouts = ("kn", "nk", "packed") if target.is_cpu else ("kn", "nk")
    if not isinstance(b_layout, str) or b_layout not in layouts:
        raise unknown("b_layout", b_layout, layouts)
    (m, n, k), (a, b) = map(int, sizes), options.operand_formats(*types[:2])
    out = options.result_format(a, b, types[2])
    if isinstance(b, Format) and b.is_float and is_coded(b) and b_layout == "packed":
        b = unscaled(b)
    left, a_form = _operand(target, a, (m, k), "left")
    right, b_form = _operand(target, b, (k, n), b_layout)
    added = contiguous(out if out.is_float else i32, (n,)) if bias else None
    return shapes.to_problem(left, right, contiguous(out, (m, n)), added, (a_form, b_form))


def _operand(
    target: Target, format: Format | ScaledFormat, shape: tuple[int, int], layout: str
) -> tuple[Array, Form | None]:
    form: Form
    if isinstance(format, ScaledFormat):
        is_left = layout == "left"
        form = CodedForm.on(target, format, shape, is_left) if target.is_cpu else GpuForm.of(format, shape, is_left)
    elif layout == "packed":
        form = PackedForm.on(target, format, shape)
    elif layout == "nk":
        return Array(format, shape, contiguous(format, shape[::-1]).strides[::-1]), None
    else:
        return contiguous(format, shape), None
    return form.array(), form


def _for_cpu(problem: Problem, target: Target, instruction: str | None, schedule: Schedule | None) -> CompiledMatmul:
    chosen, on_amx = amx.plan_to_show(problem, target, schedule, instruction)
    recipe, geometry = chosen.recipe, chosen.geometry
    tiling: dict[str, int | str] = {"path": recipe.path, "rows": recipe.heights[-1], "columns": recipe.width}
    tiling |= {"block_m": -(-chosen.problem.m // geometry.row_tasks), "block_n": geometry.block_n}
    tiling |= {"block_k": geometry.block_k, "programs": chosen.programs}
    notes = [*_why(chosen.problem, recipe.engine, instruction), _PATHS[recipe.path], *on_amx]
    if chosen.transposed:
        notes.insert(
            0, "The transpose is computed, which suits these operands better, so A and B below have changed places."
        )
    return CompiledMatmul(
        matmul.trace_fixed(recipe, geometry, chosen.transposed), recipe.engine, tiling, notes, problem
    )


def _for_gpu(problem: Problem, target: Target, instruction: str | None, schedule: GpuSchedule) -> CompiledMatmul:
    if instruction and (schedule.instruction or instruction).lower() != instruction:
        raise TileryError(f"instruction is {instruction}, but the schedule's is {schedule.instruction}; give one")
    schedule = replace(schedule, instruction=instruction or schedule.instruction)
    chosen = choice.plan(problem, target, schedule)
    described = choice.describe(chosen, named=bool(schedule.instruction))
    finishers = sum(launch.programs for launch in chosen.launches[1:])
    return CompiledMatmul(choice.trace(chosen), *described, problem, finishers, chosen.workspace_bytes)


def _why(problem: Problem, engine: Engine, named: str | None) -> list[str]:
    instruction = engine.instruction
    reason = "was asked for" if named else "does the most multiply-adds at once, of the catalog's for these types"
    notes = [f"{instruction.name} {reason}. It sums in {instruction.c.format}."]
    for name, given, used in (("A", problem.a, instruction.a), ("B", problem.b, instruction.b)):
        if given.coding:
            notes.append(f"{name} is decoded from {given.coding.format} to {used.format}: exact.")
        elif not used.format.holds(given.format) and (name == "A" or not engine.b_shift):
            notes.append(
                f"{name} is rounded from {given.format} to {used.format}, as precision={problem.precision!r} permits."
            )
        elif used.format.bits > given.format.bits:
            notes.append(f"{name} is widened from {given.format} to {used.format}: exact.")
    if engine.b_shift:
        notes.append(
            f"B is shifted by {engine.b_shift} to fit {instruction.b.format}, and the sums are corrected: exact."
        )
    return notes
