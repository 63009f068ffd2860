"""An instruction as an SVG picture: each matrix, cut into boxes that say which lane and register hold them."""

from collections.abc import Iterator
from colorsys import hls_to_rgb
from html import escape
from math import gcd, lcm
from typing import NamedTuple

from tilery.catalog.operands import Cell
from tilery.catalog.records import Instruction, k_axis

WIDE, TALL = 42, 17  # one box
MARGIN, GAP, PAGE = 34, 22, 1560
MOST_COLUMNS = 32  # of boxes; wgmma's sums repeat every eight


class Panel(NamedTuple):
    width: int
    height: int
    svg: str


def _text(x: float, y: float, words: object, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(str(words))}</text>'


def _colour(lane: int, lanes: int) -> str:
    # Hue follows the lane around the wave, and lightness tells neighbours apart.
    channels = hls_to_rgb(0.85 * lane / lanes, 0.86 - 0.07 * (lane % 2), 0.75)
    return "#" + bytes(round(255 * each) for each in channels).hex()


def _box_shape(record: Instruction, operand: str) -> list[int]:
    """Rows and columns of a box: neighbours in the matrix that fill whole registers of one lane."""
    fragment, shape = record.operands[operand], [1, 1]
    for first in fragment.layout.along("element")[:1]:
        if first.stride == 1 and first.axis < 2 and not operand.startswith("scale"):
            shape[first.axis] = gcd(first.size, lcm(fragment.pitch, 32) // fragment.pitch)
    if fragment.span > 1:
        shape[k_axis(operand)] *= record.k // fragment.layout.shape[k_axis(operand)]
    return shape


def _box(x: int, y: int, cells: list[Cell], lanes: int) -> str:
    first, holders = cells[0], sorted({cell.lane for cell in cells})
    last = max(cell for cell in cells if cell.lane == first.lane)
    start, stop = 32 * first.reg + first.bit, 32 * last.reg + last.bit + last.width - 1
    registers = f"{first.reg}-{stop // 32}" if stop // 32 > first.reg else first.reg
    hint = f"lane {', '.join(map(str, holders))}; register {registers}; bits {stop - start + first.bit}:{first.bit}"
    return (
        f'<g><title>{hint}</title><rect x="{x}" y="{y}" width="{WIDE}" height="{TALL}" stroke="#fff" '
        f'fill="{_colour(first.lane, lanes)}"/>'
        + _text(x + WIDE / 2, y + 12, f"{first.lane}{'+' * (len(holders) > 1)}:{registers}")
        + "</g>"
    )


def _panels(record: Instruction, operand: str, heading: str) -> Iterator[Panel]:
    """One for each block."""
    down, across = _box_shape(record, operand)
    blocks: dict[int, dict[tuple[int, int], list[Cell]]] = {}
    for cell in record.cells(operand):
        blocks.setdefault(cell.block, {}).setdefault((cell.row // down, cell.col // across), []).append(cell)
    for block, boxes in sorted(blocks.items()):
        rows, columns = (1 + max(key[axis] for key in boxes) for axis in (0, 1))
        title = f"{heading}, block {block}" if len(blocks) > 1 else heading
        title += f" (the first {MOST_COLUMNS * across} columns)" if columns > MOST_COLUMNS else ""
        columns = min(columns, MOST_COLUMNS)
        parts = [_text(MARGIN, 12, title, 'text-anchor="start" font-size="13" font-weight="bold"')]
        parts += [_text(MARGIN + WIDE * (at + 0.5), 28, at * across, 'fill="#666"') for at in range(columns)]
        parts += [_text(MARGIN - 14, 44 + TALL * at, at * down, 'fill="#666"') for at in range(rows)]
        for (row, column), cells in boxes.items():
            if column < columns:
                parts.append(_box(MARGIN + WIDE * column, 32 + TALL * row, cells, record.lanes))
        yield Panel(MARGIN + max(WIDE * columns, 8 * len(title)), 32 + TALL * rows, "\n".join(parts))


def _headings(record: Instruction) -> dict[str, str]:
    shown = {name: each for name, each in record.operands.items() if each.passing != "descriptor"}
    headings = {name: f"{name}: {each.format}" if name != "index" else name for name, each in shown.items()}
    headings |= {name: f"{headings[name]}, from bit {bit}" for name in shown if (bit := record.shift(name))}
    if record.d is None:
        headings["D"] = f"C and {headings['D']}"
        del headings["C"]
    return headings


def lane_map(record: Instruction) -> str:
    holder = "tile row:32-bit word" if record.unit == "tiles" else "lane:register"
    types = f"{record.a.format} x {record.b.format} + {record.c.format}"
    lines = [
        f"{record.m}x{record.n}x{record.k}, {types}. Each box says {holder}; a + means that other lanes hold it too.",
        "The grey numbers are each box's first row and column.",
        *(effect.words for name in record.operands for effect in record.effects(name, True) if effect.words),
        *["B is in shared memory."] * (record.b.passing == "descriptor"),
    ]
    left = 'text-anchor="start" font-size='
    parts = [_text(MARGIN, 28, record.name, f'{left}"17" font-weight="bold"')]
    parts += [_text(MARGIN, 48 + 16 * at, line, f'{left}"12"') for at, line in enumerate(lines)]
    x, y, tallest = 0, 52 + 16 * len(lines), 0
    width = MARGIN + max(11 * len(record.name), *(7 * len(line) for line in lines))
    for operand, heading in _headings(record).items():
        for at, panel in enumerate(_panels(record, operand, heading)):
            if x and (x + panel.width > PAGE or (at == 0 and record.blocks > 1)):
                x, y, tallest = 0, y + tallest + GAP, 0
            parts.append(f'<g transform="translate({x} {y})">\n{panel.svg}\n</g>')
            x, tallest = x + panel.width + GAP, max(tallest, panel.height)
            width = max(width, x)
    height = y + tallest + GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="10" text-anchor="middle" fill="#111">\n'
        f'<title>{escape(record.name)}</title><rect width="{width}" height="{height}" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
