"""Operands for the benchmarks, and Tilery's call for each kind of product."""

from functools import lru_cache

import numpy as np

import tilery
from tilery.formats import element
from tilery.runtime.arrays import numpy_dtype

DENSE = {"f32": "f32", "bf16": "bf16", "f16": "f16", "int8": "i8", "f64": "f64"}


@lru_cache(maxsize=4)
def random(type, rows, columns):
    rng = np.random.default_rng(rows)
    if type == "i8":
        return rng.integers(-127, 128, (rows, columns), np.int8)
    return rng.standard_normal((rows, columns), np.float32).astype(numpy_dtype(element(type)), copy=False)


def operands(kind, m, n, k):
    """Quantized kinds get bf16 activations, and f32 weights that are still to be quantized."""
    return random(DENSE.get(kind, "bf16"), m, k), random(DENSE.get(kind, "f32"), k, n)


@lru_cache(maxsize=2)
def _values(operand):
    return operand.dequantize()


@lru_cache(maxsize=1)
def _weights(kind, k, n):
    w = operands(kind, 1, n, k)[1]
    return tilery.pack(w) if kind in DENSE else tilery.quantize(w, kind)


def checked(a, b, **options):
    """A call of matmul, once a sample of its result has been checked: a fast wrong answer counts for nothing."""
    left, right = (_values(each) if hasattr(each, "dequantize") else each for each in (a, b))
    rows, columns = (slice(None, None, size // 16 + 1) for size in (len(left), right.shape[1]))
    expected = left[rows].astype(np.float64) @ right[:, columns].astype(np.float64)
    got = tilery.matmul(a, b, **options)[rows, columns].astype(np.float64)
    assert np.abs(got - expected).max() <= 0.03 * np.abs(expected).max()
    return lambda: tilery.matmul(a, b, **options)


def prepared(kind, a, w):
    """Tilery's call with its weights prepared, and their size. "int4a8" rounds A; "mxfp4x2" quantizes it too."""
    format = kind.removesuffix("a8").removesuffix("x2")
    weights = _weights(format, *w.shape)
    left = tilery.quantize(a, format, axis=1) if kind.endswith("x2") else a
    return checked(left, weights, precision="int8" if kind.endswith("a8") else "exact"), weights.nbytes
