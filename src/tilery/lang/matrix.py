"""Matrix products of tiles, and sums along an axis."""

from itertools import product

from tilery.catalog import Instruction
from tilery.errors import TileryError
from tilery.ir import Type
from tilery.ir.matrix_rules import verify_mma
from tilery.lang.context import builder
from tilery.lang.reductions import checked_axis, reduce
from tilery.lang.shuffling import gather
from tilery.lang.tile import Tile, full, round_up
from tilery.layout import Layout


def accumulator(instruction: Instruction, rows: int, columns: int) -> Tile:
    """Zeros, laid out as `instruction` accumulates."""
    fragment = instruction.c
    return full(fragment.layout.tiled((rows, columns, *fragment.layout.shape[2:])), 0, fragment.format)


def mma(a: Tile, b: Tile, total: Tile, instruction: Instruction) -> Tile:
    """total + a @ b, by as many of `instruction` as it takes, in ascending K."""
    if (
        len(a.shape) != 2
        or len(b.shape) != 2
        or a.shape[1] != b.shape[0]
        or total.shape[:2] != (a.shape[0], b.shape[1])
    ):
        raise TileryError(f"cannot add a {a.shape} by {b.shape} product to a {total.shape} tile")
    _check(instruction, a, b, total)
    given, a = a, a.relayout(instruction.a.layout.tiled(a.shape))
    b = b.relayout(instruction.b.layout.tiled(b.shape))
    total = total.relayout(instruction.c.layout.tiled(total.shape))
    rows, columns, depth = a.shape[0] // instruction.m, b.shape[1] // instruction.n, a.shape[1] // instruction.k
    # One operand's registers stay live while the other's pass by: the fewer, or those that A is being picked from.
    hold_a = rows < columns or a is not given
    order = sorted(product(range(rows), range(columns)), key=lambda at: at[::-1] if hold_a else at)
    sums = list(total.values)
    for k, (i, j) in product(range(depth), order):
        operands = a.values[i * depth + k], b.values[k * columns + j], sums[i * columns + j]
        sums[i * columns + j] = builder().value("mma", *operands, detail=instruction)
    return Tile(total.layout, sums)


def _check(instruction: Instruction, *tiles: Tile) -> None:
    if not (isinstance(instruction, Instruction) and instruction.is_plain):
        raise TileryError(f"mma repeats one dense product of whole-byte vectors; use issue for {instruction!r}")
    fragments = instruction.a, instruction.b, instruction.c
    types = [Type(tile.format, fragment.width) for tile, fragment in zip(tiles, fragments, strict=True)]
    verify_mma(builder().function, types, instruction)
    shape, steps = (*tiles[2].shape[:2], tiles[0].shape[1]), (instruction.m, instruction.n, instruction.k)
    if any(size % step for size, step in zip(shape, steps, strict=True)):
        padded = tuple(map(round_up, shape, steps, strict=True))
        raise TileryError(f"the shape {shape} is not a multiple of {instruction.name}'s {steps}; {padded} would work")


def sum(tile: Tile, axis: int, layout: Layout | None = None) -> Tile:
    """The sums along `axis`, added pairwise. It keeps length 1, unless a `layout` that lacks it is given."""
    if layout is None:
        return reduce(tile, axis, Tile.__add__)
    axis = checked_axis(tile, axis)
    if tile.layout.along("lane") or layout.along("lane"):
        raise TileryError("a sum into a given layout does not cross lanes; leave the layout out")
    if layout.shape != tile.shape[:axis] + tile.shape[axis + 1 :]:
        raise TileryError(f"summing a {tile.shape} tile along axis {axis} does not give {layout.shape}")
    places, registers = tile.places(), layout.points()
    values = gather(
        [
            [places[*point[:axis], at, *point[axis:]] for point in points]
            for at in range(tile.shape[axis])
            for points in registers
        ]
    )
    terms = [Tile(layout, values[at : at + len(registers)]) for at in range(0, len(values), len(registers))]
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] + terms[1]]
    return terms[0]
