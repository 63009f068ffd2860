"""Copying blocks of an operand into the layout that the register tile reads."""

from collections.abc import Callable
from dataclasses import replace

from tilery import lang as tl
from tilery.kernels.cpu.prefetching import LINE
from tilery.kernels.problem import Order

Convert = Callable[[tl.Tile], tl.Tile]
_LINES_AHEAD = 8  # rows of the source: the hardware's prefetcher does not follow a long stride


def stage_left(source: tl.View, order: Order, to: tl.View, extent: tuple[tl.Index, tl.Index], convert: Convert) -> None:
    """Copy rows of A, padded with zeros to `extent`."""
    width, together = _width(source, to), to.blocking[0].size
    side = min(width, 16)
    shapes = {"rows": (together, max(width, to.blocking[1].size)), "columns": (side, max(side, to.blocking[1].size))}
    shape = shapes.get(order, (together, 8))
    _copy(source, order, to, shape, extent, convert)


def stage_right(source: tl.View, order: Order, to: tl.View, depth: tl.Index, convert: Convert) -> None:
    """Copy a block of B into panels or whole vectors, padded with zeros to `depth` rows."""
    group, panel = to.blocking[0].size, to.blocking[1].size
    if is_plain := panel == 1:
        panel = tl.target().vector_bytes // max(to.format.bytes, 4)
    groups = min(max(tl.target().vector_bytes // (group * to.format.bytes), 1), 16, panel)
    shapes = {
        "rows": (group, panel),
        "columns": (groups * group, groups),
        "panels": (max(group, source.blocking[0].size), panel),
    }
    shape = shapes.get(order, (group, min(panel, max(2, 8 // group))))
    _copy(source, order, to, shape, (depth, tl.round_up(source.shape[1], panel)), convert, is_small=is_plain)


def stage_columns(source: tl.View, to: tl.View) -> None:
    """Copy a block that is too narrow for vectors."""
    one = tl.Layout.vectors((1, 1), 1)
    for j in tl.range(source.shape[1]):
        for i in tl.range(source.shape[0]):
            tl.store(to[i:, j:], tl.load(source[i:, j:], one))


def _width(source: tl.View, to: tl.View) -> int:
    return tl.target().vector_bytes // max(source.format.bytes, to.format.bytes)


def _copy(
    source: tl.View,
    order: Order,
    to: tl.View,
    shape: tuple[int, int],
    extent: tuple[tl.Index, tl.Index],
    convert: Convert,
    is_small: bool = False,
) -> None:
    """Fill `extent` of `to`, rounded up to whole tiles of `shape`, following the source's own order.

    If it `is_small`, its edge is much of the work, and tiles that overhang only one way get code of their own.
    """
    if order in ("columns", "panels"):
        source, to, shape, extent = source.T, to.T, shape[::-1], extent[::-1]
    rows, columns = shape
    layout = tl.Layout.vectors(shape, _width(source, to), axis=0 if order == "panels" else 1)

    def move(i: tl.Tile, j: tl.Tile, masked: bool, all_rows: bool = False) -> None:
        part = replace(source[i:, j:], shape=(rows, source.shape[1] - j)) if all_rows else source[i:, j:]
        if order in ("rows", "columns") and not masked:
            for row in range(rows):
                for byte in range(0, columns * source.format.bytes, LINE):
                    tl.prefetch(part.pointer + (row + max(rows, _LINES_AHEAD)) * source.strides[0] + byte, 2)
        tl.store(to[i:, j:], convert(tl.load(part, layout, masked)))

    for i in tl.range(0, extent[0], rows):
        if order == "panels":  # already padded
            for j in tl.range(0, extent[1], columns):
                move(i, j, masked=False)
            continue
        whole = tl.where(i + rows <= source.shape[0], source.shape[1] // columns * columns, 0)
        for j in tl.range(0, whole, columns):
            move(i, j, masked=False)
        if is_small and rows > 1:
            with tl.when(has_edge := (i + rows <= source.shape[0]) & (whole < extent[1])):
                move(i, whole, masked=True, all_rows=True)
            whole = tl.where(has_edge, whole + columns, whole)
        for j in tl.range(whole, extent[1], columns):
            move(i, j, masked=True)
