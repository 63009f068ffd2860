"""Activations for 16-bit results on a GPU, where the tensor cores stand idle for as long as an epilogue takes.

Each is shorter than the one for f32, and has no division. Its error is below 2^-14 of the
result, which is an eighth of f16's own rounding. Results below 2^-119 may become zero.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from tilery import lang as tl

_FARTHEST = 13.0  # where the normal distribution's tail is 2^-127, which `_exp2` takes for zero
_LEAST = -127


@cache
def _fitted(function: Callable[[float], float], start: float, stop: float, degree: int) -> list[float]:
    points = np.polynomial.polyutils.mapdomain(np.polynomial.chebyshev.chebpts1(200), (-1, 1), (start, stop))
    fit = np.polynomial.Chebyshev.fit(points, [*map(function, points.tolist())], degree)
    return [*map(float, fit.convert(kind=np.polynomial.Polynomial).coef)]


def _log_tail(distance: float) -> float:
    return math.log2(math.erfc(distance / math.sqrt(2)) / 2)


def _logistic(power: float) -> float:
    return 1 / (1 + power)


def _exp2(x: tl.Tile) -> tl.Tile:
    return tl.exp2_within(x, _fitted(math.exp2, -0.5, 0.5, 4))


def gelu(x: tl.Tile) -> tl.Tile:
    distance = tl.minimum(abs(x), _FARTHEST)
    tail = _exp2(tl.polynomial(distance, _fitted(_log_tail, 0, _FARTHEST, 10)))
    return tl.fma(-distance, tail, tl.maximum(0, x))


def times_sigmoid(x: tl.Tile, argument: tl.Tile) -> tl.Tile:
    """x sigmoid(argument), where the two have the same sign."""
    power = _exp2(tl.maximum(abs(argument) * -math.log2(math.e), _LEAST))
    tail = power * tl.polynomial(power, _fitted(_logistic, 0, 1, 6))
    return tl.fma(-tl.minimum(abs(x), x.format.max), tail, tl.maximum(0, x))
