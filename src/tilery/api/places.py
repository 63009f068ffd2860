"""Cells under the names that a person reads: A[3][5] is in v41{19}.[31:16]."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from tilery.catalog import Cell, Instruction
from tilery.catalog.lookup import span_of
from tilery.catalog.records import k_axis
from tilery.errors import TileryError


class Place(NamedTuple):
    cell: Cell
    element: str  # with any sign that the modifiers give it
    register: str
    bits: str  # empty if it fills its registers
    extent: tuple[int, int]  # the rows and columns that the cell stands for

    @property
    def location(self) -> str:
        """The register, the lane in braces, and the bits."""
        return f"{self.register}{{{self.cell.lane}}}{self.bits}" if self.register[0].isalpha() else self.register

    def __repr__(self) -> str:
        return f"{self.element} = {self.location}"


def places(record: Instruction, operand: str, written: Mapping[str, str]) -> list[Place]:
    """`written` has the operands of a line of assembly. Without it, each operand starts at r0."""
    operand = record.operand(operand)
    span, signs = record.operands[operand].span, {effect.sign for effect in record.effects(operand)}
    extent = (1, span) if k_axis(operand) else (span, 1)
    text = written.get(operand) or written.get("D", "r0")  # where assembly names no C, it is D
    start = re.match(r"([var])\[?(\d+)", text)

    def place(cell: Cell) -> Place:
        spans = zip((cell.row, cell.col), extent, strict=True)
        element = operand + "".join(f"[{at}]" if size == 1 else f"[{at}..{at + size - 1}]" for at, size in spans)
        element += f".block{cell.block}" * (record.blocks > 1)
        element = f"|{element}|" if "absolute" in signs else element
        element = f"-{element}" if signs & {"negate", "negate high" if cell.bit else "negate low"} else element
        top = cell.bit + cell.width - 1
        bits = f".[{top}:{cell.bit}]" * bool(cell.bit or cell.width % 32)
        if start is None:  # a tile, or a constant
            return Place(cell, element, f"{text}.r{cell.reg}" if record.unit == "tiles" else text, bits, extent)
        first = int(start[2]) + cell.reg
        register = f"{start[1]}{first}" if top < 32 else f"{start[1]}[{first}:{first + top // 32}]"
        return Place(cell, element, register, bits, extent)

    return list(map(place, record.cells(operand)))


def _covered(place: Place, what: str) -> range:
    cell = place.cell
    first, count = {
        "row": (cell.row, place.extent[0]),
        "column": (cell.col, place.extent[1]),
        "block": (cell.block, 1),
        "lane": (cell.lane, 1),
        "register": (cell.reg, -(-(cell.bit + cell.width) // 32)),
    }[what]
    return range(first, first + count)


def select(found: list[Place], **wanted: int) -> list[Place]:
    """The places at a given row, column, block, lane or register. There must be some."""
    for what, number in wanted.items():
        kept = [place for place in found if isinstance(number, Integral) and number in _covered(place, what)]
        if not kept:
            choices = span_of(sorted({each for place in found for each in _covered(place, what)}))
            raise TileryError(f"this operand has nothing at {what} {number!r}; choose {choices}")
        found = kept
    return found


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths, strict=True)).rstrip() for row in rows)


def _grid(corner: str, entries: list[tuple[int, tuple[int, str], str]]) -> str:
    """A table from (row, (column's order, heading), text) entries."""
    cells: dict[tuple[int, tuple[int, str]], list[str]] = {}
    for row, column, text in entries:
        cells.setdefault((row, column), []).append(text)
    rows, columns = sorted({row for row, _ in cells}), sorted({column for _, column in cells})
    body = [[row, *(" ".join(cells.get((row, column), "")) for column in columns)] for row in rows]
    return table([[corner, *(heading for _, heading in columns)], *body])


def matrix_table(found: list[Place]) -> str:
    """Each block's matrix, with the location of each element."""
    blocks = sorted({place.cell.block for place in found})
    return "\n\n".join(
        _grid(
            f"block {block}" if len(blocks) > 1 else "row",
            [(x.cell.row, (x.cell.col, str(x.cell.col)), x.location) for x in found if x.cell.block == block],
        )
        for block in blocks
    )


def register_table(found: list[Place]) -> str:
    """Each lane's registers, with the elements in them."""
    return _grid("lane", [(x.cell.lane, (32 * x.cell.reg + x.cell.bit, x.register + x.bits), x.element) for x in found])
