"""Checking element types and options, the same way for every front door."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from tilery import lang as tl
from tilery.api.mistakes import at_the_authors_line
from tilery.catalog import TARGETS, Target
from tilery.errors import TileryError, unknown
from tilery.formats import ELEMENTS, Format, bf16, element, f16, f32, f64, i8, i32, promote, tf32, u8
from tilery.ir import format_function
from tilery.kernels.codes import is_coded
from tilery.kernels.cpu.recipe import Schedule
from tilery.kernels.epilogue import ACTIVATIONS, Activation
from tilery.kernels.gpu.schedule import GpuSchedule
from tilery.scaled_formats import SCALED, ScaledFormat, find_scaled

AnySchedule = Schedule | GpuSchedule
FLOATS = (f64, f32, bf16, f16)
NARROW = tuple(format for format in ELEMENTS.values() if is_coded(format))
OPERANDS = (*FLOATS, i8, u8, *NARROW)
PRECISIONS = ("exact", "tf32", "bf16", "int8")


def _listed(formats: tuple[Format, ...]) -> str:
    return ", ".join(format.dtype for format in formats)


def require_operand(format: Format, name: str) -> None:
    if format not in OPERANDS:
        hint = "; for tf32, pass f32 with precision='tf32'" * (format is tf32)
        raise TileryError(f"{name} has type {format.dtype or format}; convert it to one of {_listed(OPERANDS)}{hint}")


def operand_formats(a: object, b: object) -> tuple[Format | ScaledFormat, Format | ScaledFormat]:
    """The types that were named. One that is left out follows the other, but scaled weights meet bf16."""
    left, right = (None if each is None else _operand_format(each) for each in (a, b))
    return left or (bf16 if isinstance(right, ScaledFormat) else right) or f32, right or left or f32


def _operand_format(name: object) -> Format | ScaledFormat:
    # As names, int4 and int8 are the scaled formats. The plain integers are i4 and i8.
    try:
        return find_scaled(name) or element(name)
    except TileryError:
        raise unknown("element type or format", name, [*(each.name for each in OPERANDS), *SCALED]) from None


def _usual_result(a: Format | ScaledFormat, b: Format | ScaledFormat) -> Format:
    plain = [each for each in (a, b) if isinstance(each, Format)]
    if len(plain) == 2 and not any(each.is_float for each in plain):
        return i32
    wide = [each for each in plain if each in FLOATS] or [f32]
    return promote(wide[0], wide[-1])


def result_format(
    a: Format | ScaledFormat, b: Format | ScaledFormat, out_dtype: object = None, out: Format | None = None
) -> Format:
    for name, format in (("a", a), ("b", b)):
        if isinstance(format, Format):
            require_operand(format, name)
    usual = _usual_result(a, b)
    chosen = out or usual if out_dtype is None else element(out_dtype)
    if out not in (None, chosen):
        raise TileryError(f"out has type {out.dtype}, but out_dtype is {chosen.dtype}")
    allowed = FLOATS if usual.is_float else (i32, *FLOATS)
    if chosen not in allowed:
        raise TileryError(f"a product of {a} and {b} cannot be stored as {chosen}; use one of {_listed(allowed)}")
    if out_dtype is None and not chosen.holds(usual):
        raise TileryError(
            f"out has type {chosen.dtype}, which would round the {usual.dtype} result; "
            f"pass out_dtype={chosen.dtype!r} to allow that"
        )
    return chosen


def check_epilogue(bias: Format | None, activation: Activation | None, result: Format) -> None:
    allowed = (*FLOATS, i32, i8, u8) if result.is_float else (i32, i8, u8)
    if bias and bias not in allowed:
        hint = "" if result.is_float else ", or ask for a float out_dtype"
        raise TileryError(
            f"bias has type {bias.dtype}; for a {result.dtype} result use one of {_listed(allowed)}{hint}"
        )
    if activation and activation.name != "relu" and not result.is_float:
        raise TileryError("only relu applies to an int32 result; for other activations ask for a float out_dtype")


def bias_from(given: Any) -> Any:
    """A Python number is taken in the narrowest type that holds it, so that it widens no arithmetic."""
    if type(given) is int and abs(given) <= i32.max:
        return np.int8(given) if abs(given) <= i8.max else np.int32(given)
    if type(given) is float and abs(given) <= f32.max and float(np.float32(given)) == given:
        return np.float32(given)
    return given


def activation_from(given: Any) -> Activation | None:
    if given is None or isinstance(given, Activation):
        return given
    if not callable(given):
        if not isinstance(given, str) or given not in ACTIVATIONS:
            raise unknown("activation", given, ACTIVATIONS)
        return ACTIVATIONS[given]

    # A function is known by what it computes now, since whatever it closes over may change between calls.
    def probe(x: tl.Tile) -> None:
        view = tl.View(x, f64, (1, 2), (16, 8))
        result = given(tl.load(view, tl.Layout.vectors((1, 2), 2)))
        if not isinstance(result, tl.Tile):
            raise TileryError(f"an activation must return a tile, not {type(result).__name__}")
        tl.store(view, result.to(f64))

    with at_the_authors_line(given, "an activation function receives a tile, and must use tile operations"):
        return Activation(format_function(tl.trace(probe, TARGETS["haswell"], {"x": tl.pointer}, "activation")), given)


def precision_from(given: Any) -> str:
    if not isinstance(given, str) or given not in PRECISIONS:
        raise unknown("precision", given, PRECISIONS)
    return given


def schedule_from(given: Any) -> AnySchedule | None:
    """A mapping is a CPU's schedule or a GPU's, by its fields."""
    if given is None or isinstance(given, AnySchedule):
        return given
    cpu, gpu = ([field.name for field in fields(kind)] for kind in (Schedule, GpuSchedule))
    if not isinstance(given, Mapping):
        raise TileryError(
            f"schedule must be a tilery.Schedule, or a dict with any of {', '.join(cpu)}; "
            f"on a GPU, a tilery.GpuSchedule, or a dict with any of {', '.join(gpu)}"
        )
    kind, names = (GpuSchedule, gpu) if any(name in gpu for name in given) else (Schedule, cpu)
    for name in given:
        if name not in names:
            raise unknown("schedule field", name, names if name in cpu else cpu + gpu)
    return kind(**given) if given else None


def for_cpu(schedule: AnySchedule | None, target: Target) -> Schedule | None:
    if isinstance(schedule, GpuSchedule):
        raise _wrong_schedule(Schedule, target)
    return schedule


def for_gpu(schedule: AnySchedule | None, target: Target) -> GpuSchedule | None:
    if isinstance(schedule, Schedule):
        raise _wrong_schedule(GpuSchedule, target)
    return schedule


def _wrong_schedule(wanted: type[AnySchedule], target: Target) -> TileryError:
    names = ", ".join(field.name for field in fields(wanted))
    return TileryError(f"this schedule is for another kind of chip; one for {target.name} has any of {names}")
