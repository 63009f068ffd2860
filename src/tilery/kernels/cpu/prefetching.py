"""Having B in cache when it is due. Each scheme is something that every round of a register tile's loop does.

One core draws the most from memory when it follows several streams at once, and when its requests
are spread evenly over the arithmetic, with none repeated.
"""

from collections.abc import Callable
from math import gcd

from tilery import lang as tl
from tilery.kernels.cpu.recipe import Geometry, Recipe

Prefetch = Callable[[tl.View], None]  # given B from the round's first element
LINE = 64  # bytes in a cache line
_STREAMS = 4


def next_block(recipe: Recipe, block: tl.View, strips: tl.Index) -> Prefetch | None:
    """For blocks that several strips share: fetch the next one, in equal parts, while they work on this one."""
    if recipe.b.order == "strided":
        return None
    span = recipe.depth * recipe.width * (recipe.b.format.bits if recipe.b.coding else 8 * block.format.bytes) // 8
    is_packed = recipe.b.order == "panels"
    # Enough requests for the fewest strips. More would be repeats, which cost as much as new ones.
    most = span if recipe.path != "staged" else 1 if is_packed else _STREAMS
    requests = max(1, min(most, span // LINE // recipe.least_strips))
    streams = gcd(requests, _STREAMS)
    pace = tl.ceil_div(tl.scalar(span // streams), strips)
    line, position = tl.Variable(block.pointer), tl.Variable(0)
    if is_packed:  # one long line
        apart = tl.round_up(tl.scalar(block.shape[1]), recipe.width) * block.strides[1] // streams
    else:
        block = block.T if recipe.b.order == "columns" else block
        apart, length = tl.scalar(block.strides[0]), block.shape[1] * block.format.bytes

    def prefetch(_: tl.View) -> None:
        for request in range(requests):
            tl.prefetch(line.value + position.value + request % streams * apart + request // streams * LINE, 2)
        position.value += pace
        if not is_packed:
            ended = position.value >= length
            line.value += tl.where(ended, streams * apart, 0)
            position.value = tl.where(ended, 0, position.value)

    return prefetch


def without_panels(recipe: Recipe, geometry: Geometry[tl.Tile], a: tl.View, b: tl.View) -> None:
    """One round's requests. A dot tile asks for what the next tile will read, and any other for the next block."""
    if recipe.path == "dot":
        lines = [b.pointer + recipe.width * b.strides[1] + column * b.strides[1] for column in range(recipe.width)]
    elif recipe.fetches == "a":
        lines = [a.pointer + geometry.ahead + column * a.strides[1] for column in range(recipe.depth)]
    else:
        starts = [b.pointer + geometry.ahead + row * b.strides[0] for row in range(recipe.depth)]
        lines = [start + byte for start in starts for byte in range(0, recipe.width * b.format.bytes, LINE)]
    for line in lines:
        tl.prefetch(line, 2)


def tile_lines(view: tl.View, shape: tuple[int, int]) -> None:
    for row in range(shape[0]):
        for byte in range(0, shape[1] * view.format.bytes, LINE):
            tl.prefetch(view.pointer + row * view.strides[0] + byte)
