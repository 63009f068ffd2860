"""Loads and stores of tiles, in the widest pieces that the layout and the view allow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from tilery.errors import TileryError
from tilery.ir import Access, Type, Value
from tilery.lang.context import builder
from tilery.lang.control import Variable, when
from tilery.lang.shuffling import Place, gather
from tilery.lang.tensor import Axis, Tensor
from tilery.lang.tile import SCALAR, Index, Tile, full, scalar, where
from tilery.lang.tracing import lane_id, target
from tilery.lang.view import View
from tilery.layout import Dim, Layout, Point

_ONE = Layout((1,))


class _Address(NamedTuple):
    line: Point  # the coordinates that only the running kernel can turn into bytes, or must test against the shape
    offset: int  # bytes beyond that


def load(view: View | Tensor, layout: Layout = SCALAR, masked: bool = False) -> Tile:
    """The tile at the start of `view`. If `masked`, elements past the view's shape are not read, and are zero.

    A tensor is always guarded so. Unless `masked` says that it is likely to matter, whole tiles take a faster branch.
    """
    if not isinstance(layout, Layout):
        raise TileryError(f"load needs a Layout, such as tl.spread(rows, columns), not {layout!r}")
    if isinstance(view, View):
        return _load(_Access(view, layout, masked))
    if not (_checked(view).axes or layout.shape):
        return load(_as_vector(view), _ONE, masked=True).relabel(SCALAR)
    whole = view.covers(layout.shape)
    if masked or isinstance(whole, bool):
        return _load(_guarded(view, layout, whole is not True))
    tile = Variable(full(layout, 0, view.format))
    for condition, is_ragged in ((whole, False), (~whole, True)):
        with when(condition):
            tile.value = _load(_guarded(view, layout, is_ragged))
    return tile.value


def _load(access: _Access) -> Tile:
    places: dict[_Address, Place] = {}
    for run in access.runs():
        value = builder().value("load", *access.operands(run), detail=access.detail(run))
        places.update((address, (value, at)) for at, address in enumerate(run))
    return Tile(access.layout, gather([[places[address] for address in register] for register in access.registers]))


def load_near(view: View, shared: Tile, own: Tile) -> Tile:
    """A short contiguous vector, moved by two u32 offsets in bytes: one that the wave shares, and this lane's own.

    Their sum must be below `NEAR`. AMD's loads take both as they are, so the address costs no arithmetic.
    """
    (length, *more), strides = view.shape, view.strides
    if more or not isinstance(length, int) or not isinstance(strides[0], int) or strides[0] != view.format.bytes:
        raise TileryError("load_near takes a contiguous view with one axis, of a fixed length")
    access = Access(Type(view.format, length), gcd(view.alignment, length * view.format.bytes))
    value = builder().value("load_near", view.pointer.value, shared.value, own.value, detail=access)
    return Tile(Layout.vectors((length,), length), [value])


def store(view: View | Tensor, tile: Tile, masked: bool = False) -> None:
    """Write `tile` at the start of `view`. If `masked`, or in a tensor, elements past the shape are left out."""
    if not isinstance(tile, Tile):
        raise TileryError(f"store takes a place and then a tile, not {tile!r}")
    if tile.format is not (view if isinstance(view, View) else _checked(view)).format:
        raise TileryError(f"cannot store {tile.format} in a view of {view.format}; convert it with .to()")
    if isinstance(view, View):
        return _store(_Access(view, tile.layout, masked), tile)
    if not view.writable:
        raise TileryError(f"{view.name} is an input; to write it, put it after the -> of the kernel's signature")
    if not (view.axes or tile.shape):
        return store(_as_vector(view), tile.relabel(_ONE), masked=True)
    whole = view.covers(tile.shape)
    branches = [(True, whole is not True)] if masked or isinstance(whole, bool) else [(whole, False), (~whole, True)]
    for condition, is_ragged in branches:
        with when(_is_first_holder(tile.layout) & condition):
            _store(_guarded(view, tile.layout, is_ragged), tile)
    return None


def _store(access: _Access, tile: Tile) -> None:
    places, runs = tile.places(), access.runs()
    values = gather([[places[access.points[address]] for address in run] for run in runs])
    for run, value in zip(runs, values, strict=True):
        builder().effect("store", value, *access.operands(run), detail=access.detail(run))


def _checked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TileryError(f"loads and stores take a tensor or a view first, not {tensor!r}")
    return tensor


def _as_vector(tensor: Tensor) -> Tensor:
    return replace(tensor, axes=(Axis(1, tensor.format.bytes),))


def _guarded(tensor: Tensor, layout: Layout, masked: bool) -> _Access:
    for axis, size in zip(tensor.axes, layout.shape, strict=True):
        if axis.window not in (None, size):
            raise TileryError(f"a {layout.shape} tile does not match a span of {axis.window} in {tensor.name}")
    return _Access(tensor.view, layout, masked, [axis.floor for axis in tensor.axes] if masked else ())


def prefetch(address: Tile, level: int = 1) -> None:
    """Ask for the line at `address` in cache level 1, 2 or 3. Any address is safe."""
    builder().effect("prefetch", address.value, detail=level)


class _Access:
    """Where one lane's elements of a tile are in a view."""

    def __init__(self, view: View, layout: Layout, masked: bool, floors: Sequence[Index | None] = ()) -> None:
        """Along an axis that has a floor, the elements before it are masked too."""
        view.require_within_blocks(layout.checked().shape)
        blocked = any(blocking.size > 1 for blocking in view.blocking)
        if blocked and (masked or layout.along("lane")):
            raise TileryError("a blocked view takes neither masks nor layouts that span lanes")
        starts = lane_starts(layout)
        self.view = view[tuple(slice(start, None) for start in starts)] if layout.along("lane") else view
        self.layout, self.masked = layout, masked
        self.floors = {axis: floor - starts[axis] for axis, floor in enumerate(floors) if floor is not None}
        unit = view.format.bytes
        contiguous = [axis for axis, stride in enumerate(view.strides) if isinstance(stride, int) and stride == unit]
        self.run_axis = contiguous[-1] if contiguous else len(view.shape) - 1
        parts = [[self._part(axis, at) for at in range(extent)] for axis, extent in enumerate(layout.shape)]
        addresses: dict[Point, _Address] = {}
        for point in dict.fromkeys(point for register in layout.points() for point in register):
            lines, offsets = zip(*map(list.__getitem__, parts, point, strict=True), strict=True)
            addresses[point] = _Address(lines, sum(offsets))
        self.registers = [[addresses[point] for point in register] for register in layout.points()]
        self.points = {address: point for point, address in addresses.items()}

    def _part(self, axis: int, at: int) -> tuple[int, int]:
        """One coordinate's share of an address."""
        stride, blocking = self.view.strides[axis], self.view.blocking[axis]
        on_run = axis == self.run_axis and isinstance(stride, int) and stride == self.view.format.bytes
        inside = at % blocking.size
        if isinstance(stride, int) and (on_run or not self.masked):
            return 0, (at - inside) * stride + inside * blocking.stride
        return at - inside, inside * blocking.stride

    def runs(self) -> list[list[_Address]]:
        """Neighbouring addresses that one instruction moves: a register's if it can be, else a vector's worth."""
        if self.run_axis in self.floors:  # a count masks only the end of a run
            return [[address] for address in sorted(self.points)]
        registers = [sorted(register) for register in dict.fromkeys(map(frozenset, self.registers))]
        if all(len(self._split(register, len(register))) == 1 for register in registers):
            return registers
        return self._split(sorted(self.points), target().vector_bytes // self.view.format.bytes)

    def _split(self, addresses: list[_Address], most: int) -> list[list[_Address]]:
        runs: list[list[_Address]] = []
        expected = None
        for address in addresses:
            if address != expected or len(runs[-1]) == most:
                runs.append([])
            runs[-1].append(address)
            expected = _Address(address.line, address.offset + self.view.format.bytes)
        return runs

    def detail(self, run: list[_Address]) -> Access:
        format = self.view.format
        return Access(Type(format, len(run)), gcd(self.view.alignment, len(run) * format.bytes, run[0].offset))

    def operands(self, run: list[_Address]) -> tuple[Value, ...]:
        """The pointer to a run and, if masked, how many of its elements are inside the view."""
        pointer = self.view.pointer
        for axis, at in enumerate(run[0].line):
            if at:
                pointer += self.view.strides[axis] * at
        pointer += run[0].offset
        if not self.masked:
            return (pointer.value,)
        first = self.points[run[0]]
        count = scalar(self.view.shape[self.run_axis] - first[self.run_axis])
        for axis, extent in enumerate(self.view.shape):
            if axis != self.run_axis:
                count = where(extent > first[axis], count, 0)
        for axis, floor in self.floors.items():
            count = where(floor <= first[axis], count, 0)
        known = count.value.literal
        return (pointer.value,) if known is not None and known >= len(run) else (pointer.value, count.value)


def lane_starts(layout: Layout) -> list[Index]:
    """The coordinates of this lane's first element."""
    starts: list[Index] = [0] * len(layout.shape)
    for dim, digit in _lane_digits(layout):
        starts[dim.axis] += digit * dim.stride
    return starts


def _is_first_holder(layout: Layout) -> Tile:
    """Where several lanes hold the same elements, only one may store them."""
    first = scalar(True)
    for dim, digit in _lane_digits(layout):
        first &= bool(dim.stride) or digit == 0
    return first


def _lane_digits(layout: Layout) -> Iterator[tuple[Dim, Tile]]:
    dims = layout.along("lane")
    if not dims:
        return
    if layout.size("lane") not in (target().wave, builder().function.threads):
        raise TileryError(f"this layout spans {layout.size('lane')} lanes, but {target().name} has {target().wave}")
    lane = lane_id()
    for dim in dims:
        yield dim, lane % dim.size
        lane //= dim.size
