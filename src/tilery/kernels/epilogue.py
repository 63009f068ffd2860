"""What happens to finished sums before they are stored. These are tile-to-tile functions, the same on every target."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tilery import lang as tl
from tilery.errors import TileryError
from tilery.formats import Format, f32, f64
from tilery.kernels import short_activations as short

Function = Callable[[tl.Tile], tl.Tile]


@dataclass(frozen=True)
class Activation:
    name: str  # identifies what it computes: kernels are cached by it
    function: Function = field(compare=False, repr=False)
    short: Function | None = field(default=None, compare=False, repr=False)  # for 16-bit results on a GPU


def _relu(x: tl.Tile) -> tl.Tile:
    return tl.maximum(0, x)  # in this order a NaN passes through


def _gated(x: tl.Tile, gate: tl.Tile) -> tl.Tile:
    # Minus infinity times a gate of zero would be NaN; the limit is zero.
    return tl.maximum(x.format.min, x) * gate


def _gelu(x: tl.Tile) -> tl.Tile:
    return _gated(x, tl.normal_cdf(x))


def _by_sigmoid(name: str, argument: Function) -> Activation:
    return Activation(name, lambda x: _gated(x, tl.sigmoid(argument(x))), lambda x: short.times_sigmoid(x, argument(x)))


def _tanh_argument(x: tl.Tile) -> tl.Tile:
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh y) / 2 is sigmoid(2y)
    return x * tl.fma(x * x, 0.044715 * scale, scale)


ACTIVATIONS = {
    each.name: each
    for each in (
        Activation("relu", _relu),
        Activation("gelu", _gelu, short.gelu),
        _by_sigmoid("gelu_tanh", _tanh_argument),
        _by_sigmoid("silu", lambda x: x),
    )
}


def is_long(activation: Activation | None) -> bool:
    """Whether it may take many operations."""
    return activation is not None and activation.name != "relu"


def working_format(sums: Format, bias: Format | None, out: Format) -> Format:
    """The format in which bias and activation are applied."""
    if not out.is_float:
        return out
    return f64 if f64 in (sums, out) or (bias and not f32.holds(bias)) else f32


def finish(sums: tl.Tile, bias: tl.Tile | None, activation: Activation | None, out: Format) -> tl.Tile:
    if bias is not None or activation:
        sums = sums.to(working_format(sums.format, None if bias is None else bias.format, out))
    if bias is not None:
        sums += bias.to(sums.format)
    if activation:
        is_short = out.bits == 16 and sums.format is f32 and not tl.target().is_cpu
        result = ((is_short and activation.short) or activation.function)(sums)
        if not isinstance(result, tl.Tile) or result.shape != sums.shape:
            raise TileryError(f"an activation must return a tile of the shape it was given, not {result!r}")
        sums = result
    return sums.to(out)
