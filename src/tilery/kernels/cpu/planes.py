"""How a quantized operand lies in memory: one plane for its codes, and one for each level of scales.

Each plane is a matrix with the operand's columns, packed in panels as dense weights are. Codes fill bytes so:

    4 bits  K's 0 to 7 are nibbles 0, 4, 1, 5, 2, 6, 3, 7 of four bytes. Shifting both halves of that word
            together then gives neighbours along K, as bf16 instructions want them.
    6 bits  Of K's 0 to 15, the first twelve are the top six bits of twelve bytes. Each of the last four has
            two bits at the bottom of three of those bytes.
"""

from typing import NamedTuple

from tilery import lang as tl
from tilery.catalog import Target
from tilery.formats import Format
from tilery.kernels.codes import container
from tilery.kernels.cpu.packing import panel_width
from tilery.kernels.problem import Coding, Panels
from tilery.scaled_formats import WHOLE, ScaledFormat

BLOCK_K = 512
NIBBLE_KS = (0, 2, 4, 6, 1, 3, 5, 7)  # which K each nibble of a word holds


def coding_for(format: ScaledFormat, target: Target) -> Coding:
    # Without byte-wide tables, floats of 6 and 8 bits widen fastest through f16, one row at a time.
    by_rows = format.element.is_float and format.element.bits > 4 and "avx512vbmi" not in target.features
    return Coding(format, panel_width(target, tl.f32), 1 if by_rows else 4)


class Plane(NamedTuple):
    format: Format  # of what is stored
    panels: Panels
    span: int  # each `span` elements along K take `rows` rows
    rows: int = 1

    def rows_for(self, depth: tl.Size) -> tl.Size:
        """A WHOLE scale has its one row besides these."""
        return depth * 0 if self.span == WHOLE else depth // self.span * self.rows

    def size(self, k: tl.Size, n: tl.Size) -> tl.Size:
        """In bytes, for a K that has been padded."""
        rows = self.rows_for(k) + (self.span == WHOLE)
        return tl.round_up(rows * tl.round_up(n, self.panels.width) * self.format.bytes, 64)


def planes_of(coding: Coding) -> list[Plane]:
    codes = Plane(tl.u8, Panels(coding.width, coding.group, 1), 8, coding.format.element.bits)
    single = Panels(coding.width, 1, 1)
    return [codes, *(Plane(container(level.format), single, level.span) for level in coding.format.levels)]


def plane_starts(coding: Coding, k: tl.Size, n: tl.Size) -> list[tl.Size]:
    """The offset of each plane of a K x N operand, and then of its end."""
    starts = [k * 0]
    for plane in planes_of(coding):
        starts.append(starts[-1] + plane.size(tl.round_up(k, coding.format.unit), n))
    return starts


def block_views(coding: Coding, pointer: tl.Tile, k: tl.Tile, n: tl.Tile, top: tl.Tile) -> list[tl.View]:
    """Each plane's part of the block of K that starts at `top`."""
    depth = tl.round_up(tl.minimum(k - top, BLOCK_K), coding.format.unit)
    views = []
    for plane, start in zip(planes_of(coding), plane_starts(coding, k, n), strict=False):
        above = plane.rows_for(top) * tl.round_up(n, coding.width) * plane.format.bytes
        rows = plane.rows_for(depth) + (plane.span == WHOLE)
        views.append(plane.panels.view(pointer + start + above, plane.format, rows, n))
    return views
