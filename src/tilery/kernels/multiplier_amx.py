"""A product of tensors on AMX, whose operands and sums come from memory and go back to it."""

from collections.abc import Callable

from tilery import lang as tl
from tilery.catalog import Instruction
from tilery.catalog.operands import TILE_ROWS
from tilery.errors import TileryError
from tilery.kernels.cpu import amx_tile
from tilery.kernels.cpu.amx_recipes import SIDE
from tilery.kernels.cpu.recipe import Sums
from tilery.kernels.problem import Panels

_CHUNK = 256  # of K: both staged operands stay in the L1 cache


def product(
    instruction: Instruction,
    a: tl.Tensor,
    b: tl.Tensor,
    depth: tl.Tile,
    total: tl.Tile,
    convert: Callable[[tl.Tile], tl.Tile],
) -> tl.Tile:
    """total + a @ b. `convert` brings a tile of B to the instruction's format."""
    rows, columns = total.shape
    if not {rows, columns} <= {TILE_ROWS, SIDE}:
        raise TileryError(f"{instruction.name} multiplies {TILE_ROWS} or {SIDE} rows and columns, not {total.shape}")
    sums, format = tl.buffer(total.format, rows, columns), instruction.b.format
    layout = Panels(columns, 4 // format.bytes, instruction.k)
    panel = layout.view(tl.scratch(_CHUNK * columns * format.bytes), format, _CHUNK, columns)
    tl.store(sums, total)
    for k in tl.spans(depth, _CHUNK):
        padded = tl.round_up(k.length, instruction.k)
        left = a[:, k]
        if not (_is_ready(instruction, a, rows) and depth.value.multiple % instruction.k == 0):
            left, given = tl.buffer(instruction.a.format, rows, _CHUNK), left
            tl.copy(left[:, :padded], given)
        _stage(panel, b[k], padded, layout, convert)
        amx_tile.accumulate(
            instruction, left.view, panel, padded, (rows, columns), Sums(sums.view, True, sums.view, False)
        )
    return tl.load(sums, total.layout)


def _is_ready(instruction: Instruction, a: tl.Tensor, rows: int) -> bool:
    """Whether tiles can be loaded straight from A."""
    return a.format is instruction.a.format and a.is_contiguous(1) and a.covers((rows, None)) is True


def _stage(
    panel: tl.View, b: tl.Tensor, depth: tl.Index, layout: Panels, convert: Callable[[tl.Tile], tl.Tile]
) -> None:
    group = layout.group
    step = group if b.is_contiguous(1) else 8 * group  # long enough for a vector along K
    interleaved = tl.Layout.of((group, 16), element=[(group, 0, 1), (16, 1, 1)]).tiled((step, layout.width))
    for k in tl.spans(depth, step):
        tl.store(panel[k.start :], convert(tl.load(b[k], interleaved)))
