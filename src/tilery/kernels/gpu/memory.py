"""How an operand lies in a GPU's global memory.

A quantized matrix is its codes, and then a plane for each scale and offset. Each column of B (or
row of A) has its codes end to end, low bits first, padded with zeros to whole blocks. A plane has
a row for each block of K, padded to a multiple of 256 columns. Each part starts at a multiple of
256 bytes. This form is the same for every GPU and every schedule.
"""

from itertools import accumulate
from math import gcd
from typing import NamedTuple

from tilery.kernels.gpu.words import WIDEST
from tilery.kernels.problem import Matrix
from tilery.lang import round_up
from tilery.scaled_formats import Scale, ScaledFormat

WIDEST_WAVE = 256  # rows or columns of one wave's tile


class Planes(NamedTuple):
    """The parts of one quantized matrix."""

    format: ScaledFormat
    k: int
    outer: int

    @property
    def depth(self) -> int:
        return round_up(self.k, self.format.unit)

    @property
    def row_bytes(self) -> int:
        return self.depth * self.format.element.bits // 8

    @property
    def width(self) -> int:
        return round_up(self.outer, WIDEST_WAVE)

    def blocks(self, level: Scale) -> int:
        return self.depth // level.span if level.span else 1

    @property
    def starts(self) -> list[int]:
        """Of each level's plane, and last the size of the whole."""
        planes = (self.blocks(level) * self.width * level.format.bytes for level in self.format.levels)
        return list(accumulate(planes, initial=round_up(self.outer * self.row_bytes, 256)))


class Source(NamedTuple):
    """An operand's elements as (outer, K)."""

    outer: int
    k: int  # that may be read
    bits: int  # that an element takes
    row: int  # bytes from each row to the next
    step: int | None  # bytes from each element of K to the next, unless they lie end to end
    alignment: int  # of each row's start, or of each element of K's if rows are neighbours

    @staticmethod
    def of(matrix: Matrix, outer: int, k: int) -> Source:
        if matrix.coding:
            planes = Planes(matrix.coding.format, k, outer)
            return Source(
                outer, planes.depth, matrix.format.bits, planes.row_bytes, None, gcd(planes.row_bytes, WIDEST)
            )
        size, row, step = matrix.format.bytes, matrix.row, matrix.column
        along_k = step == size or (k <= 1 and row != size)
        apart = (row,) if along_k else (step,) if row == size else (row, step)
        alignment = gcd(matrix.alignment, WIDEST, *apart, *matrix.batch)
        return Source(outer, k, 8 * size, row, None if along_k else step, alignment)

    @property
    def across(self) -> int:
        """The most rows that one load may span. No load may straddle the last."""
        size = self.bits // 8
        return gcd(self.outer, WIDEST // size) if self.step is not None and self.row == size else 1

    @property
    def is_slow(self) -> bool:
        """Whether it is read in pieces of less than a word."""
        return self.step is not None and self.across * self.bits < 32

    def span(self, rows: int) -> int | None:
        """The bytes that `rows` rows reach over, unless they reach backwards."""
        along = self.k * self.bits // 8 if self.step is None else self.k * self.step
        return None if min(self.row, along) < 0 else min(rows, self.outer) * self.row + along
