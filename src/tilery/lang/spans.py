"""Spans: runs of indices that start where the running kernel says, and whose size is known while tracing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilery.errors import TileryError
from tilery.ir import Value
from tilery.lang import control
from tilery.lang.context import builder
from tilery.lang.sizes import as_index, positive
from tilery.lang.tile import Index, Tile, ceil_div, maximum, minimum, scalar
from tilery.lang.tracing import program_id


@dataclass(frozen=True, eq=False)
class Span:
    """`size` indices from `start`, of which the first `length` count. Adding and multiplying act on each."""

    start: Index
    size: int
    length: Index
    step: int = 1
    bound: float | None = None  # all of them are known to lie from 0 to below this

    def __add__(self, offset: Index) -> Span:
        return replace(self, start=self.start + as_index(offset), bound=None)

    def __sub__(self, offset: Index) -> Span:
        return replace(self, start=self.start - as_index(offset), bound=None)

    def __mul__(self, factor: int) -> Span:
        factor = positive(factor, "a span's factor")
        return replace(self, start=self.start * factor, step=self.step * factor, bound=self.bound and math.inf)

    __radd__, __rmul__ = __add__, __mul__


def span(start: Index, size: int) -> Span:
    """`size` indices from `start`."""
    start, size = as_index(start), positive(size, "a span's size")
    return Span(start, size, size, bound=start + size if isinstance(start, int) and start >= 0 else None)


def spans(extent: Index, size: int) -> Iterator[Span]:
    """A loop in the kernel over 0 to `extent`, `size` at a time. The last span may be cut short."""
    extent, size = as_index(extent), positive(size, "a span's size")
    if isinstance(extent, int) and extent <= size:
        yield from [Span(0, size, extent, bound=extent)] * (extent > 0)
        return
    for start in control.range(0, extent, size):
        yield _piece(start, size, extent)


def grid(*axes: Index | tuple[Index, int]) -> tuple[Any, ...]:
    """Launch a program for each point of `axes`, the last fastest, and give this program's point.

    An axis is an extent, which gives an index, or an (extent, size) pair, which gives a span.
    """
    function = builder().function
    if function.programs is not None:
        raise TileryError("a kernel has one grid; give all its axes in one call")
    if any(isinstance(axis, tuple) and len(axis) != 2 for axis in axes):
        raise TileryError("each axis of a grid is an extent or an (extent, size) pair")
    pairs = [axis if isinstance(axis, tuple) else (axis, 1) for axis in axes]
    pairs = [(as_index(extent), positive(size, "a span's size")) for extent, size in pairs]
    counts = [maximum(ceil_div(extent, size), 0) for extent, size in pairs]
    if math.prod(each.value.literal or 1 for each in counts) >> 63:  # it would wrap as it is folded
        raise TileryError("this grid has 2^63 programs or more; the most is 2^31")
    function.programs = math.prod(counts, start=scalar(1)).value
    point: list[Index | Span] = []
    rest = program_id()
    for at in reversed(range(len(axes))):
        (extent, size), digit = pairs[at], rest % counts[at] if at else rest
        point.insert(0, _piece(digit * size, size, extent) if isinstance(axes[at], tuple) else digit)
        rest //= counts[at]
    return tuple(point)


def _piece(start: Tile, size: int, extent: Index) -> Span:
    value = scalar(extent).value
    length = size if value.multiple % size == 0 else minimum(extent - start, size)
    return Span(as_index(start), size, as_index(length), bound=_at_most(value))


def _at_most(value: Value) -> float:
    if value.literal is not None:
        return float(value.literal)
    is_minimum = value.source is not None and value.source.name == "min"
    return min(map(_at_most, value.source.operands)) if is_minimum and value.source else math.inf
