"""The packed form of a right operand, and the kernel that makes it."""

from tilery import lang as tl
from tilery.catalog import Target
from tilery.formats import Format
from tilery.ir import Function
from tilery.kernels.cpu import amx_recipes
from tilery.kernels.cpu.batches import at_batch
from tilery.kernels.cpu.staging import stage_columns, stage_right
from tilery.kernels.problem import Panels, Storage
from tilery.kernels.selection import choose_engine, sum_format

TASK_COLUMNS = 256
COLUMNS = Panels(1, 1, 1)  # for an operand with few columns: only its transpose


def panel_width(target: Target, sums: Format) -> int:
    return target.registers // 8 * target.vector_bytes // sums.bytes


def few_columns(target: Target, sums: Format) -> int:
    """Up to this many columns, most of a vector of them would be padding."""
    return max(4, target.vector_bytes // sums.bytes // 2)


def panels_for(format: Format, group: int, width: int) -> Panels:
    return Panels(width, group, max(16 * min(group, 4), 32 // format.bytes))


def packed_panels(format: Format, target: Target) -> Panels:
    """The panels that suit the best instruction for `format`."""
    group = choose_engine(target, format, format).instruction.k
    if amx_recipes.instruction_for(target, format, format):
        group = 4 // format.bytes  # as its tiles take it, and AVX-512 can too
    return panels_for(format, group, panel_width(target, sum_format(format, format)))


def block_depth(k: int, format: Format, target: Target) -> int:
    """Equal blocks of K, as deep as lets a strip of A stay in the L1 cache."""
    widened = choose_engine(target, format, format).instruction.a.format
    # A narrow panel of narrow elements is a short stream, which memory serves slowly. Those go twice as deep.
    most = 2048 // widened.bytes * (2 if widened.bits > format.bits and target.vector_bytes < 64 else 1)
    if amx_recipes.instruction_for(target, format, format):
        most = amx_recipes.STRIP_ROW_BYTES // format.bytes
    return tl.round_up(tl.ceil_div(k, tl.ceil_div(k, most)), 64) if k > most else max(k, 1)


def trace(source: Storage, panels: Panels, target: Target) -> Function:
    """The kernel that packs. Each program copies `TASK_COLUMNS` columns of one block of K."""

    def pack(
        b: tl.Tile,
        packed: tl.Tile,
        batches: tl.Tile,
        k: tl.Tile,
        n: tl.Tile,
        row: tl.Tile,
        column: tl.Tile,
        block_k: tl.Tile,
    ) -> None:
        across, down = tl.ceil_div(n, TASK_COLUMNS), tl.ceil_div(k, block_k)
        index = tl.program_id()
        b, packed = at_batch(batches, index // across // down, (b, packed))
        top, left = index // across % down * block_k, index % across * TASK_COLUMNS
        block = source.view(b, (k, n), row, column)[top : top + block_k, left : left + TASK_COLUMNS]
        start = packed + top * tl.round_up(n, panels.width) * source.format.bytes
        to = panels.view(start, source.format, block.shape[0], n)[:, left:]
        if panels == COLUMNS:
            stage_columns(block, to)
        else:
            stage_right(block, source.order, to, to.shape[0], lambda tile: tile)

    sizes = dict.fromkeys(("k", "n", "row", "column", "block_k"), tl.i64)
    return tl.trace(pack, target, dict.fromkeys(("b", "packed", "batches"), tl.pointer) | sizes, "pack")
