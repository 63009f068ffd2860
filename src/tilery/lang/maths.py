"""Elementary functions of f32 and f64 tiles, as polynomials: LLVM's own would call libm for each element."""

import math
from collections.abc import Sequence
from functools import cache

from tilery.errors import TileryError
from tilery.formats import SIGNED, Format, f32, f64
from tilery.lang.tile import Tile, fma, maximum, minimum, where

_LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
_LN2_LOW = 1.4286068203094173e-06
_EXP_DEGREE = {f32: 7, f64: 13}
_TAIL_DEGREE = {f32: 9, f64: 22}
_TAIL_SCALE = 0.25


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Horner's rule, with the constant term first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = fma(total, x, coefficient)
    return total


def _reach(format: Format) -> float:
    """Beyond this distance from zero, exp is zero or infinite."""
    return (format.bias + format.mantissa + 1) * math.log(2)


def exp(x: Tile) -> Tile:
    format = x.format
    if format not in _EXP_DEGREE:
        raise TileryError(f"this function needs f32 or f64, not {format}")
    x = minimum(_reach(format), maximum(-_reach(format), x))
    # x = n ln 2 + rest. Adding `shift` rounds to an integer, and leaves it in the low bits.
    shift = 1.5 * 2.0**format.mantissa
    shifted = fma(x, 1 / math.log(2), shift)
    n = shifted - shift
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(_EXP_DEGREE[format] + 1)])
    # 2^n as two factors, since it may itself be out of range. The shift's own bits fall off the top.
    whole = shifted.bitcast(SIGNED[format.bits])
    for half in (whole >> 1, whole - (whole >> 1)):
        result *= ((half + format.bias) << format.mantissa).bitcast(format)
    return result


def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + exp(-x))


def normal_cdf(x: Tile) -> Tile:
    """The standard normal distribution function, accurate in its lower tail too."""
    density = exp(x * x * -0.5)
    t = 1 / fma(abs(x), _TAIL_SCALE, 1)
    tail = density * t * _polynomial(fma(t, 2, -1), _tail_coefficients(x.format))
    return where(x < 0, tail, 1 - tail)


@cache
def _tail_coefficients(format: Format) -> list[float]:
    """The tail beyond |x|, divided by t exp(-x^2 / 2), is smooth in t. Fit it at Chebyshev's points."""
    from numpy.polynomial import chebyshev

    def smooth(point: float) -> float:
        t = (point + 1) / 2
        return _scaled_erfc((1 / t - 1) / _TAIL_SCALE / math.sqrt(2)) / (2 * t)

    points = chebyshev.chebpts1(100)
    fit = chebyshev.chebfit(points, [*map(smooth, points)], _TAIL_DEGREE[format])
    return [*map(float, chebyshev.cheb2poly(fit))]


def _scaled_erfc(z: float) -> float:
    """erfc(z) exp(z^2). Far out, where the factors lose accuracy, by Laplace's continued fraction."""
    if z < 2:
        return math.erfc(z) * math.exp(z * z)
    fraction = z
    for depth in range(200, 0, -1):
        fraction = z + depth / 2 / fraction
    return 1 / (fraction * math.sqrt(math.pi))
