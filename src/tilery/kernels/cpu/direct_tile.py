"""The innermost loop for operands that are not in panels, and that nothing pads."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from tilery import lang as tl
from tilery.kernels.cpu import prefetching, register_tile
from tilery.kernels.cpu.recipe import Geometry, Left, Recipe


def multiply(recipe: Recipe, a: Left, runs: Sequence[tl.View], depth: tl.Tile, geometry: Geometry[tl.Tile]) -> tl.Tile:
    """One tile of a @ b, given B from the first column of each run. Short runs are padded to a vector."""
    instruction, rows, run = recipe.engine.instruction, recipe.heights[0], recipe.panels.width
    held, step = tl.round_up(run, instruction.n), recipe.depth if recipe.takes_points else instruction.k
    # A small tile has too few sums to hide the instruction's latency, so steps of K take turns in several.
    totals = [tl.Variable(tl.accumulator(instruction, rows, held * len(runs))) for _ in range(recipe.chains)]
    alternate, is_copy = register_tile.alternates(recipe, runs[0], held), recipe.path == "copied"
    lefts = register_tile.rows_of(a.values, rows)
    if recipe.path == "dot":
        runs = [each.T for each in register_tile.rows_of(runs[0].T, run)]
        run = held = run // len(runs)

    def add_products(total: tl.Variable, at: tl.Index, is_tail: bool = False) -> None:
        extent, layout = depth - at if is_tail else step, instruction.a.layout.tiled((rows // len(lefts), step))
        masks_a, masks_b = is_tail and recipe.a_unit < step, not is_copy and (is_tail or run < held)
        right = [
            register_tile.load_right(recipe, replace(b[at:], shape=(extent, run)), (step, held), masks_b, alternate)
            for b in runs
        ]
        left = [tl.load(replace(each[:, at:], shape=(layout.shape[0], extent)), layout, masks_a) for each in lefts]
        total.value = tl.mma(tl.concatenate(left, 0), tl.concatenate(right, 1), total.value, instruction)

    if recipe.takes_points:
        add_products(totals[0], 0)
        return register_tile.in_rows(recipe, totals[0].value, alternate)
    whole = tl.round_up(depth, step) if is_copy else depth // step * step
    rounds = whole // recipe.depth * recipe.depth
    for at in tl.range(0, rounds, recipe.depth):
        if recipe.fetches:
            prefetching.without_panels(recipe, geometry, a.values[:, at:], runs[0][at:])
        for turn in range(recipe.depth // step):
            add_products(totals[turn % len(totals)], at + turn * step)
    for at in tl.range(rounds, whole, step) if recipe.depth > step else ():
        add_products(totals[0], at)
    if step > 1 and not is_copy:
        with tl.when(whole < depth):
            add_products(totals[-1], whole, is_tail=True)
    total = register_tile.added(totals)
    return a.corrected(_across(total) if instruction.along_k else register_tile.in_rows(recipe, total, alternate))


def _across(total: tl.Tile) -> tl.Tile:
    """The sum of each register's elements. Two registers fold into one at each step, within 16 bytes at first."""
    rows, columns, lanes = total.shape
    flat, chunk = total.relabel(tl.Layout.vectors((1, rows * columns * lanes), lanes)), 16 // total.format.bytes
    owners = [at // lanes for at in range(flat.shape[1])]  # the sum that each element is a part of
    for step in range(lanes.bit_length() - 1):
        # Neighbours are added while a chunk has several parts of one sum, and then whole chunks.
        apart = 1 if 2 << step <= chunk else chunk
        group = chunk if apart == 1 else lanes
        firsts = [
            min(register, len(owners) - lanes) + at
            for pair in range(0, len(owners), 2 * lanes)
            for start in range(0, lanes, group)
            for register in (pair, pair + lanes)
            for at in range(start, start + group)
            if not at & apart
        ]
        layout = tl.Layout.vectors((1, len(firsts)), lanes)
        flat = tl.take(flat, 1, firsts, layout) + tl.take(flat, 1, [at + apart for at in firsts], layout)
        owners = [owners[at] for at in firsts]
    result = tl.Layout.vectors((rows, columns), columns if columns < lanes else gcd(columns, lanes))
    order = [owners.index(each) for each in range(rows * columns)]
    return tl.take(flat, 1, order, tl.Layout.vectors((1, rows * columns), result.size("element"))).relabel(result)
