"""Elementary functions of f32 and f64 tiles, as polynomials: LLVM's own would call libm for each element."""

import math
from collections.abc import Sequence
from functools import cache

from tilery.errors import TileryError
from tilery.formats import SIGNED, Format, f32, f64, i32
from tilery.lang.tile import Tile, fma, maximum, minimum, scalar, where

_LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
_LN2_LOW = 1.4286068203094173e-06
_EXP_DEGREE = {f32: 7, f64: 13}
_LOG_TERMS = {f32: 5, f64: 11}
_TAIL_DEGREE = {f32: 9, f64: 22}
_TAIL_SCALE = 0.25


def polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Horner's rule, with the constant term first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = fma(total, x, coefficient)
    return total


def _reach(format: Format) -> float:
    """Beyond this distance from zero, exp is zero or infinite."""
    return (format.bias + format.mantissa + 1) * math.log(2)


def _real(x: Tile) -> Format:
    if not isinstance(x, Tile) or x.format not in _EXP_DEGREE:
        raise TileryError(f"this function needs f32 or f64, not {x.format if isinstance(x, Tile) else repr(x)}")
    return x.format


def exp(x: Tile) -> Tile:
    format = _real(x)
    x = minimum(_reach(format), maximum(-_reach(format), x))
    # x = n ln 2 + rest. Adding `shift` rounds to an integer, and leaves it in the low bits.
    shift = 1.5 * 2.0**format.mantissa
    shifted = fma(x, 1 / math.log(2), shift)
    n = shifted - shift
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    result = polynomial(rest, [1 / math.factorial(power) for power in range(_EXP_DEGREE[format] + 1)])
    # 2^n as two factors, since it may itself be out of range. The shift's own bits fall off the top.
    whole = shifted.bitcast(SIGNED[format.bits])
    for half in (whole >> 1, whole - (whole >> 1)):
        result *= ((half + format.bias) << format.mantissa).bitcast(format)
    return result


def exp2(x: Tile) -> Tile:
    """2^x. It is quicker than `exp`, because it gives zero below 2^-126.5 and infinity from 2^127.5 (in f32)."""
    format = _real(x)
    terms = [math.log(2) ** power / math.factorial(power) for power in range(_EXP_DEGREE[format] + 1)]
    return exp2_within(minimum(format.bias + 1, maximum(-format.bias, x)), terms)


def exp2_within(x: Tile, terms: Sequence[float]) -> Tile:
    """2^x for x within the exponents' range, from a polynomial that gives it between -1/2 and 1/2."""
    format = _real(x)
    # The shift rounds to an integer, and leaves it in the low bits with the exponent's bias added.
    shift = 1.5 * 2.0**format.mantissa + format.bias
    shifted = x + shift
    rest = polynomial(x - (shifted - shift), terms)
    return rest * (shifted.bitcast(SIGNED[format.bits]) << format.mantissa).bitcast(format)


def log(x: Tile) -> Tile:
    format = _real(x)
    whole, tiny = SIGNED[format.bits], x < 2.0 ** (1 - format.bias)
    bits = where(tiny, x * 2.0**format.mantissa, x).bitcast(whole)
    # x = 2^n m, with m between the roots of a half and of two. Then log m = 2 atanh(s) for a small s.
    n = bits - scalar(math.sqrt(0.5), format).bitcast(whole) >> format.mantissa
    m = (bits - (n << format.mantissa)).bitcast(format)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / (2 * power + 1) for power in range(_LOG_TERMS[format])])
    power = where(tiny, n - format.mantissa, n).to(i32).to(format)
    result = fma(power, _LN2_HIGH, fma(power, _LN2_LOW, series))
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def tanh(x: Tile) -> Tile:
    # Near zero, exp(2x) - 1 would cancel, so its series is summed instead.
    twice = 2 * minimum(20, abs(x))
    series = twice * polynomial(twice, [1 / math.factorial(power + 1) for power in range(_EXP_DEGREE[_real(x)] + 1)])
    grown = where(twice < 0.5, series, exp(twice) - 1)
    return where(x == 0, x, where(x < 0, -grown, grown) / (grown + 2))


def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + exp(-x))


def normal_cdf(x: Tile) -> Tile:
    """The standard normal distribution function, accurate in its lower tail too."""
    density = exp(x * x * -0.5)
    t = 1 / fma(abs(x), _TAIL_SCALE, 1)
    tail = density * t * polynomial(fma(t, 2, -1), _tail_coefficients(x.format))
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
