"""The innermost loop: a tile of sums that stays in registers along one block of K."""

from dataclasses import replace
from functools import reduce

from tilery import lang as tl
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import Recipe
from tilery.kernels.selection import choose_engine


def multiply(
    recipe: Recipe, a: tl.View, b: tl.View, depth: tl.Index, shape: tuple[int, int], prefetch: Prefetch | None
) -> tl.Tile:
    """The top-left `shape` of a @ b, for a B in panels. Both must be padded with zeros to `recipe.a_unit`."""
    instruction, (rows, columns) = recipe.engine.instruction, shape
    alternate, lefts, unit = alternates(recipe, b, columns), rows_of(a, rows), max(instruction.k, recipe.panels.group)
    # A small tile has too few sums to hide the instruction's latency, so the steps of a round take turns in several.
    is_small = rows // instruction.m * (columns // instruction.n) <= 4 and not _is_minor(recipe, shape)
    chains = min(recipe.depth // unit, 4 if rows == 1 else 2) if is_small else 1
    totals = [tl.Variable(tl.accumulator(instruction, rows, columns)) for _ in range(chains)]

    def add_products(total: tl.Variable, at: tl.Tile, step: int) -> None:
        layout = instruction.a.layout.tiled((rows // len(lefts), step))
        if recipe.target.architecture == "arm" and instruction.m == 1:
            # Arm multiplies by an element of a register, so one load of A serves several steps of K.
            layout = tl.Layout.vectors(layout.shape, instruction.a.width)
        right = load_right(recipe, b[at:], (step, columns), False, alternate)
        total.value = tl.mma(
            tl.concatenate([tl.load(each[:, at:], layout) for each in lefts], 0), right, total.value, instruction
        )

    if _is_minor(recipe, shape):
        padded, whole, step = False, tl.scalar(0), unit
    else:
        padded, step = recipe.a_unit == recipe.depth, recipe.a_unit
        whole = tl.scalar(depth if padded else depth // recipe.depth * recipe.depth)
        for at in tl.range(0, whole, recipe.depth):
            if prefetch:
                prefetch(b[at:])
            for turn, total in enumerate(totals):
                add_products(total, at + turn * recipe.depth // chains, recipe.depth // chains)
    for at in () if padded else tl.range(whole, depth, step):
        add_products(totals[0], at, step)
    return in_rows(recipe, added(totals), alternate)


def added(totals: list[tl.Variable]) -> tl.Tile:
    return reduce(tl.Tile.__add__, (each.value for each in totals))


def rows_of(view: tl.View, rows: int) -> list[tl.View]:
    """Where a stride is not a constant, a view for each row, so that a loop need not work out their addresses."""
    if tl.scalar(view.strides[0]).value.literal is not None or view.blocking[0].size > 1:
        return [replace(view, shape=(rows, view.shape[1]))]
    return [replace(view[row:], shape=(1, view.shape[1])) for row in range(rows)]


def alternates(recipe: Recipe, b: tl.View, columns: int) -> bool:
    """A vector of bf16 widens with one shift for its even columns and one mask for the odd.

    Where a tile can take them so, they are put back in order once, at the end.
    """
    instruction = recipe.engine.instruction
    widens = b.format is tl.bf16 and instruction.b.format is tl.f32 and not instruction.along_k
    return widens and columns % (2 * instruction.n) == 0 and b.blocking[0].size == 1


def load_right(recipe: Recipe, b: tl.View, shape: tuple[int, int], masked: bool, alternate: bool) -> tl.Tile:
    """As the instruction takes it."""
    wanted = recipe.engine.instruction.b.layout.tiled(shape)
    right = tl.load(b, _alternating(wanted) if alternate else wanted, masked).relabel(wanted)
    return right if recipe.path in ("staged", "copied") else recipe.engine.right(right)


def in_rows(recipe: Recipe, total: tl.Tile, alternate: bool) -> tl.Tile:
    """An instruction's sums as vectors along the result's rows."""
    layout = tl.Layout.vectors(total.shape[:2], recipe.engine.instruction.c.width)
    return (total.relabel(_alternating(layout)) if alternate else total).relayout(layout)


def _is_minor(recipe: Recipe, shape: tuple[int, int]) -> bool:
    """Whether a tile does too little of the work to be worth unrolling, which lengthens the first call's compile."""
    short = recipe.path == "staged" and shape[0] < recipe.heights[-1]
    narrow = shape[1] < min(recipe.width, recipe.panels.width)
    return short or (narrow and recipe.target.vector_bytes == 64)


def _alternating(layout: tl.Layout) -> tl.Layout:
    """`layout`, with each two registers of a row holding its even and its odd columns."""
    width = layout.size("element")
    return tl.Layout.of((1, 2 * width), register=[(2, 1, 1)], element=[(width, 1, 2)]).tiled(layout.shape)


def undo_shift(recipe: Recipe, a: tl.View, corrections: tl.View) -> None:
    """For each row of A, what to add to its sums because B's bytes were shifted."""
    engine = choose_engine(recipe.target, a.format, recipe.engine.instruction.b.format, along_k=True)
    instruction, one = engine.instruction, tl.Layout.vectors((1, 1), 1)
    ones = tl.full(instruction.b.layout, 1, instruction.b.format)
    whole = a.shape[1] // instruction.k * instruction.k
    for row in tl.range(a.shape[0]):
        total = tl.Variable(tl.accumulator(instruction, 1, 1))
        for start, stop, masked in ((0, whole, False), (whole, a.shape[1], True)):
            for at in tl.range(start, stop, instruction.k):
                part = tl.load(a[row:, at:], instruction.a.layout, masked)
                total.value = tl.mma(part, ones, total.value, instruction)
        tl.store(corrections[row:], tl.sum(total.value, 2, one) * -recipe.engine.b_shift)
