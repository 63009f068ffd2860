"""One lane's registers as plain vectors, and their way to and from memory."""

from collections.abc import Sequence
from functools import cache
from math import gcd

from tilery import lang as tl
from tilery.formats import UNSIGNED, Format

WIDEST = 16  # bytes that one instruction moves for one lane


@cache
def vector(length: int) -> tl.Layout:
    return tl.Layout.vectors((length,), length)


def pick(tiles: Sequence[tl.Tile], indices: Sequence[int]) -> tl.Tile:
    """Some elements of equal vectors that are laid end to end."""
    return tl.take(tl.concatenate(tiles, 0), 0, indices, vector(len(indices)))


def join(tiles: Sequence[tl.Tile]) -> tl.Tile:
    return pick(tiles, range(len(tiles) * tiles[0].shape[0]))


def cut(tile: tl.Tile, length: int) -> list[tl.Tile]:
    return [pick([tile], range(at, at + length)) for at in range(0, tile.shape[0], length)]


def recast(tile: tl.Tile, format: Format) -> tl.Tile:
    """A vector's bits, as another format."""
    return tl.reinterpret(tile, format, 0)


def in_words(tile: tl.Tile) -> tl.Tile:
    """LLVM gives each narrow element that outlives a loop's round a register of its own, so bits travel in words."""
    return recast(tile, UNSIGNED[gcd(32, tile.shape[0] * tile.format.bits)])


def as_index(number: tl.Index) -> tl.Index:
    return number if isinstance(number, int) else number.to(tl.i64)


def view(pointer: tl.Tile, format: Format, length: int, alignment: int = WIDEST) -> tl.View:
    return tl.View(pointer, format, (length,), (format.bytes,), alignment=alignment)


class Reader:
    """Loads from global memory at offsets that are in `span` bytes of `pointer`, or before it if `span` is None."""

    def __init__(self, pointer: tl.Tile, alignment: int, span: int | None) -> None:
        self.pointer, self.alignment = pointer, alignment
        self.is_near = span is not None and span < tl.NEAR
        self.format = tl.u32 if self.is_near else tl.i64

    def offset(self, index: tl.Index, stride: int) -> tl.Tile:
        return tl.scalar(index, self.format).to(self.format) * stride

    def load(self, shared: tl.Tile, own: tl.Tile, size: int) -> tl.Tile:
        """`size` bytes, at the sum of an offset that the wave shares and this lane's own."""
        alignment = gcd(self.alignment, size)
        format = UNSIGNED[8 * min(alignment, 4)]
        length = size // format.bytes
        if self.is_near and alignment >= min(size, 4):
            return tl.load_near(view(self.pointer, format, length, alignment), shared, own)
        address = self.pointer + as_index(shared) + as_index(own)
        return in_words(tl.load(view(address, format, length, alignment), vector(length)))
