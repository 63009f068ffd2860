"""`tilery.engine`: a portable kernel's way to the matrix instruction of whichever chip it is traced for."""

from dataclasses import dataclass
from math import gcd

from tilery import lang as tl
from tilery.catalog import Instruction, instructions
from tilery.errors import TileryError
from tilery.formats import Format, element
from tilery.kernels import multiplier_amx
from tilery.kernels.codes import container, decode
from tilery.kernels.selection import choose_engine


@dataclass(frozen=True)
class Multiplier:
    """An instruction, and the `rows` x `columns` tile of sums that suits it and the chip's registers."""

    instruction: Instruction
    rows: int
    columns: int

    @property
    def a_format(self) -> Format:
        """What the instruction reads. An operand staged in this format needs no more converting."""
        return self.instruction.a.format

    @property
    def b_format(self) -> Format:
        return self.instruction.b.format

    @property
    def sum_format(self) -> Format:
        return self.instruction.c.format

    def layout(self, rows: int, columns: int) -> tl.Layout:
        """The layout of the sums. With one row or one column, it is that of their reductions."""
        piece = self._piece(columns)
        for axis in (axis for axis, size in enumerate((rows, columns)) if size == 1):
            piece = piece.reduced(axis)
        return piece.tiled((rows, columns))

    def _piece(self, columns: int) -> tl.Layout:
        if not (self.instruction.along_k or self.instruction.unit == "tiles"):
            return self.instruction.c.layout
        width = gcd(columns, self.instruction.c.width)
        return tl.Layout.vectors((1, width), width)

    def full(self, rows: int, columns: int, number: float = 0) -> tl.Tile:
        """A number, in the sums' layout and format."""
        return tl.full(self.layout(rows, columns), number, self.sum_format)

    def load(self, tensor: tl.Tensor) -> tl.Tile:
        """A tensor's window, in the sums' layout and format."""
        return _converted(tl.load(tensor, self.layout(*_matrix(tensor).window)), self.sum_format)

    def dot(self, a: tl.Tensor, b: tl.Tensor, total: tl.Tile | None = None) -> tl.Tile:
        """total + a @ b, for a span of rows and a span of columns. K may have any length, known or not."""
        shape = _matrix(a).size(0), _matrix(b).size(1)
        for tensor, format in ((a, self.a_format), (b, self.b_format)):
            if not format.holds(tensor.format):
                raise TileryError(
                    f"{self.instruction.name} would round {tensor.name} from {tensor.format} to {format}; "
                    f"ask for an engine for {tensor.format}, or copy it to a buffer of {format}"
                )
        if total is not None and (not isinstance(total, tl.Tile) or total.shape != shape):
            raise TileryError(f"cannot add a {shape} product to {total!r}")
        depth = tl.minimum(a.shape[1], b.shape[0])
        if self.instruction.unit != "tiles":
            return self._product(a, b, depth, shape, total)
        total = self.full(*shape) if total is None else total
        return multiplier_amx.product(self.instruction, a, b, depth, total, lambda x: _converted(x, self.b_format))

    def _product(
        self, a: tl.Tensor, b: tl.Tensor, depth: tl.Tile, shape: tuple[int, int], total: tl.Tile | None
    ) -> tl.Tile:
        instruction, step = self.instruction, self._step()
        continues = total is not None and not instruction.along_k
        sums = tl.Variable(total if continues and total is not None else tl.accumulator(instruction, *shape))
        # Whole steps of whole tiles need no masks. Anything at an edge takes the second loop.
        inside = a.covers((shape[0], None)) & b.covers((None, shape[1]))
        has_edge = inside is not True or depth.value.multiple % step
        whole = tl.where(inside, tl.maximum(depth // step * step, 0), 0)
        for k in tl.range(0, whole, step):
            sums.value = self._add(a.view[:, k:], b.view[k:], step, sums.value, masked=False)
        if has_edge:
            for k in tl.range(whole, depth, instruction.k):
                sums.value = self._add(a[:, k:depth], b[k:depth], instruction.k, sums.value, masked=True)
        if not instruction.along_k:
            return sums.value
        product = tl.sum(sums.value, 2, self.layout(*shape))
        return product if total is None else total + product

    def _step(self) -> int:
        if not tl.target().is_cpu:
            return max(self.instruction.k, 8)
        return self.instruction.k * (2 if self.instruction.along_k or self.instruction.k > 1 else 4)

    def _add(self, a: tl.View | tl.Tensor, b: tl.View | tl.Tensor, depth: int, sums: tl.Tile, masked: bool) -> tl.Tile:
        instruction, (rows, columns) = self.instruction, sums.shape[:2]
        left = tl.load(a, instruction.a.layout.tiled((rows, depth)), masked)
        right = tl.load(b, instruction.b.layout.tiled((depth, columns)), masked)
        return tl.mma(_converted(left, self.a_format), _converted(right, self.b_format), sums, instruction)


def engine(
    a: object,
    b: object = None,
    *,
    instruction: str | Instruction | None = None,
    along_k: bool = False,
    rows: int | None = None,
) -> Multiplier:
    """Inside a kernel, the best exact multiplier that its chip has for these formats, or the `instruction` named.

    `along_k` suits a CPU to operands that are both contiguous along K. `rows` is the most that A will have.
    """
    formats = element(a), element(a if b is None else b)
    if rows is not None and (not isinstance(rows, int) or rows < 1):
        raise TileryError(f"rows must be a positive int that is known while tracing, not {rows!r}")
    if not isinstance(instruction, Instruction):
        instruction = _choose(formats, instruction and str(instruction).lower(), along_k and tl.target().is_cpu)
    if not (instruction.is_plain or instruction.unit == "tiles"):
        raise TileryError(f"an engine repeats one dense product; use tl.issue for {instruction.name}")
    return Multiplier(instruction, *_tile(instruction, rows))


def _choose(formats: tuple[Format, Format], name: str | None, along_k: bool) -> Instruction:
    target = tl.target()
    for each in () if along_k else instructions(target):
        if each.unit == "tiles" and (each.a.format, each.b.format) == formats and name in (None, each.name):
            return each
    chosen = choose_engine(target, *formats, along_k=along_k, name=name)
    # The matmul corrects its sums for a shifted B. Here both operands are widened instead.
    return (choose_engine(target, tl.i16, tl.i16, along_k=along_k) if chosen.b_shift else chosen).instruction


def _tile(instruction: Instruction, most_rows: int | None) -> tuple[int, int]:
    target = tl.target()
    if instruction.unit == "tiles" or not target.is_cpu:
        return tl.round_up(min(most_rows or 32, 32), instruction.m), tl.round_up(32, instruction.n)
    # Three quarters of the registers hold sums. The rest hold one operand, while the other passes by.
    down = target.registers // 4
    if most_rows:
        needed = tl.ceil_div(most_rows, instruction.m)
        down = tl.ceil_div(needed, tl.ceil_div(needed, down))
    across = min(target.registers * 3 // 4 // down, 8 if instruction.along_k else 4)
    return down * instruction.m, across * instruction.n


def _matrix(tensor: tl.Tensor) -> tl.Tensor:
    if not isinstance(tensor, tl.Tensor) or len(tensor.axes) != 2:
        raise TileryError(f"an engine works on tensors with two axes, not {tensor!r}; tl.mma multiplies tiles")
    return tensor


def _converted(tile: tl.Tile, format: Format) -> tl.Tile:
    return tile if tile.format is format else decode(tile.bitcast(container(tile.format)), tile.format, format)
