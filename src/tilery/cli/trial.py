"""One product on random operands: run, checked against float64, and timed."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.api import options
from tilery.api.compile import compile_matmul
from tilery.api.matmul import matmul
from tilery.api.packed import pack
from tilery.api.quantize import quantize
from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.formats import Format, bf16, f32, f64, i32
from tilery.runtime.arrays import numpy_dtype
from tilery.runtime.host import can_run, host_target, standing_in_for
from tilery.scaled_formats import ScaledFormat

MOST_ELEMENTS = 1 << 28  # of any one matrix
MOST_PRODUCTS = 1 << 40
CHECKED_ROWS = 32

Floats = NDArray[np.float64]
_REFERENCES: dict[str | None, Callable[[Floats], Floats]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


class Case(NamedTuple):
    m: int
    n: int
    k: int
    a: str | None
    b: str | None = None
    out: str | None = None
    bias: bool = False
    activation: str | None = None
    precision: str = "exact"


@dataclass(frozen=True)
class Outcome:
    target: str
    ran_on: str
    product: str
    instruction: str
    error: float | None  # the largest, as a share of the largest result
    passed: bool
    seconds: float
    gigaops: float | None = None  # these two on hardware, and the next two in the emulator
    numpy_seconds: float | None = None
    counts: dict[str, int] | None = None
    finding: str | None = None


class Operands(NamedTuple):
    a: Any
    b: Any
    options: dict[str, Any]  # for matmul
    values: tuple[NDArray[Any], NDArray[Any]]  # of a and b
    sums: Format
    check: Callable[[Any], tuple[float, bool]]  # a result's error against float64, and whether it passes


def make_operands(case: Case, target: Target, emulated: bool) -> Operands:
    m, n, k = case[:3]
    _require_modest(m, n, k, emulated)
    left, right = options.operand_formats(case.a, case.b)
    result, sums = options.result_format(left, right, case.out), f64 if f64 in (left, right) else f32
    rng = np.random.default_rng(0)
    (a, a_values), (b, b_values) = _operand(rng, left, (m, k), 1), _operand(rng, right, (k, n), 0)
    bias = random(rng, result, n) if case.bias else None
    given = {"bias": bias, "activation": case.activation, "out_dtype": result, "precision": case.precision}
    tolerance = _tolerance(sums, result, k, case.precision != "exact", target)
    check = _checker(a_values, b_values, bias, case.activation, tolerance)
    return Operands(a, b, given, (a_values, b_values), sums, check)


def try_case(case: Case, target: Target) -> Outcome:
    """On the hardware if it is here, and else in the emulator."""
    (m, n, k), emulate = case[:3], None if can_run(target) else target.name
    with standing_in_for(host_target() if emulate else target):
        layout = "packed" if target.is_cpu else "kn"
        instruction = compile_matmul(emulate or "host", **case._asdict(), b_layout=layout).engine.instruction
        made = make_operands(case, target, bool(emulate))
        multiply = partial(matmul, made.a, pack(made.b), **made.options, emulate=emulate)
        got, seconds, measures = _emulated(multiply) if emulate else (multiply(), _best_time(multiply), {})
    left, right = options.operand_formats(case.a, case.b)
    error, passed = (None, False) if got is None else made.check(got)
    if not emulate:
        x, y = (each.astype(numpy_dtype(made.sums), copy=False) for each in made.values)
        measures = {"gigaops": 2 * m * n * k / seconds / 1e9, "numpy_seconds": _best_time(lambda: x @ y)}
    fused = "".join(f"+{part}" for part in ("bias" if case.bias else None, case.activation) if part)
    product = f"{m}x{n}x{k} {left if left is right else f'{left}*{right}'}{fused}"
    ran_on = "emulator" if emulate else "hardware"
    return Outcome(target.name, ran_on, product, instruction.name, error, passed, seconds, **measures)


def _require_modest(m: int, n: int, k: int, emulated: bool) -> None:
    """Before any operand is made."""
    if emulated:
        from tilery.api.emulated import require_within_limits

        require_within_limits((), m, n, k)
    if max(m * k, k * n, m * n) > MOST_ELEMENTS or m * n * k > MOST_PRODUCTS:
        raise TileryError(f"run takes matrices of up to 2^28 elements and 2^40 products, which {m}x{n}x{k} exceeds")


def _emulated(multiply: Callable[[], Any]) -> tuple[Any, float, dict[str, Any]]:
    """The result, or None after a finding; the time; and the outcome's fields that only the emulator gives."""
    from tilery import emulator

    start = time.perf_counter()
    try:
        with emulator.counting() as runs:
            got = multiply()
    except emulator.Finding as finding:
        return None, time.perf_counter() - start, {"finding": str(finding)}
    names = [each.name for each in fields(emulator.Statistics) if each.name != "by_line"]
    return got, time.perf_counter() - start, {"counts": {x: sum(getattr(run, x) for run in runs) for x in names}}


def _operand(
    rng: np.random.Generator, format: Format | ScaledFormat, shape: tuple[int, int], axis: int
) -> tuple[Any, NDArray[Any]]:
    """A random operand, and its values."""
    if isinstance(format, Format):
        array = random(rng, format, *shape)
        return array, array
    quantized = quantize(random(rng, f32, *shape), format.name, axis)
    return quantized, quantized.dequantize()


def random(rng: np.random.Generator, format: Format, *shape: int) -> NDArray[Any]:
    if format.is_float:
        return rng.standard_normal(shape, np.float64 if format is f64 else np.float32).astype(numpy_dtype(format))
    return rng.integers(max(int(format.min), -128), min(int(format.max), 255), shape, np.int16, True).astype(
        numpy_dtype(format)
    )


def _tolerance(sums: Format, result: Format, k: int, rounds_inputs: bool, target: Target) -> float:
    """Each rounding's share of the largest result. Errors of a sum grow about as the root of its length."""
    if result is i32:
        return 0
    summing = 2.0**-sums.mantissa * (8 + 2 * math.sqrt(k) + (0 if target.is_cpu else k / 16))  # GPUs may truncate
    return summing + 2.0**-result.mantissa + rounds_inputs * 2.0 ** (1 - bf16.mantissa)


def _checker(
    a: Any, b: Any, bias: Any, activation: str | None, tolerance: float
) -> Callable[[Any], tuple[float, bool]]:
    rows = np.unique(np.linspace(0, len(a) - 1, CHECKED_ROWS, dtype=int))

    @cache  # and not before it is needed, since NumPy's threads would spin while the product is timed
    def reference() -> tuple[Floats, float]:
        sums = a[rows].astype(np.float64) @ b.astype(np.float64) + (0 if bias is None else bias.astype(np.float64))
        return _REFERENCES[activation](sums), np.abs(sums).max() or 1

    def check(got: Any) -> tuple[float, bool]:
        (expected, largest), seen = reference(), got[rows].astype(np.float64)
        with np.errstate(over="ignore"):
            overflowed = np.isinf(seen) & (seen == expected.astype(got.dtype))  # rightly, in a narrow result
        error = float(np.where(overflowed, 0, np.abs(seen - expected)).max() / largest)
        return error, error <= tolerance

    return check


def _best_time(call: Callable[[], object]) -> float:
    time.sleep(0.15)  # NumPy's threads spin for a while after their last product
    best, deadline = math.inf, time.perf_counter() + 0.1
    while (start := time.perf_counter()) < deadline:
        call()
        best = min(best, time.perf_counter() - start)
    return best
