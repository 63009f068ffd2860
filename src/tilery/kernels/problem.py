"""A matrix product, as the kernels' planners see it."""

from math import gcd
from typing import Literal, NamedTuple

from tilery import lang as tl
from tilery.formats import Format, i4
from tilery.kernels.codes import container
from tilery.kernels.epilogue import Activation
from tilery.scaled_formats import ScaledFormat

# rows: each row is contiguous.  columns: each column is.  panels: packed or quantized by Tilery.
Order = Literal["rows", "columns", "strided", "panels"]


class Panels(NamedTuple):
    """A right operand laid out in the order that the kernel reads it.

    K is cut into blocks, each block into panels of `width` columns, and each panel into groups
    of `group` rows that are interleaved column by column, as dot-product instructions want them.
    """

    width: int
    group: int
    depth_unit: int  # each block's depth is padded with zeros to a multiple of this

    def view(self, pointer: tl.Tile, format: Format, depth: tl.Index, columns: tl.Index) -> tl.View:
        """One block of K."""
        size, padded = format.bytes, tl.round_up(depth, self.depth_unit)
        blocking = tl.Blocking(self.group, size), tl.Blocking(self.width, self.group * size)
        return tl.View(pointer, container(format), (padded, columns), (self.width * size, padded * size), blocking)


class Coding(NamedTuple):
    """A quantized operand's format, and how its planes are packed."""

    format: ScaledFormat
    width: int  # of a panel
    group: int  # rows of bytes that are interleaved
    special: bool = False  # whether it holds a code that only the careful decoder knows, such as a NaN
    tiny: bool = False  # whether it holds a value so small that bf16 instructions might flush a part of it

    @property
    def flip(self) -> int:
        """Stored codes are XORed with this, so that i4 is kept as integer instructions take it: plus 8."""
        return 8 if self.format.element is i4 else 0


class Storage(NamedTuple):
    """What a kernel is compiled for, of one operand."""

    format: Format
    order: Order
    panels: Panels | None = None
    coding: Coding | None = None

    def view(self, pointer: tl.Tile, shape: tuple[tl.Index, tl.Index], row: tl.Index, column: tl.Index) -> tl.View:
        size = self.format.bytes
        strides = (size if self.order == "columns" else row, size if self.order == "rows" else column)
        return tl.View(pointer, container(self.format), shape, strides)


class Matrix(NamedTuple):
    """One operand, with strides in bytes. If packed, `row` is the bytes that each step of K takes in all panels."""

    format: Format
    row: int
    column: int
    batch: tuple[int, ...] = ()
    panels: Panels | None = None
    block_k: int = 0
    coding: Coding | None = None
    alignment: int = 128  # of its first element's address, as far as a GPU's kernel may rely on it

    @property
    def T(self) -> Matrix:
        return self._replace(row=self.column, column=self.row)

    def storage(self, rows: int, columns: int, prefer: Order = "rows") -> Storage:
        if self.panels or self.coding:
            return Storage(self.format, "panels", self.panels, self.coding)
        size = self.format.bytes
        # An axis of length 1 is contiguous whatever its stride, but makes no long vectors.
        orders: tuple[tuple[Order, bool], ...] = (
            ("rows", self.column == size and columns > 1),
            ("columns", self.row == size and rows > 1),
            (prefer, (columns if prefer == "rows" else rows) == 1),
        )
        return Storage(self.format, next((order for order, holds in orders if holds), "strided"))


class Problem(NamedTuple):
    """out = activation(a @ b + bias), for each index of `batch`."""

    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    out: Matrix
    bias: Matrix | None = None
    activation: Activation | None = None
    precision: str = "exact"
    batch: tuple[int, ...] = ()

    @property
    def matrices(self) -> dict[str, Matrix]:
        """In the order in which a GPU's kernel takes their pointers."""
        return {name: each for name in ("a", "b", "out", "bias") if (each := getattr(self, name))}

    @property
    def operands(self) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """As a CPU's kernel takes them. With no bias, it is given the result again."""
        return self.a, self.b, self.out, self.bias or self.out

    @property
    def strides(self) -> tuple[int, int, int, int, int, int, int, int]:
        a, b, out, bias = self.operands
        return a.row, a.column, b.row, b.column, out.row, out.column, bias.row, bias.column

    def at(self, addresses: dict[str, int]) -> Problem:
        """With the alignments of its operands' addresses, by name, as far as they matter to a GPU's kernel."""
        moved = {name: getattr(self, name)._replace(alignment=gcd(at, 16)) for name, at in addresses.items()}
        return self._replace(**moved)

    @property
    def T(self) -> Problem:
        """The same product, computed as its transpose."""
        bias = self.bias and self.bias.T
        return self._replace(m=self.n, n=self.m, a=self.b.T, b=self.a.T, out=self.out.T, bias=bias)

    def result_storages(self) -> tuple[Storage, Storage | None]:
        """Of the result and the bias. A CPU's epilogue goes along their rows."""
        out, bias = (
            matrix and Storage(matrix.format, "rows" if matrix.storage(1, self.n).order == "rows" else "strided")
            for matrix in (self.out, self.bias)
        )
        assert out
        return out, bias
