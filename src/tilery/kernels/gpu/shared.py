"""One operand's stage in shared memory, swizzled so that neither writing nor reading it meets a bank conflict.

A stage is made of units of up to 16 bytes of one row's K. Units with the same place along K are
neighbours, in the order in which a wave's lanes read them. Lanes that fill a stage run along K or
skip rows, so they would all meet in a few banks; the swizzle XORs the address bits in which they
differ onto the bits that choose the bank. Every step is linear over XOR, so a lane works out its
own part of an address once, and the rest is a constant.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_, xor

from tilery import lang as tl
from tilery.catalog import banks
from tilery.kernels.gpu import words

Swizzle = tuple[tuple[int, int], ...]  # a bit of a unit's number, and the lower bits that it flips
Pattern = Callable[[int], tuple[int, int]]  # from a lane to its row and its unit along K
Phase = tuple[tuple[int, ...], int]  # a basis of the units that one cycle serves, and how many units the banks hold


def _basis(vectors: Sequence[int]) -> list[int]:
    basis: list[int] = []
    for vector in vectors:
        if rest := reduce(lambda left, known: min(left, left ^ known), basis, vector):
            basis.append(rest)
    return basis


def _swizzled(number: tl.Size, swizzle: Swizzle) -> tl.Size:
    return reduce(xor, ((number >> bit & 1) * flips for bit, flips in swizzle if flips), number)


@cache
def _find_swizzle(phases: tuple[Phase, ...]) -> Swizzle:
    """The first swizzle under which the distinct units of each phase lie in distinct banks, if there is one."""
    used = reduce(or_, (vector for basis, _ in phases for vector in basis))
    counts = [count for _, count in phases]
    bits = [bit for bit in range(used.bit_length()) if used >> bit & 1 and 1 << bit >= min(counts)]

    def extend(swizzle: Swizzle) -> Swizzle | None:
        unset = sum(1 << bit for bit in bits[len(swizzle) :])
        for basis, count in phases:
            known = [vector for vector in basis if not vector & unset]
            if len(_basis([_swizzled(vector, swizzle) % count for vector in known])) < len(_basis(known)):
                return None
        if not unset:
            return swizzle
        bit = bits[len(swizzle)]
        tries = (extend((*swizzle, (bit, flips))) for flips in range(min(1 << bit, max(counts))))
        return next((found for found in tries if found is not None), None)

    return extend(()) or ()


class Stage:
    """`rows` of an operand, whose tiles of `tile_rows` take turns at rows in sets of `woven`."""

    def __init__(self, rows: int, tile_rows: int, woven: int, unit: int, write: Pattern, read: Pattern) -> None:
        self.rows, self.tile_rows, self.woven, self.unit = rows, tile_rows, woven, unit
        self._swizzle = _find_swizzle((self._phase(write, reads=False), self._phase(read, reads=True)))
        self._flipped = reduce(or_, (flips for _, flips in self._swizzle), 0)

    def _phase(self, pattern: Pattern, reads: bool) -> Phase:
        """The first pass through the banks. The others differ from it by a constant."""
        (lanes, *_), count = banks.phases(tl.target(), self.unit, reads)
        return tuple(self._plain(*pattern(lane)) for lane in _basis(lanes)), count

    def _plain(self, row: tl.Size, along: tl.Size) -> tl.Size:
        tile, woven = self.tile_rows, self.woven
        return row // woven % tile + row % woven * tile + row // (woven * tile) * (woven * tile) + along * self.rows

    def own(self, row: tl.Tile, along: tl.Tile) -> tl.Tile:
        """A lane's part of its addresses."""
        return _swizzled(self._plain(row, along), self._swizzle) * self.unit

    def at(self, start: tl.Tile, own: tl.Tile, row: int, along: int) -> tl.View:
        """The unit that is `row` and `along` further than a lane's own. They may share no bits with the lane's."""
        fixed = _swizzled(self._plain(row, along), self._swizzle)
        lane = own ^ (fixed & self._flipped) * self.unit
        return words.view(start + lane.to(tl.i64) + (fixed & ~self._flipped) * self.unit, tl.u32, self.unit // 4)
