"""Views: where in memory the elements of a tensor are."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilery.errors import TileryError
from tilery.formats import Format
from tilery.lang.tile import Index, Tile, minimum, scalar


class Blocking(NamedTuple):
    """An axis cut into blocks of `size` elements, which within a block lie `stride` bytes apart."""

    size: int = 1
    stride: int = 0


@dataclass(frozen=True, eq=False)
class View:
    """A tensor in memory. Strides count bytes, and those given as ints let loads and stores be vectors.

    Along a blocked axis, element i is at `(i - i % size) * stride + i % size * blocking.stride`.
    Packed panels are such views, so packing is only a copy.
    """

    pointer: Tile
    format: Format
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    blocking: tuple[Blocking, ...] = ()
    # For each axis, a number that divides the distance from the start of its block; 0 at the start.
    phases: tuple[int, ...] = ()
    # A promise, kept through slices: each vector moved starts at a multiple of this many bytes, or of its own size
    # if that is less. A GPU needs it for wide loads and stores. The emulator checks it.
    alignment: int = 1

    def __post_init__(self) -> None:
        rank = len(self.shape)
        object.__setattr__(self, "blocking", self.blocking or (Blocking(),) * rank)
        object.__setattr__(self, "phases", self.phases or (0,) * rank)
        if self.alignment not in (1, 2, 4, 8, 16, 32, 64, 128):
            raise TileryError(f"a view's alignment is a power of two up to 128 bytes, not {self.alignment!r}")
        if not rank == len(self.strides) == len(self.blocking):
            raise TileryError(f"a view with {rank} axes needs a stride, and any blocking, for each")

    @property
    def T(self) -> View:
        reversed_parts = self.shape[::-1], self.strides[::-1], self.blocking[::-1], self.phases[::-1]
        return View(self.pointer, self.format, *reversed_parts, self.alignment)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> View:
        """The part from `start`, which is not checked, to `stop`, which is clipped to the shape."""
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) > len(self.shape) or not all(isinstance(part, slice) and part.step is None for part in parts):
            raise TileryError(f"index a view with up to {len(self.shape)} slices that have no step")
        pointer, shape, phases = self.pointer, list(self.shape), list(self.phases)
        for axis, part in enumerate(parts):
            if part.stop is not None:
                shape[axis] = minimum(shape[axis], part.stop)
            if part.start is None or scalar(part.start).value.literal == 0:
                continue
            start, size = scalar(part.start), self.blocking[axis].size
            if phases[axis]:
                raise TileryError("a view that starts inside a block cannot be sliced again on that axis")
            phases[axis] = start.value.multiple if start.value.multiple % size else 0
            pointer += self.distance(axis, start)
            shape[axis] -= part.start
        return replace(self, pointer=pointer, shape=tuple(shape), phases=tuple(phases))

    def distance(self, axis: int, index: Index) -> Index:
        """Bytes from element 0 of `axis` to element `index`."""
        size, stride = self.blocking[axis]
        if size == 1:
            return index * self.strides[axis]
        inside = index % size
        return (index - inside) * self.strides[axis] + inside * stride

    def require_within_blocks(self, shape: tuple[int, ...]) -> None:
        """Refuse a tile that might start inside one block and end in the next."""
        if len(shape) != len(self.shape):
            raise TileryError(f"a {shape} tile does not fit a view with {len(self.shape)} axes")
        for extent, phase, blocking in zip(shape, self.phases, self.blocking, strict=True):
            if phase and (phase % extent or blocking.size % extent):
                raise TileryError(f"a {shape} tile here could straddle blocks of {blocking.size}; align its start")
