"""AMX's innermost loop: up to four tiles of sums that stay in their registers along one block of K."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from tilery import lang as tl
from tilery.catalog import Instruction
from tilery.catalog.operands import TILE_ROW_BYTES, TILE_ROWS
from tilery.kernels.cpu.recipe import Sums


def accumulate(
    instruction: Instruction,
    a: tl.View,
    b: tl.View,
    depth: tl.Index,
    shape: tuple[int, int],
    sums: Sums,
    pieces: Sequence[int] = (0,),
    each_round: Callable[[], None] = lambda: None,
) -> None:
    """Add the top-left `shape` of a @ b to `sums`, where B is in panels, and both are padded with zeros along K.

    If B is the sum of several matrices, `pieces` has their distances from it in bytes.
    """
    rows, columns = (range(0, size, TILE_ROWS) for size in shape)
    totals = {at: tl.Variable(tl.tile_zero(instruction.c.format)) for at in product(rows, columns)}
    with tl.when(sums.has_earlier):
        for at, total in totals.items():
            total.value = tl.tile_load(_rows(sums.earlier, *at))
    # Two pointers are all that the loop counts with, since LLVM spends general registers on the tiles' shapes.
    a_at, b_at = tl.Variable(a.pointer), tl.Variable(b.pointer)
    end = a.pointer + a.distance(1, tl.round_up(depth, instruction.k))
    for _ in tl.while_(lambda: a_at.value != end):
        # All of a 2x2 step's tiles are loaded first. Tiles are not renamed, so a load into a register that an
        # earlier product still reads would wait for it.
        left = {i: tl.tile_load(_rows(replace(a, pointer=a_at.value), i, 0)) for i in rows}
        for offset, first in product(pieces, range(0, len(columns), 2)):
            # B is read once for each strip, and must not push A out of the L1 cache.
            piece = replace(b, pointer=b_at.value + offset)
            right = {j: tl.tile_load(_groups(piece, j), streaming=True) for j in columns[first : first + 2]}
            for i, j in product(left, right):
                totals[i, j].value = tl.issue(instruction, left[i], right[j], totals[i, j].value)
        each_round()
        a_at.value += a.distance(1, instruction.k)
        b_at.value += b.distance(0, instruction.k)
    for at, total in totals.items():
        tl.tile_store(_rows(sums.to, *at), total.value)


def _tile(view: tl.View, row: int, column: int, stride: tl.Index) -> tl.View:
    size = view.format.bytes
    first = view.pointer + view.distance(0, row) + view.distance(1, column)
    return tl.View(first, view.format, (TILE_ROWS, TILE_ROW_BYTES // size), (stride, size))


def _rows(view: tl.View, row: int, column: int) -> tl.View:
    """A tile of a matrix, which may be stored as contiguous tiles."""
    return _tile(view, row, column, view.blocking[0].stride or view.strides[0])


def _groups(panels: tl.View, column: int) -> tl.View:
    """A tile of B. Each of its rows holds a group of neighbours along K for each of 16 columns."""
    return _tile(panels, 0, column, panels.strides[0] * panels.blocking[0].size)
