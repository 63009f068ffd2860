"""Tensors: views that know their edges. Whatever lies beyond one loads as zero, and is never stored."""

from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any, NamedTuple, NoReturn

from tilery.errors import TileryError
from tilery.formats import Format
from tilery.lang.sizes import as_index, positive
from tilery.lang.spans import Span
from tilery.lang.tile import Index, Tile, ceil_div, maximum, minimum, scalar, where
from tilery.lang.tracing import scratch
from tilery.lang.view import View


class Axis(NamedTuple):
    extent: Index  # elements from here on are outside
    stride: Index  # in bytes
    window: int | None = None  # the size of the tile that was asked for
    floor: Index | None = None  # elements before this one are outside too

    def through(self, span: Span) -> Axis:
        def until(edge: Index) -> Index:
            return ceil_div(edge - span.start, span.step)

        inside = isinstance(self.extent, int) and span.bound is not None and span.bound <= self.extent
        if self.floor is None and span.bound is not None:
            extent, floor = span.length if inside else minimum(until(self.extent), span.length), None
        else:
            # The start may be any i64. With 0 <= floor <= extent, no sum that wraps can lift a guard.
            extent = span.length if inside else minimum(maximum(until(maximum(self.extent, 0)), 0), span.length)
            floor = as_index(minimum(maximum(until(0 if self.floor is None else self.floor), 0), extent))
        return Axis(as_index(extent), self.stride * span.step, span.size or None, floor)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A kernel's array, a buffer, or part of either. Index it with ints, scalars, spans and slices."""

    pointer: Tile
    format: Format
    axes: tuple[Axis, ...]
    name: str = "a tensor"
    writable: bool = True
    present: Tile | bool = True  # false once an index has missed its axis

    @property
    def shape(self) -> tuple[Any, ...]:
        """How far each axis reaches before the edge: an int if that is known while tracing, else a scalar."""
        return tuple(axis.extent for axis in self.axes)

    @property
    def window(self) -> tuple[int, ...]:
        """The shape of the tile that this part stands for, edge or no edge."""
        return tuple(map(self.size, range(len(self.axes))))

    def size(self, axis: int) -> int:
        extent, _, window, _ = self.axes[axis]
        if window is None and not isinstance(extent, int):
            raise TileryError(f"axis {axis} of {self.name} has a run-time size here; index it with a span")
        return window or positive(extent, f"the size of axis {axis} of {self.name}")

    def is_contiguous(self, axis: int) -> bool:
        stride = self.axes[axis].stride
        return isinstance(stride, int) and stride == self.format.bytes

    @property
    def T(self) -> Tensor:
        return replace(self, axes=self.axes[::-1])

    @property
    def view(self) -> View:
        """The same memory with no guards."""
        shape = [where(self.present, self.axes[0].extent, 0)] if isinstance(self.present, Tile) else []
        return View(self.pointer, self.format, (*shape, *self.shape[len(shape) :]), tuple(a.stride for a in self.axes))

    def covers(self, shape: tuple[Index | None, ...]) -> Tile | bool:
        """Whether a tile of this shape lies wholly inside. Along an axis given as None, only its start is tested."""
        if len(shape) != len(self.axes):
            raise TileryError(
                f"a {shape} tile does not fit {self.name}, which has {len(self.axes)} axes here; index it further, "
                "or use a layout with as many, from tl.spread(rows, columns) or tl.Layout.vectors(shape, width)"
            )
        inside = scalar(self.present)
        for axis, size in zip(self.axes, shape, strict=True):
            inside &= scalar(size is None or axis.extent >= size) & (axis.floor is None or axis.floor <= 0)
        return inside if inside.value.literal is None else bool(inside.value.literal)

    def __getitem__(self, key: Any) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) > len(self.axes):
            raise TileryError(f"{self.name} has {len(self.axes)} axes here, but was given {len(parts)} indices")
        pointer, present, axes = self.pointer, self.present, []
        for axis, part in zip(self.axes, parts, strict=False):
            if isinstance(part, slice) and part.start is part.stop is part.step is None:
                axes.append(axis)
            elif isinstance(part, Span | slice):
                span = part if isinstance(part, Span) else self._sliced(axis, part)
                pointer += span.start * axis.stride
                axes.append(axis.through(span))
            else:
                index = self._index(part)
                pointer += index * axis.stride
                inside = scalar(present) & (index < axis.extent) & (index >= 0)
                inside &= axis.floor is None or index >= axis.floor
                present = True if inside.value.literal else inside
        return replace(self, pointer=pointer, present=present, axes=(*axes, *self.axes[len(parts) :]))

    def __iter__(self) -> NoReturn:
        """Python would otherwise index it until it met an IndexError, which no guarded index raises."""
        raise TileryError(
            f"{self.name} cannot be iterated or unpacked; loop over its .shape with tl.range, and index it"
        )

    def _index(self, given: Any) -> Index:
        index = as_index(given)
        if isinstance(index, int) and index < 0:
            raise TileryError(f"indices of {self.name} do not count from the end; subtract {-index} from its shape")
        return index

    def _sliced(self, axis: Axis, part: slice) -> Span:
        start = 0 if part.start is None else self._index(part.start)
        stop = axis.extent if part.stop is None else self._index(part.stop)
        step = 1 if part.step is None else positive(part.step, "a slice's step")
        length = as_index(maximum(ceil_div(maximum(stop, start) - start, step), 0))
        bound = (stop if isinstance(stop, int) else inf) if isinstance(start, int) else None
        return Span(start, length if isinstance(length, int) else 0, length, step, bound)

    def __repr__(self) -> str:
        return f"Tensor({self.name}, {self.format}, {len(self.axes)} axes)"


def buffer(format: Format, *shape: int) -> Tensor:
    """A row-major tensor in this program's scratch memory, which is shared memory on a GPU. It starts unwritten."""
    if not isinstance(format, Format) or format.bits % 8:
        raise TileryError(f"a buffer holds a format of whole bytes, such as tl.f32, not {format!r}")
    sizes = [positive(size, "a buffer's size") for size in shape]
    axes = tuple(Axis(size, prod(sizes[at + 1 :]) * format.bytes) for at, size in enumerate(sizes))
    return Tensor(scratch(prod(sizes) * format.bytes), format, axes, "a buffer")
