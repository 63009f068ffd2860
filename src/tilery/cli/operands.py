"""Random operands for a product, and the check of its result against float64."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.api import options
from tilery.api.compile import compile_matmul
from tilery.api.packed import pack
from tilery.api.quantize import quantize
from tilery.catalog import Instruction, Target
from tilery.catalog.models import model
from tilery.cli.options import Product
from tilery.errors import TileryError
from tilery.formats import Format, bf16, f32, f64, i32
from tilery.runtime.arrays import numpy_dtype
from tilery.runtime.host import host_target
from tilery.runtime.memory import allocate
from tilery.scaled_formats import ScaledFormat

MOST_ELEMENTS = 1 << 28  # of any one matrix
MOST_PRODUCTS = 1 << 40
CHECKED_ROWS = 32
_PIECE = 1 << 20  # elements that NumPy gets at a time, so that its copies stay small and Ctrl-C is heard

Floats = NDArray[np.float64]
_REFERENCES: dict[str | None, Callable[[Floats], Floats]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


class Operands(NamedTuple):
    a: Any
    b: Any
    options: dict[str, Any]  # for matmul
    values: tuple[NDArray[Any], NDArray[Any]]  # of a and b
    sums: Format
    instruction: Instruction
    check: Callable[[Any], tuple[float, bool]]  # a result's error against float64, and whether it passes


def make(case: Product, target: Target, b_layout: str, emulated: bool) -> Operands:
    m, n, k = case.sizes
    # The compiler's refusals come before any operand is made.
    name = "host" if target is host_target() else target.name
    instruction = compile_matmul(name, **case._asdict(), b_layout=b_layout).engine.instruction
    _require_modest(m, n, k, emulated)
    left, right = options.operand_formats(case.a, case.b)
    result, sums = options.result_format(left, right, case.out), f64 if f64 in (left, right) else f32
    # Refuse now what would fail after seconds of work. Each matrix is held once more, or as NumPy's floats.
    counts = ((left, m * k), (right, k * n), (result, m * n))
    needed = sum(count * ((each.bytes if isinstance(each, Format) else 1) + sums.bytes) for each, count in counts)
    allocate(needed, f"a {m}x{n}x{k} product")
    rng = np.random.default_rng(0)
    (a, a_values), (b, b_values) = _operand(rng, left, (m, k), 1), _operand(rng, right, (k, n), 0)
    if isinstance(b, np.ndarray) and b_layout != "kn":
        b = pack(b) if b_layout == "packed" else np.ascontiguousarray(b.T).T
    bias = random(rng, result, n) if case.bias else None
    given = {"bias": bias, "activation": case.activation, "out_dtype": result, "precision": case.precision}
    tolerance = _tolerance(sums, result, k, case.precision != "exact", target)
    if kept := model(instruction, target).result_bits:  # NVIDIA's fp8 engines cut each step's sum short
        tolerance += 2.0 ** (3 - kept)
    check = _checker(a_values, b_values, bias, case.activation, tolerance)
    return Operands(a, b, given, (a_values, b_values), sums, instruction, check)


def _require_modest(m: int, n: int, k: int, emulated: bool) -> None:
    """Before any operand is made."""
    if emulated:
        from tilery.api.emulated import require_within_limits

        require_within_limits((), m, n, k)
    if max(m * k, k * n, m * n) > MOST_ELEMENTS or m * n * k > MOST_PRODUCTS:
        raise TileryError(
            f"run and tune take matrices of up to 2^28 elements and 2^40 products, which {m}x{n}x{k} exceeds"
        )


def _operand(
    rng: np.random.Generator, format: Format | ScaledFormat, shape: tuple[int, int], axis: int
) -> tuple[Any, NDArray[Any]]:
    """A random operand, and its values."""
    if isinstance(format, Format):
        array = random(rng, format, *shape, most=math.isqrt((1 << 30) // shape[axis]))  # so that no i32 sum wraps
        return array, array
    quantized = quantize(random(rng, f32, *shape), format.name, axis)
    return quantized, quantized.dequantize()


def random(rng: np.random.Generator, format: Format, *shape: int, most: int = 255) -> NDArray[Any]:
    """`most` bounds the magnitude of integers."""
    array = np.empty(math.prod(shape), numpy_dtype(format))
    for piece in np.split(array, range(_PIECE, array.size, _PIECE)):
        if format.is_float:
            piece[:] = rng.standard_normal(piece.size, np.float64 if format is f64 else np.float32)
        else:
            low, high = max(int(format.min), -128, -most), min(int(format.max), 255, most)
            piece[:] = rng.integers(low, high, piece.size, np.int16, endpoint=True)
    return array.reshape(shape)


def _tolerance(sums: Format, result: Format, k: int, rounds_inputs: bool, target: Target) -> float:
    """Each rounding's share of the largest result. Errors of a sum grow about as the root of its length."""
    if result is i32:
        return 0
    summing = 2.0**-sums.mantissa * (8 + 2 * math.sqrt(k) + (0 if target.is_cpu else k / 16))  # GPUs may truncate
    return summing + 2.0**-result.mantissa + rounds_inputs * 2.0 ** (1 - bf16.mantissa)


def _spread(size: int, most: int) -> NDArray[np.int64]:
    """Evenly spaced indices, with the first and the last."""
    return np.linspace(0, size - 1, min(size, most)).round().astype(np.int64)


def _checker(
    a: Any, b: Any, bias: Any, activation: str | None, tolerance: float
) -> Callable[[Any], tuple[float, bool]]:
    rows, columns = _spread(len(a), CHECKED_ROWS), _spread(b.shape[1], _PIECE // CHECKED_ROWS)
    step = _PIECE // max(len(rows), len(columns))

    @cache  # and not before it is needed, since NumPy's threads would spin while the product is timed
    def reference() -> tuple[Floats, float]:
        sums = np.zeros((len(rows), len(columns))) + (0 if bias is None else bias[columns].astype(np.float64))
        squares = np.zeros_like(sums)
        for at in range(0, len(b), step):
            x, y = a[rows, at : at + step].astype(np.float64), b[at : at + step].take(columns, 1).astype(np.float64)
            sums += x @ y
            squares += x**2 @ y**2
        # The few sums of a small result may all cancel, which does not make their rounding any smaller.
        return _REFERENCES[activation](sums), max(np.abs(sums).max(), np.sqrt(squares.max())) or 1

    def check(got: Any) -> tuple[float, bool]:
        (expected, largest), seen = reference(), got[np.ix_(rows, columns)].astype(np.float64)
        with np.errstate(over="ignore"):
            overflowed = np.isinf(seen) & (seen == expected.astype(got.dtype))  # rightly, in a narrow result
        error = float(np.where(overflowed, 0, np.abs(seen - expected)).max() / largest)
        return error, error <= tolerance

    return check
