"""One operand of an instruction, and the cells of the register file that it occupies."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from tilery.formats import Format, bf16, f16, f32, i8, i32, u8, u32, u64
from tilery.layout import Layout

# Formats that only an instruction's operands have.
b1 = Format("b1", "unsigned", 1)
ue4m3 = Format("ue4m3", "float", 8, "", 4, 3, 7, "nan")

TILE_REGISTERS, TILE_ROWS, TILE_ROW_BYTES = 8, 16, 64
TILE_ELEMENTS = (bf16, f16, f32, i8, u8, i32)


@dataclass(frozen=True, eq=False, repr=False)
class TileFormat(Format):
    """The type of an AMX tile register. Only engine operations take these."""

    element: Format = u8
    shape: tuple[int, int] = (TILE_ROWS, TILE_ROW_BYTES)

    @property
    def extent(self) -> tuple[int, int]:
        """Rows, and the bytes in each."""
        return self.shape[0], self.shape[1] * self.element.bytes


@cache
def tile_format(element: Format, shape: tuple[int, int]) -> TileFormat:
    return TileFormat(f"tile<{shape[0]}x{shape[1]} {element}>", "opaque", 1, element=element, shape=shape)


# How a kernel hands an operand over:
#   vector      one element of the operand's format for each element of the layout
#   words       its 32-bit registers as they are, because they hold part-bytes, gaps or other instructions' data
#   descriptor  64 bits that describe a matrix in shared memory
#   tile        an AMX tile register, whose rows are the layout's lanes
Passing = Literal["vector", "words", "descriptor", "tile"]


class Fragment(NamedTuple):
    """One operand: its element format, and where its elements sit in each lane's vector.

    The layout covers what is stored: a sparse A has K / 2 columns, and an index or a scale has
    one for each `span` of K. The third axis of an instruction with several blocks is the block.
    """

    format: Format
    layout: Layout
    passing: Passing = "vector"
    span: int = 1
    slot: int = 0  # bits from one element to the next, where that is more than the format's

    @property
    def width(self) -> int:
        return self.layout.size("element")

    @property
    def pitch(self) -> int:
        return self.slot or self.format.bits

    @property
    def registers(self) -> int:
        """How many 32-bit registers of each lane it takes."""
        return 0 if self.passing == "descriptor" else -(-self.width * self.pitch // 32)

    @property
    def carrier(self) -> tuple[Format, int]:
        """The format and width of the IR value that carries it."""
        if self.passing == "vector":
            return self.format, self.width
        if self.passing == "words":
            return u32, self.registers
        return tile_format(self.format, (self.layout.size("lane"), self.width)) if self.passing == "tile" else u64, 1


def fragment(format: Format, layout: Layout, span: int = 1, slot: int = 0) -> Fragment:
    """An operand in registers, passed as a vector if its elements are whole bytes with no gaps."""
    whole = format.bits % 8 == 0 and slot in (0, format.bits)
    return Fragment(format, layout, "vector" if whole else "words", span, slot)


@cache
def exchanged(layout: Layout) -> Layout:
    """B's layout from A's: rows and columns change places, and blocks stay."""
    dims = tuple(dim._replace(axis=1 - dim.axis) if dim.axis < 2 else dim for dim in layout.dims)
    return Layout((layout.shape[1], layout.shape[0], *layout.shape[2:]), dims)


class Cell(NamedTuple):
    """`width` bits from bit `32 * reg + bit` of a lane's registers, and the first element that they stand for."""

    lane: int
    reg: int
    bit: int
    width: int
    row: int
    col: int
    block: int


@lru_cache(maxsize=8)
def cells(operand: Fragment, k_axis: int, k: int, shift: int, lanes: tuple[int, ...]) -> tuple[Cell, ...]:
    """Every cell of an operand that is read `shift` bits further on, with each lane reading from `lanes[lane]`."""
    layout = operand.layout
    stretch = k // layout.shape[k_axis] if operand.span > 1 else 1
    together = operand.span // stretch
    # A part-byte's cell is its whole container. A wider element leaves the rest of its slot alone.
    width = together * (operand.pitch if operand.format.bits < 8 else operand.format.bits)
    places = [
        (divmod(shift + at * operand.pitch, 32), (*offset, 0))
        for at, offset in enumerate(layout.offsets("element"))
        if at % together == 0
    ]
    down, across = (1, stretch) if k_axis else (stretch, 1)
    found: set[Cell] = set()
    for lane, start in enumerate(layout.offsets("lane")):
        source, (row, column, block, *_) = lanes[lane] if lanes else lane, (*start, 0)
        found.update(
            Cell(source, *place, width, (row + at[0]) * down, (column + at[1]) * across, block + at[2])
            for place, at in places
        )
    return tuple(sorted(found))
