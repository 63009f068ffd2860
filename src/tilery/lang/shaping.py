"""Picking, joining and regrouping the elements that one lane holds."""

from collections.abc import Sequence

from tilery.errors import TileryError
from tilery.formats import Format
from tilery.lang.context import builder
from tilery.lang.reductions import checked_axis
from tilery.lang.shuffling import gather
from tilery.lang.tile import Tile
from tilery.layout import Dim, Layout


def take(tile: Tile, axis: int, indices: Sequence[int], layout: Layout | None = None) -> Tile:
    """The elements at `indices` along `axis`, in `layout`; by default the tile's own."""
    axis, layout = checked_axis(tile, axis), layout or tile.layout
    shape = (*tile.shape[:axis], len(indices), *tile.shape[axis + 1 :])
    if layout.shape != shape or not all(0 <= index < tile.shape[axis] for index in indices):
        raise TileryError(f"cannot take {list(indices)} from axis {axis} of a {tile.shape} tile into {layout.shape}")
    if layout.along("lane") != tile.layout.along("lane") or any(dim.axis == axis for dim in layout.along("lane")):
        raise TileryError("take does not cross lanes")
    places = tile.places()
    wanted = [[places[*at[:axis], indices[at[axis]], *at[axis + 1 :]] for at in each] for each in layout.points()]
    return Tile(layout, gather(wanted))


def concatenate(tiles: Sequence[Tile], axis: int) -> Tile:
    """Tiles of one shape and format, one after another along `axis`."""
    axis, layout = checked_axis(tiles[0], axis), tiles[0].layout
    if any(tile.shape != layout.shape or tile.format is not tiles[0].format for tile in tiles):
        raise TileryError(f"only tiles of one shape and format can be concatenated, not {list(tiles)}")
    shape = (*layout.shape[:axis], layout.shape[axis] * len(tiles), *layout.shape[axis + 1 :])
    return Tile(layout.tiled(shape), (value for tile in tiles for value in tile.relayout(layout).values))


def reinterpret(tile: Tile, format: Format, axis: int) -> Tile:
    """The same bits as wider or narrower elements, which are joined or split along `axis`, low bits first."""
    axis = checked_axis(tile, axis)
    dims, old, new = list(tile.layout.dims), tile.format.bits, format.bits
    first = next((at for at, dim in enumerate(dims) if dim.hardware == "element"), len(dims))
    if new > old:
        size = dims[first].size if first < len(dims) and dims[first][2:] == (axis, 1) else 1
        if size * old % new:
            raise TileryError(f"this tile's vectors do not hold neighbours along axis {axis} that fill a {format}")
        rest = Dim("element", size * old // new, axis, 1)
        del dims[first]
    else:
        rest = Dim("element", old // new, axis, 1)
    dims = [dim._replace(stride=dim.stride * old // new) if dim.axis == axis else dim for dim in dims]
    dims[first:first] = [rest] * (rest.size > 1)
    shape = (*tile.shape[:axis], tile.shape[axis] * old // new, *tile.shape[axis + 1 :])
    return Tile(Layout(shape, tuple(dims)), (builder().value("bitcast", each, detail=format) for each in tile.values))


def lookup(indices: Tile, table: Sequence[int]) -> Tile:
    """table[index % len(table)] for each u8 or u16 element. The table's length is a power of two."""
    return Tile(indices.layout, (builder().value("lookup", each, detail=tuple(table)) for each in indices.values))
