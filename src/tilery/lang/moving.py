"""Moving elements between layouts and between tensors, and telling where each one is."""

from dataclasses import replace

from tilery.errors import TileryError
from tilery.formats import boolean, f64, i32, i64, u8
from tilery.ir import Type, constant
from tilery.lang.context import builder
from tilery.lang.lanes import barrier
from tilery.lang.memory import lane_starts, load, store
from tilery.lang.reductions import checked_axis
from tilery.lang.spans import as_index, spans
from tilery.lang.tensor import Tensor, buffer
from tilery.lang.tile import Index, Tile, full, scalar
from tilery.lang.tracing import target, wave_id
from tilery.layout import Layout


def indices(like: Tile, axis: int, start: Index = 0) -> Tile:
    """Each element's index along `axis`, counted from `start`, as i32 in the layout of `like`."""
    axis, layout = checked_axis(like, axis), like.layout
    type = Type(i32, layout.size("element"))
    own = Tile(layout, (constant(type, tuple(point[axis] for point in each)) for each in layout.points()))
    return own + scalar(lane_starts(layout)[axis] + as_index(start)).to(i32)


def relayout(tile: Tile, layout: Layout) -> Tile:
    """The same elements in any layout. If some must change lanes they go through scratch memory, between barriers."""
    if tile.shape != layout.shape or tile.layout.offsets("lane") == layout.offsets("lane"):
        return tile.relayout(layout)
    if tile.format is boolean:
        return relayout(tile.to(u8), layout) != 0
    shared = max(tile.layout.size("lane"), layout.size("lane")) > target().wave
    scope, copies = ("workgroup", 1) if shared else ("wave", builder().function.waves)
    between = replace(buffer(tile.format, copies, *tile.shape)[0 if shared else wave_id()], present=True)
    store(between, tile)
    barrier(scope, "scratch")
    moved = load(between, layout)
    barrier(scope, "scratch")  # a loop may come round to the store again
    return moved


def spread(rows: int, columns: int) -> Layout:
    """A layout for elementwise work on a row-major tile: vectors on a CPU, and all the program's lanes on a GPU."""
    if target().is_cpu:
        return Layout.vectors((rows, columns), min(columns & -columns, target().vector_bytes // 4))
    threads = builder().function.threads
    across = min(columns & -columns, threads & -threads)
    down = min(rows & -rows, (threads & -threads) // across)
    lanes = [(across, 1, 1), (down, 0, 1), (threads // (across * down), 0, 0)]
    return Layout.of((down, across), lane=lanes).tiled((rows, columns))


def copy(destination: Tensor, source: Tensor | float) -> None:
    """Fill a matrix from another, converting, or with a number. All lanes share the work; follow it with a barrier."""
    if not (_is_matrix(destination) and (_is_matrix(source) or isinstance(source, int | float))):
        raise TileryError(f"copy takes tensors with two axes, not {destination!r} and {source!r}")
    if not _runs_along(destination, 1) and _runs_along(destination, 0):
        return copy(destination.T, source.T if isinstance(source, Tensor) else source)
    width = target().vector_bytes // 4
    if not target().is_cpu:
        layout = spread(builder().function.threads // 16, 16)
    else:
        transposes = isinstance(source, Tensor) and _runs_along(source, 0) and not _runs_along(source, 1)
        layout = spread(min(width, 8) if transposes else 1, min(width, 8) if transposes else width)
    for i in spans(destination.shape[0], layout.shape[0]):
        for j in spans(destination.shape[1], layout.shape[1]):
            tile = load(source[i, j], layout) if isinstance(source, Tensor) else _filled(layout, source)
            store(destination[i, j], tile.to(destination.format))
    return None


def _is_matrix(given: object) -> bool:
    return isinstance(given, Tensor) and len(given.axes) == 2


def _filled(layout: Layout, number: float) -> Tile:
    return full(layout, number, i64 if isinstance(number, int) else f64)


def _runs_along(tensor: Tensor, axis: int) -> bool:
    stride = tensor.axes[axis].stride
    return isinstance(stride, int) and stride == tensor.format.bytes
