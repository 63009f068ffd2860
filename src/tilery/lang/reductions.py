"""Reductions along an axis of a tile, through registers, vector elements and lanes alike."""

from collections.abc import Callable
from math import prod

from tilery.errors import TileryError
from tilery.lang.lanes import exchange
from tilery.lang.shuffling import gather
from tilery.lang.tile import Tile, maximum, minimum
from tilery.lang.tracing import lane_id, target
from tilery.layout import Dim, Layout, known_axis, shifted

Combine = Callable[[Tile, Tile], Tile]


def reduce(tile: Tile, axis: int, combine: Combine) -> Tile:
    """Combine the elements along `axis`, in no promised order. It keeps length 1, so the result broadcasts back."""
    axis = checked_axis(tile, axis)
    for hardware in ("register", "element"):
        while dims := [dim for dim in tile.layout.along(hardware) if dim.axis == axis and dim.stride]:
            tile = _fold(tile, sorted(dims, key=lambda dim: dim.stride)[-1], combine)
    lanes = tile.layout.along("lane")
    for at, dim in enumerate(lanes):
        if dim.axis == axis and dim.stride:
            tile = _fold_lanes(tile, prod(each.size for each in lanes[:at]), dim.size, combine)
    return Tile(tile.layout.reduced(axis), tile.values)


def checked_axis(tile: Tile, axis: int) -> int:
    if not isinstance(tile, Tile):
        raise TileryError(f"a tile is needed here, not {tile!r}; load it first")
    return known_axis(tile.shape, axis)


def _fold(tile: Tile, dim: Dim, combine: Combine) -> Tile:
    """Combine the halves of one dimension within each lane, or all its parts if their number is odd."""
    count = dim.size if dim.size % 2 else 2
    rest = dim._replace(size=dim.size // count)
    dims = (rest if each == dim else each for each in tile.layout.dims)
    layout, places = Layout(tile.shape, tuple(each for each in dims if each.size > 1)), tile.places()

    def part(index: int) -> Tile:
        offset = tuple(index * rest.size * dim.stride * (axis == dim.axis) for axis in range(len(tile.shape)))
        return Tile(layout, gather([[places[shifted(point, offset)] for point in each] for each in layout.points()]))

    total = part(0)
    for index in range(1, count):
        total = combine(total, part(index))
    return total


def _fold_lanes(tile: Tile, distance: int, count: int, combine: Combine) -> Tile:
    if distance * count > target().wave or (distance * count).bit_count() != 1:
        raise TileryError("a reduction stays within one wave; combine the waves' results through a buffer")
    for bit in range(count.bit_length() - 1):
        tile = combine(tile, exchange(tile, lane_id() ^ (distance << bit)))
    return tile


def max(tile: Tile, axis: int) -> Tile:
    """The largest along `axis`, which keeps length 1."""
    return reduce(tile, axis, maximum)


def min(tile: Tile, axis: int) -> Tile:
    """The smallest along `axis`, which keeps length 1."""
    return reduce(tile, axis, minimum)
