"""Moving elements between layouts and between tensors, and telling where each one is."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real

from tilery.errors import TileryError
from tilery.formats import boolean, f64, i32, i64, u8
from tilery.ir import Type, constant
from tilery.lang.context import builder
from tilery.lang.lanes import barrier
from tilery.lang.memory import lane_starts, load, store
from tilery.lang.reductions import checked_axis
from tilery.lang.sizes import as_index
from tilery.lang.spans import Span, spans
from tilery.lang.tensor import Tensor, buffer
from tilery.lang.tile import Index, Tile, scalar
from tilery.lang.tracing import target, wave_id
from tilery.layout import Layout, known_shape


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
    rows, columns = known_shape((rows, columns))
    if target().is_cpu:
        return Layout.vectors((rows, columns), min(columns & -columns, target().vector_bytes // 4))
    threads = builder().function.threads
    across = min(columns & -columns, threads & -threads)
    down = min(rows & -rows, (threads & -threads) // across)
    lanes = [(across, 1, 1), (down, 0, 1), (threads // (across * down), 0, 0)]
    return Layout.of((down, across), lane=lanes).tiled((rows, columns))


def copy(destination: Tensor, source: Tensor | float) -> None:
    """Fill a matrix from another, converting, or with a number. All lanes share the work; follow it with a barrier."""
    if isinstance(source, int | float | Real):
        apply(lambda: scalar(source, i64 if isinstance(source, Integral) else f64), destination)
    else:
        apply(lambda tile: tile, destination, source)


def apply(function: Callable[..., Tile], destination: Tensor, *sources: Tensor) -> None:
    """Fill a matrix with an elementwise function of others, as `copy` does. An axis of fixed size 1 broadcasts."""
    for tensor in (destination, *sources):
        if not isinstance(tensor, Tensor) or len(tensor.axes) != 2:
            raise TileryError(f"copy and apply take tensors with two axes, not {tensor!r}")
    if _runs_down(destination):
        return apply(function, destination.T, *(each.T for each in sources))
    layout = _copying_layout(any(map(_runs_down, sources)))
    for i in spans(destination.shape[0], layout.shape[0]):
        for j in spans(destination.shape[1], layout.shape[1]):
            result = scalar(function(*(_piece(each, (i, j), layout) for each in sources)))
            store(destination[i, j], result.to(destination.format).relayout(layout))
    return None


def _copying_layout(transposes: bool) -> Layout:
    if not target().is_cpu:
        return spread(builder().function.threads // 16, 16)
    width = target().vector_bytes // 4
    return spread(min(width, 8), min(width, 8)) if transposes else spread(1, 2 * width)


def _piece(source: Tensor, at: tuple[Span, Span], layout: Layout) -> Tile:
    key: list[Span | slice] = list(at)
    for axis, (extent, _, window, _) in enumerate(source.axes):
        if isinstance(extent, int) and extent == 1 and window is None:
            key[axis], layout = slice(None), layout.reduced(axis)
    return load(source[tuple(key)], layout)


def _runs_down(tensor: Tensor) -> bool:
    return tensor.is_contiguous(0) and not tensor.is_contiguous(1)
