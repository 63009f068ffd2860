"""IR values as arrays of (program, lane, element). An axis along which a value is uniform may have length 1."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.formats import Format, boolean, f32, f64, pointer
from tilery.ir import Value
from tilery.ir.folding import elements_of

Lanes = NDArray[Any]


@cache
def dtype_of(format: Format) -> np.dtype[Any]:
    """Narrow floats are kept as their codes, and a tile register as its bytes."""
    if format is boolean:
        return np.dtype(bool)
    if format in (f32, f64):
        return np.dtype(format.dtype)
    return np.dtype(f"{'i' if format.kind == 'signed' or format is pointer else 'u'}{format.bytes}")


@cache
def unsigned(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}")


def uniform(elements: Any, format: Format) -> Lanes:
    return np.array(elements, dtype_of(format)).reshape(1, 1, -1)


def from_constant(value: Value) -> Lanes:
    return uniform(elements_of(value), value.type.format)


def reinterpreted(lanes: Lanes, dtype: Any) -> Lanes:
    return np.ascontiguousarray(lanes).view(dtype)


def first_true(flags: Lanes) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def element_at(lanes: Lanes, *index: int) -> Any:
    """One entry, whichever axes are uniform."""
    return lanes[tuple(at % size for at, size in zip(index, lanes.shape, strict=False))]
