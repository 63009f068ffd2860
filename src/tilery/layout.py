"""Which lane, register and vector element holds which element of a tile.

A layout is a flat list of dimensions. Each takes one digit of a hardware index and adds
`digit * stride` to one tensor coordinate. The dimensions of a hardware axis are listed
fastest first, and a stride of 0 replicates. The hardware axes are:

    lane      a thread of a GPU wave; a CPU has one
    register  one of the IR values that make up the tile
    element   a position within that value's vector

The 16x8 accumulator of NVIDIA's mma.sync, for example:

    Layout.of((16, 8), lane=[(4, 1, 2), (8, 0, 1)], element=[(2, 1, 1), (2, 0, 8)])

    lane 5 = digits (1, 1) -> row 1, column 2;  its element 3 = digits (1, 1) -> 8 rows and 1 column further
"""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from operator import index, mod
from typing import Literal, NamedTuple

from tilery.errors import TileryError

Hardware = Literal["lane", "register", "element"]
Point = tuple[int, ...]
Digits = Iterable[tuple[int, int, int]]

MOST_ELEMENTS = 1 << 15  # that one lane holds of a tile
MOST_LANES = 1024


class Dim(NamedTuple):
    hardware: Hardware
    size: int
    axis: int
    stride: int


class Layout(NamedTuple):
    shape: Point
    dims: tuple[Dim, ...] = ()

    @staticmethod
    def of(shape: Point, lane: Digits = (), register: Digits = (), element: Digits = ()) -> Layout:
        """A layout from the (size, tensor axis, stride) digits of each hardware axis."""
        axes: dict[Hardware, Digits] = {"lane": lane, "register": register, "element": element}
        dims = (Dim(name, *map(index, digit)) for name, digits in axes.items() for digit in digits)
        return Layout(known_shape(shape), tuple(dim for dim in dims if dim.size > 1)).checked()

    @staticmethod
    def vectors(shape: Point, width: int, axis: int = -1) -> Layout:
        """A CPU tile whose registers each hold up to `width` neighbours along `axis`."""
        shape = known_shape(shape)
        axis = known_axis(shape, axis)
        width = min(*known_shape((width,)), shape[axis])
        one = tuple(width if each == axis else 1 for each in range(len(shape)))
        return Layout.of(one, element=[(width, axis, 1)]).tiled(shape)

    def checked(self) -> Layout:
        """This layout, if it holds each element of its shape and is not too large to trace."""
        _check(self)
        return self

    def along(self, hardware: Hardware) -> tuple[Dim, ...]:
        return tuple(dim for dim in self.dims if dim.hardware == hardware)

    def size(self, hardware: Hardware) -> int:
        return prod(dim.size for dim in self.dims if dim.hardware == hardware)

    def offsets(self, hardware: Hardware) -> tuple[Point, ...]:
        """What each index of a hardware axis adds to the tensor coordinates."""
        return _offsets(self.along(hardware), len(self.shape))

    def points(self) -> tuple[tuple[Point, ...], ...]:
        """For each register of lane 0, the coordinates of its elements."""
        return _points(self)

    def tiled(self, shape: Point) -> Layout:
        """This layout repeated in further registers, last axis fastest, until it covers `shape`."""
        shape = known_shape(shape)
        if len(shape) != len(self.shape) or any(map(mod, shape, self.shape, strict=True)):
            raise TileryError(f"a {shape} tile is not a whole number of {self.shape} pieces")
        more = [Dim("register", shape[axis] // part, axis, part) for axis, part in enumerate(self.shape)]
        return Layout(shape, self.dims + tuple(dim for dim in reversed(more) if dim.size > 1)).checked()

    def reduced(self, axis: int) -> Layout:
        """The layout of a reduction along `axis`, which keeps length 1. The lanes that shared it now hold copies."""
        axis = known_axis(self.shape, axis)
        kept = (dim for dim in self.dims if dim.axis != axis or dim.hardware == "lane" or not dim.stride)
        dims = tuple(dim._replace(stride=0) if dim.axis == axis else dim for dim in kept)
        return Layout((*self.shape[:axis], 1, *self.shape[axis + 1 :]), dims)

    def transposed(self) -> Layout:
        """The layout of the tile with its axes reversed. No element moves."""
        last = len(self.shape) - 1
        return Layout(self.shape[::-1], tuple(dim._replace(axis=last - dim.axis) for dim in self.dims))


def known_shape(shape: Iterable[int]) -> Point:
    try:
        sizes = tuple(map(index, shape))
    except TypeError:
        raise TileryError(
            f"a tile's sizes must be ints that are known while tracing, not {shape!r}; "
            "name those axes in capitals, or take the tensor a span at a time"
        ) from None
    if min(sizes, default=1) < 1:
        raise TileryError(f"a tile's sizes must be positive, not {sizes}")
    return sizes


def known_axis(shape: Point, axis: int) -> int:
    """An axis of `shape`, which may have been counted from the end."""
    if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        raise TileryError(f"a {shape} tile has no axis {axis!r}")
    return axis % len(shape)


@lru_cache(maxsize=1024)
def _check(layout: Layout) -> None:
    shape, dims = known_shape(layout.shape), layout.dims
    if any(dim.size < 1 or not 0 <= dim.axis < len(shape) for dim in dims):
        raise TileryError(f"each digit of a {shape} layout needs a positive size, and an axis below {len(shape)}")
    for axis, extent in enumerate(shape):
        covered = 1
        for stride, size in sorted((dim.stride, dim.size) for dim in dims if dim.axis == axis and dim.stride):
            covered = covered * size if stride == covered else 0
        if covered != extent:
            raise TileryError(
                f"the digits of a {shape} layout must cover axis {axis} exactly once, "
                "as those from tl.spread and Layout.vectors do"
            )
    if layout.size("register") * layout.size("element") > MOST_ELEMENTS or layout.size("lane") > MOST_LANES:
        raise TileryError(
            f"a {shape} tile is too large: up to {MOST_LANES} lanes hold up to {MOST_ELEMENTS} elements each; "
            "take smaller tiles in a loop, with tl.spans"
        )


def shifted(point: Point, by: Point) -> Point:
    return tuple(map(int.__add__, point, by, strict=True))


@lru_cache(maxsize=1024)
def _offsets(dims: tuple[Dim, ...], rank: int) -> tuple[Point, ...]:
    points: list[Point] = [(0,) * rank]
    for _, size, axis, stride in dims:
        points = [(*p[:axis], p[axis] + digit * stride, *p[axis + 1 :]) for digit in range(size) for p in points]
    return tuple(points)


@lru_cache(maxsize=1024)
def _points(layout: Layout) -> tuple[tuple[Point, ...], ...]:
    inside = layout.offsets("element")
    return tuple(tuple(shifted(first, offset) for offset in inside) for first in layout.offsets("register"))
