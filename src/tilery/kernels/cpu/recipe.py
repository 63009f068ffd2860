"""What a CPU kernel is compiled for, and what it is told at each call."""

from dataclasses import dataclass, fields, replace
from math import lcm
from typing import Literal, NamedTuple

from tilery import lang as tl
from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.formats import Format
from tilery.kernels.epilogue import Activation
from tilery.kernels.problem import Panels, Storage
from tilery.kernels.selection import Engine

# How B reaches the instruction:
#   packed    read from its panels, and widened in registers if need be
#   staged    copied block by block into panels of the instruction's format, for many rows to share
#   coded     quantized, and decoded in registers
# and with no panels, for a product that is thin, shallow or small:
#   in place  read along its rows where it lies
#   copied    the same, from a plain copy in the instruction's format
#   dot       read along its columns where it lies, with vectors that run along K
Path = Literal["packed", "staged", "coded", "in place", "copied", "dot"]


# The three parts of a thread's scratch memory, in bytes.
A_CAPACITY = 2560 * 1024
B_CAPACITY = 1152 * 1024
SUMS_CAPACITY = 4400 * 1024
MOST_ROWS = 2048  # of one task
TASK_PRODUCTS = 1 << 34  # the most of one task, since Ctrl-C waits for its end


def does_not_fit(block_k: int, block_n: int) -> TileryError:
    return TileryError(
        f"blocks of {block_k} x {block_n} do not fit: a thread has {A_CAPACITY} bytes for A and {B_CAPACITY} for B"
    )


@dataclass(frozen=True)
class Schedule:
    """How a CPU matmul is cut up. Whatever is left out is chosen for the target and the problem."""

    rows: int | None = None  # of the tile held in registers
    columns: int | None = None
    block_m: int | None = None  # the most rows of one task
    block_n: int | None = None  # the block of B that stays in the L2 cache
    block_k: int | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None and (type(value) is not int or value < 1):
                raise TileryError(f"a schedule's {each.name} must be a positive integer, not {value!r}")


class Recipe(NamedTuple):
    """Everything that is fixed at compile time. One kernel serves every size that its tile suits."""

    target: Target
    engine: Engine
    path: Path
    a: Storage
    b: Storage
    out: Storage
    bias: Storage | None
    activation: Activation | None
    heights: tuple[int, ...]  # rows of a register tile, ascending
    width: int  # its columns
    depth: int  # how much of K one round of its loop takes
    panels: Panels  # of B as the tile reads it, or without panels, one run of a tile
    least_strips: int  # how many strips usually share a block of B, at the least or more
    row_unit: int  # heights are multiples of this, and A is padded to one
    integer_block: int = 0  # on the coded path with an integer instruction, how much of K shares its scales
    digits: int = 1  # how many rows of bytes each row of A then becomes
    pieces: int = 1  # on AMX, how many bf16 numbers each quantized weight becomes
    chains: int = 1  # without panels, how many sets of sums take turns along K
    columns_first: bool = False  # without panels, whether tiles go down the rows before they move across
    fetches: str = ""  # without panels, which of "a" and "b" is fetched ahead
    fetches_out: bool = False  # and whether the result's lines are

    @property
    def uses_amx(self) -> bool:
        return self.engine.instruction.unit == "tiles"

    @property
    def reads_panels(self) -> bool:
        return self.path in ("packed", "staged", "coded")

    @property
    def column_unit(self) -> int:
        """Tasks and blocks start at multiples of this."""
        return lcm(self.width, (self.b.panels or self.b.coding or self).width)

    @property
    def task_row_unit(self) -> int:
        if not self.reads_panels:
            return self.heights[0]
        return self.a.coding.width if self.a.coding else self.row_unit

    @property
    def lanes(self) -> int:
        """Sums in one vector."""
        return self.target.vector_bytes // self.sum_format.bytes

    @property
    def sum_format(self) -> Format:
        return tl.f32 if self.path == "coded" else self.engine.instruction.c.format

    @property
    def can_read_a_in_place(self) -> bool:
        instruction = self.engine.instruction
        if not self.reads_panels and instruction.k == 1:  # its elements are read one by one
            return self.a.format is instruction.a.format
        return self.a == Storage(instruction.a.format, "rows") and instruction.m == 1 and self.path != "coded"

    @property
    def takes_points(self) -> bool:
        """Whether B's columns have just `depth` elements and follow each other, to be transposed in registers."""
        return self.path == "in place" and self.b.order == "columns"

    @property
    def reads_a_directly(self) -> bool:
        """Whether A is never copied."""
        return not self.reads_panels and self.can_read_a_in_place and self.a_unit == 1

    @property
    def copies_strips(self) -> bool:
        """Without panels, whether any copy of A is made one strip at a time, and so stays in the L1 cache."""
        return self.a.order != "columns" and not (self.columns_first or self.reads_a_directly)

    @property
    def a_unit(self) -> int:
        """The least step along K. Where A must be copied anyway, padding it to whole rounds saves a loop."""
        step = self.engine.instruction.k
        if self.path == "coded" and self.b.coding:
            return max(min(self.b.coding.format.block, 32), self.depth)
        if not self.reads_panels:
            return 1 if self.path == "dot" and self.can_read_a_in_place else step
        return max(step, self.panels.group) if self.can_read_a_in_place else self.depth

    def staged_a_stride(self, block_k: tl.Size) -> tl.Size:
        """Bytes between staged rows: an odd number of cache lines, so that rows fall in different sets."""
        return tl.round_up(tl.round_up(block_k, 128) * self.engine.instruction.a.format.bytes, 128) + 64

    def results(
        self, geometry: Geometry[tl.Tile], out: tl.Tile, bias: tl.Tile, region: tuple[slice, slice]
    ) -> tuple[tl.View, tl.View | None]:
        """A task's part of the result, and of any bias."""
        shape = geometry.m, geometry.n
        added = self.bias and self.bias.view(bias, shape, geometry.bias_row, geometry.bias_column)[region]
        return self.out.view(out, shape, geometry.out_row, geometry.out_column)[region], added

    def sums_stride(self, columns: tl.Size) -> tl.Size:
        return tl.round_up(columns * self.sum_format.bytes, 128) + 64


class Left(NamedTuple):
    """Rows of A as register tiles read them, with what integer instructions need besides."""

    values: tl.View
    corrections: tl.View | None = None  # for B's shift
    factors: tl.View | None = None  # each block's scale
    # Where a block of K may have several entries, one after another: each entry's block, and their number.
    origins: tl.View | None = None
    entries: tl.Tile | None = None

    def below(self, row: tl.Index) -> Left:
        corrections, factors = (view and view[row:] for view in (self.corrections, self.factors))
        return self._replace(values=self.values[row:], corrections=corrections, factors=factors)

    def corrected(self, sums: tl.Tile) -> tl.Tile:
        return sums + tl.load(self.corrections, sums.layout) if self.corrections else sums

    @staticmethod
    def per_block(view: tl.View | None, block: tl.Tile) -> tl.View:
        """One block's number for each row, repeated along the row."""
        assert view
        return replace(view[:, block:], strides=(view.strides[0], 0))


class Sums(NamedTuple):
    """Where a register tile's sums come from and go to."""

    earlier: tl.View
    has_earlier: tl.Tile | bool  # whether earlier blocks of K left any
    to: tl.View
    is_result: tl.Tile | bool  # whether `to` is the caller's, and not `earlier` again


class Geometry[Size: (int, tl.Tile)](NamedTuple):
    """Sizes, strides in bytes, and blocks: a kernel's parameters, or constants where its shape is fixed."""

    m: Size
    n: Size
    k: Size
    a_row: Size
    a_column: Size
    b_row: Size
    b_column: Size
    out_row: Size
    out_column: Size
    bias_row: Size
    bias_column: Size
    row_tasks: Size  # the rows are shared evenly among this many
    column_tasks: Size
    task_n: Size
    block_k: Size
    block_n: Size
    stage_a: Size  # 1 to copy A even where it could be read in place
    ahead: int | Size = 0  # without panels, how many bytes on an operand is fetched
    out_ahead: int | Size = 0  # and the result
    batch: int | Size = 1  # without panels, the length of the batch axis that tasks run along; the table has the others
    task_batch: int | Size = 1
    a_batch: int | Size = 0
    b_batch: int | Size = 0
    out_batch: int | Size = 0
    bias_batch: int | Size = 0
