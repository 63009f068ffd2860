"""A problem's matrices as TMA sees them."""

from typing import NamedTuple

from tilery import lang as tl
from tilery.formats import Format
from tilery.kernels.problem import Problem

ROW_BYTES = 128  # of a box: the widest swizzle
ATOM_BYTES = 8 * ROW_BYTES  # the swizzle repeats every 8 rows
PROCESSORS = 132  # of an H100 SXM. It only guides the choice of tiles: the kernels are right on any number.

Pair = tuple[int, int]


class Unfit(Exception):
    """Why another kernel must take the problem."""


class Mapped(NamedTuple):
    parameter: str
    map: tl.nvidia.TensorMap
    batch_axes: tuple[int, ...]  # those that the map has; the matrix is the same along the others

    @staticmethod
    def of(
        problem: Problem,
        parameter: str,
        format: Format,
        shape: Pair,
        stride: int,
        box: Pair,
        swizzle: int = ROW_BYTES,
        start: int = 0,
    ) -> Mapped:
        """Pairs have the contiguous axis first. It raises `Unfit` if TMA cannot take the matrix."""
        matrix, name = problem.matrices[parameter], parameter.capitalize()
        if matrix.alignment < 16:
            raise Unfit(f"TMA needs an address that is a multiple of 16 bytes, and {name}'s is not")
        axes = tuple(at for at, step in enumerate(matrix.batch) if step and problem.batch[at] > 1)[::-1]
        stride = stride if shape[1] > 1 else tl.round_up(shape[0] * format.bytes, 16)
        sizes, strides = (*shape, *(problem.batch[at] for at in axes)), (stride, *(matrix.batch[at] for at in axes))
        map = tl.nvidia.TensorMap(format, sizes, strides, (*box, *[1] * len(axes)), swizzle, start)
        if obstacle := map.obstacle():
            given = f"shape {sizes[::-1]} and strides {(*strides[::-1], format.bytes)}"
            raise Unfit(f"TMA needs {obstacle}, and {name} has {given}")
        return Mapped(parameter, map, axes)

    def with_rows(self, rows: int) -> Mapped:
        """A map's shape is no part of a kernel's code, so one kernel serves any number of rows."""
        along, _, *batch = self.map.shape
        return self._replace(map=self.map._replace(shape=(along, rows, *batch)))

    def corner(self, along: tl.Index, row: tl.Index, indices: list[tl.Tile]) -> tuple[tl.Index, ...]:
        return along, row, *(indices[axis] for axis in self.batch_axes)


def maps_of(problem: Problem, *tensors: Mapped | None) -> tuple[tuple[int, tl.nvidia.TensorMap], ...]:
    """As a launch takes them. They must come in the order of their first uses."""
    return tuple((list(problem.matrices).index(each.parameter), each.map) for each in tensors if each)


def require_small_coordinates(problem: Problem, tiles: int) -> None:
    if tiles >= 1 << 31 or max(problem[:3]) > 1 << 30:
        raise Unfit("its coordinates have 32 bits")


def swizzled(row: tl.Tile, byte: tl.Index) -> tl.Tile:
    """Where a byte of a box's row lies."""
    return row * ROW_BYTES + (row % 8 * 16 ^ byte)
