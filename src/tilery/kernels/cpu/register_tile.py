"""The innermost loop: a tile of sums that stays in registers along one block of K."""

from tilery import lang as tl
from tilery.kernels.cpu.prefetching import Prefetch
from tilery.kernels.cpu.recipe import Recipe
from tilery.kernels.selection import choose_engine


def multiply(
    recipe: Recipe,
    a: tl.View,
    b: tl.View,
    depth: tl.Index,
    shape: tuple[int, int],
    prefetch: Prefetch | None = None,
    masked: bool = False,
) -> tl.Tile:
    """The top-left `shape` of a @ b. A, and B if in panels, must be padded with zeros to `recipe.a_unit`."""
    engine, instruction = recipe.engine, recipe.engine.instruction
    rows, columns = shape
    total = tl.Variable(tl.accumulator(instruction, rows, columns))
    # A vector of bf16 widens with one shift for its even columns and one mask for the odd. They are put back
    # in order once, at the end.
    widens = b.format is tl.bf16 and instruction.b.format is tl.f32 and not instruction.along_k
    alternate = widens and columns % (2 * instruction.n) == 0 and b.blocking[0].size == 1

    def add_products(at: tl.Tile, step: int, masked: bool) -> None:
        layout = instruction.a.layout.tiled((rows, step))
        if recipe.target.architecture == "arm" and instruction.m == 1:
            # Arm multiplies by an element of a register, so one load of A serves several steps of K.
            layout = tl.Layout.vectors((rows, step), instruction.a.width)
        wanted = instruction.b.layout.tiled((step, columns))
        right = tl.load(b[at:], _alternating(wanted) if alternate else wanted, masked).relabel(wanted)
        right = right if recipe.path == "staged" else engine.right(right)
        total.value = tl.mma(tl.load(a[:, at:], layout), right, total.value, instruction)

    if masked or _is_minor(recipe, shape):
        padded, whole, step = False, tl.scalar(0), max(instruction.k, recipe.panels.group if recipe.reads_panels else 1)
    else:
        padded, step = recipe.a_unit == recipe.depth and (recipe.reads_panels or recipe.depth == 1), recipe.a_unit
        whole = tl.scalar(depth if padded else depth // recipe.depth * recipe.depth)
        for at in tl.range(0, whole, recipe.depth):
            if prefetch:
                prefetch(b[at:])
            add_products(at, recipe.depth, masked=False)
    for at in () if padded else tl.range(whole, depth, step):
        add_products(at, step, masked=not recipe.reads_panels)

    layout = tl.Layout.vectors(shape, instruction.c.width)
    if instruction.along_k:
        return tl.sum(total.value, 2, layout)
    return (total.value.relabel(_alternating(layout)) if alternate else total.value).relayout(layout)


def _is_minor(recipe: Recipe, shape: tuple[int, int]) -> bool:
    """Whether a tile does too little of the work to be worth unrolling, which lengthens the first call's compile."""
    short = recipe.path == "staged" and shape[0] < recipe.heights[-1]
    narrow = recipe.reads_panels and shape[1] < min(recipe.width, recipe.panels.width)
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
