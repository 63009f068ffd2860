"""Following undefined bytes through a kernel, so that only those that matter are reported.

A value's marks are an unsigned array of its shape. Each byte is 0 where the value's byte is
defined, and otherwise numbers the operation that the garbage came from. Most values have none.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tilery.emulator.arithmetic import Case
from tilery.emulator.values import Lanes, reinterpreted, unsigned
from tilery.ir import Op

MOST_ORIGINS = 253
NEVER_WRITTEN = 254  # the mark that memory gives a load, which puts its own number in its place


def none_for(lanes: Lanes) -> Lanes:
    return np.zeros((1, 1, lanes.shape[2]), unsigned(lanes.itemsize))


def origins(marks: Lanes) -> Lanes:
    """One number for each element."""
    if marks.itemsize == 1:
        return marks
    raw = reinterpreted(marks, np.uint8)
    return reduce(np.maximum, (raw[..., at :: marks.itemsize] for at in range(marks.itemsize)))


def spread(numbers: Lanes, size: int) -> Lanes:
    """Marks on every byte of elements of `size` bytes."""
    return numbers.astype(unsigned(size)) * unsigned(size).type(int.from_bytes(b"\1" * size))


def _bits(marks: Lanes) -> Lanes:
    """Ones in every undefined byte."""
    return ((reinterpreted(marks, np.uint8) != 0) * np.uint8(255)).view(marks.dtype)


def through(op: Op, case: Case, operands: Sequence[Lanes], given: Sequence[Lanes | None], result: Lanes) -> Lanes:
    """The marks of a pure operation's result."""
    marks = [none_for(lanes) if each is None else each for lanes, each in zip(operands, given, strict=True)]
    size = result.itemsize
    if op.name == "bitcast":
        return reinterpreted(marks[0], unsigned(size))
    if op.name == "shuffle":
        return case(*marks)
    if op.name == "select":
        return np.where(marks[0], spread(marks[0], size), np.where(operands[0], marks[1], marks[2]))
    every = spread(reduce(np.maximum, map(origins, marks)), size)
    if op.operands[0].type.format.is_float or op.results[0].type.format.is_float:
        return every
    doubt = _doubtful_bits(op.name, case, operands, [*map(_bits, marks)], size)
    return every if doubt is None else every & _bits(doubt)


def _doubtful_bits(name: str, case: Case, operands: Sequence[Lanes], bits: Sequence[Lanes], size: int) -> Lanes | None:
    """Which bits of an integer result are undefined, where that can be fewer than all."""
    codes = [each.view(unsigned(each.itemsize)) for each in operands]
    if name == "convert":
        return case(bits[0].view(operands[0].dtype)).view(unsigned(size))
    if name == "or":
        ones = [np.negative(each) for each in codes] if operands[0].dtype == bool else codes
        codes = [~each for each in ones]
    if name in ("and", "or"):
        return (bits[0] | bits[1]) & (bits[0] | codes[0]) & (bits[1] | codes[1])
    if name == "xor":
        return bits[0] | bits[1]
    everything = ~unsigned(size).type(0)
    if name == "mul":  # a defined zero decides it
        return ((bits[0] | codes[0] != 0) & (bits[1] | codes[1] != 0)) * everything
    if name in ("shl", "shr"):
        return np.where(bits[1], everything, case(bits[0].view(operands[0].dtype), operands[1]).view(unsigned(size)))
    return None
