"""Between a wave's registers and an instruction's matrices, by the catalog's layouts."""

from functools import lru_cache

import numpy as np

from tilery.catalog import Instruction
from tilery.emulator import marks
from tilery.emulator.values import Lanes, unsigned
from tilery.formats import e2m1
from tilery.layout import Layout


class Holding:
    """Which bits of a wave's registers, laid end to end, hold each element of one operand."""

    def __init__(self, instruction: Instruction, operand: str) -> None:
        fragment = instruction.operands[operand]
        layout, self.bits, self.size = fragment.layout, fragment.format.bits, fragment.format.bytes
        self.lane_bits = 32 * fragment.registers if fragment.passing == "words" else fragment.width * self.bits
        lanes = next((each.lanes for each in instruction.effects(operand) if each.lanes), range(layout.size("lane")))
        inside = instruction.shift(operand) + 2 * (fragment.format is e2m1 and fragment.pitch == 8)  # bits 5:2
        starts = np.array(lanes)[:, None] * self.lane_bits + inside + np.arange(fragment.width) * fragment.pitch
        holders = _holders(layout)
        if instruction.blocks > 1:
            holders = np.moveaxis(holders, -1, 1)
        self.shape = holders.shape[1 + (instruction.blocks > 1) :]  # of one block
        # (copy, element), where a layout keeps the matrix more than once
        self.starts = np.unique(starts.ravel()[holders].reshape(len(holders), -1), axis=0)
        self._places = self.starts // (8 * self.size)
        self._is_dense = fragment.pitch == self.bits
        self._inverse = np.argsort(self._places[0])

    def codes(self, registers: Lanes) -> Lanes:
        """(wave, copy, element) from (wave, byte)."""
        if self.bits % 8 == 0:
            return registers.view(unsigned(self.size)).take(self._places, 1)
        pairs = (
            registers.take(self._places, 1) | registers.take(self._places + 1, 1, mode="clip").astype(np.uint16) << 8
        )
        return (pairs >> (self.starts % 8).astype(np.uint16)).astype(np.uint8) & (1 << self.bits) - 1

    def origins(self, marked: Lanes) -> Lanes:
        """(wave, element) from the registers' marks."""
        if self.bits % 8 == 0:
            return marks.origins(self.codes(marked)).max(1)
        first, last = (marked.take(bit // 8, 1) for bit in (self.starts, self.starts + self.bits - 1))
        return np.maximum(first, last).max(1)

    def registers(self, codes: Lanes, filler: int = 0) -> Lanes:
        """The reverse of `codes`, for a result. Any gaps in the registers get `filler` in each byte."""
        if self._is_dense:
            return codes.take(self._inverse, 1)
        spaced = np.full((len(codes), 4 * codes.shape[1]), filler, np.uint8).view(codes.dtype)
        spaced[:, self._places[0]] = codes
        return spaced

    @property
    def has_gaps(self) -> bool:
        return not self._is_dense


def _holders(layout: Layout) -> Lanes:
    """For each copy and each element of the matrix, its position among all lanes' elements."""
    points = np.array(layout.offsets("lane"))[:, None] + np.array(layout.offsets("element"))
    flat = np.ravel_multi_index(tuple(np.moveaxis(points, -1, 0)), layout.shape).ravel()
    return np.moveaxis(np.argsort(flat, kind="stable").reshape(*layout.shape, -1), -1, 0)


holding = lru_cache(maxsize=1024)(Holding)
