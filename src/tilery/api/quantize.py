"""`tilery.quantize`."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.api.options import require_operand
from tilery.api.plane_codec import Parts
from tilery.api.quantized import Quantized
from tilery.errors import TileryError
from tilery.kernels.codes import container
from tilery.kernels.cpu import quantizing
from tilery.kernels.cpu.quantizing import COLUMNS
from tilery.kernels.problem import Matrix
from tilery.lang import ceil_div, round_up
from tilery.runtime import arrays, threads
from tilery.runtime.arrays import Array
from tilery.runtime.host import host_target
from tilery.runtime.jit import compiled
from tilery.scaled_formats import WHOLE, ScaledFormat, quantizable


def quantize(x: Any, format: str, axis: int = 0) -> Quantized:
    """Round a matrix, or a batch of them, to a scaled format, ready for `matmul`.

    `axis` is K: 0 for a right operand and 1 for a left one (-2 and -1 in a batch). Ties go to even, and
    what is too large saturates. A NaN or an infinity makes its block NaN; in "fp8", only itself.
    """
    record = quantizable(format)
    if isinstance(x, arrays.Prepared):
        raise TileryError("this operand is already packed or quantized; pass its .dequantize()")
    array, address, _owner = arrays.matrices(x, "the array")
    require_operand(array.format, "the array")
    rank = len(array.shape)
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or axis not in (0, -2, -1, rank - 2, rank - 1):
        raise TileryError(
            f"axis must be K's: {rank - 2} for a right operand or {rank - 1} for a left one, not {axis!r}"
        )
    is_left = axis in (-1, rank - 1)
    return Quantized(record, array.shape, is_left, _Quantizer(record, array, address, is_left).read)


class _Quantizer:
    def __init__(self, format: ScaledFormat, array: Array, address: int, is_left: bool) -> None:
        turn = slice(None, None, -1 if is_left else 1)
        self.format, self.array, self.address = format, array, address
        (self.k, self.n), (self.row, self.column) = array.shape[-2:][turn], array.strides[-2:][turn]
        self.storage, self.target = Matrix(array.format, self.row, self.column).storage(self.k, self.n), host_target()
        self.kernel = compiled("quantize", quantizing.trace_quantize, self.storage, format, self.target)
        self.has_outer = format.scales[-1].span == WHOLE
        if self.has_outer:
            self.largest_kernel = compiled("largest", quantizing.trace_largest, self.storage, self.target)
        self._per_tensor: dict[int, float] = {}

    def _run(self, kernel: int, index: int, columns: slice, *outputs: NDArray[Any]) -> None:
        position = np.unravel_index(index, self.array.shape[:-2])
        offset = sum(int(at) * stride for at, stride in zip(position, self.array.strides, strict=False))
        n = columns.stop - columns.start
        numbers = self.k, n, self.row, self.column
        launch = threads.launcher(kernel, ceil_div(n, COLUMNS), 1, self.k * n, range(1 + len(outputs)), numbers)
        launch(self.address + offset + columns.start * self.column, *outputs)

    def _largest(self, index: int, columns: slice) -> NDArray[np.float32]:
        largest = np.zeros(round_up(columns.stop - columns.start, COLUMNS), np.float32)
        self._run(self.largest_kernel, index, columns, largest)
        return largest

    def _outer_scales(self, index: int, columns: slice, width: int) -> NDArray[np.float32]:
        """Each column's scale: the one that brings the largest magnitude to the largest that the rest can hold."""
        if not self.has_outer:
            return np.ones(width, np.float32)
        if self.format.per_tensor and index not in self._per_tensor:  # two threads may both do this, harmlessly
            self._per_tensor[index] = self._largest(index, slice(0, self.n)).max().item()
        largest = (
            np.full(width, self._per_tensor[index], np.float32)
            if self.format.per_tensor
            else self._largest(index, columns)
        )
        reach = self.format.element.max * prod(level.format.max for level in self.format.scales[:-1])
        return np.where(largest == 0, np.float32(1), np.maximum(largest / reach, np.finfo(np.float32).tiny))

    def read(self, index: int, columns: slice) -> Parts:
        format, n = self.format, columns.stop - columns.start
        depth, width = round_up(self.k, format.unit), round_up(n, COLUMNS)
        codes, outer = np.empty((depth, width), np.uint8), self._outer_scales(index, columns, width)
        scales = np.empty((format.block and depth // format.block, width), container(format.scales[0].format).dtype)
        self._run(self.kernel, index, columns, codes, scales, outer)
        levels = [scales[: ceil_div(self.k, format.block), :n]] if format.block else []
        return Parts(codes[: self.k, :n], levels + [outer[None, :n]] * self.has_outer)
