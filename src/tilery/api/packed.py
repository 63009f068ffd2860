"""`tilery.pack`: a right operand laid out once, for reuse."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.api.options import require_operand
from tilery.api.plane_codec import Parts, panel_view
from tilery.api.quantized import Quantized
from tilery.catalog import Target
from tilery.formats import Format, element, f32, f64
from tilery.kernels.codes import is_coded
from tilery.kernels.cpu import packing
from tilery.kernels.cpu.batches import batch_table
from tilery.kernels.problem import Matrix, Panels
from tilery.kernels.selection import sum_format
from tilery.lang import ceil_div, round_up
from tilery.runtime import arrays, threads
from tilery.runtime.arrays import Array
from tilery.runtime.host import host_target
from tilery.runtime.jit import compiled
from tilery.runtime.memory import allocate
from tilery.scaled_formats import unscaled

_BYTES_PER_THREAD = 1 << 18


class PackedForm(NamedTuple):
    """Where a packed operand's elements are. It serves as the operand's signature."""

    format: Format
    shape: tuple[int, ...]
    panels: Panels
    block_k: int

    @staticmethod
    def on(target: Target, format: Format, shape: tuple[int, ...]) -> PackedForm:
        k, n = shape[-2:]
        if n <= packing.few_columns(target, sum_format(format, format)):
            return PackedForm(format, shape, packing.COLUMNS, max(k, 1))
        return PackedForm(format, shape, packing.packed_panels(format, target), packing.block_depth(k, format, target))

    @property
    def padded(self) -> tuple[int, int]:
        return round_up(self.shape[-2], self.panels.depth_unit), round_up(self.shape[-1], self.panels.width)

    @property
    def nbytes(self) -> int:
        return prod(self.shape[:-2]) * prod(self.padded) * self.format.bytes

    def array(self) -> Array:
        """The shape, and the strides of the batches."""
        strides = arrays.contiguous(self.format, self.shape[:-2] + self.padded).strides
        if self.panels == packing.COLUMNS:
            strides = (*strides[:-2], self.format.bytes, self.padded[0] * self.format.bytes)
        return Array(self.format, self.shape, strides)

    def matrix(self, plain: Matrix) -> Matrix:
        if self.panels == packing.COLUMNS:  # only a transpose, which any kernel reads
            return plain
        return plain._replace(row=self.padded[1] * self.format.bytes, panels=self.panels, block_k=self.block_k)


class Packed(arrays.Prepared):
    """A copy of a (..., K, N) operand, in the order that this CPU's kernels read it. Nothing is rounded."""

    def __init__(self, form: PackedForm, memory: NDArray[np.uint8]) -> None:
        self._form, self._memory = form, memory
        super().__init__(form, memory)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return arrays.numpy_dtype(self._form.format)

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def unpack(self) -> NDArray[Any]:
        """The array that was packed, bit for bit."""
        (*batch, k, n), columns = self.shape, self._form.padded[1]
        result = np.empty((prod(batch), k, n), self.dtype)
        for rows, block in self._blocks():
            result[:, rows] = block.reshape(len(result), -1, columns)[:, : min(rows.stop, k) - rows.start, :n]
        return result.reshape(self.shape)

    def _blocks(self) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Each block's rows, with any padding, and a view of it whose elements are in a plain matrix's order."""
        _, (*batch, k, _), panels, block_k = form = self._form
        stored = self._memory[: form.nbytes].view(self.dtype).reshape(prod(batch), *form.padded)
        for top in range(0, k if form.nbytes else 0, block_k):
            rows = slice(top, top + round_up(min(block_k, k - top), panels.depth_unit))
            yield rows, panel_view(stored[:, rows], panels)

    def dequantize(self) -> NDArray[Any]:
        """The values that matmul multiplies, as float32 (float64 stays as it is)."""
        return self.unpack().astype((f64 if self._form.format is f64 else f32).dtype, copy=False)

    def on(self, target: Target) -> Packed:
        """The same operand as another CPU would lay it out, for the emulator."""
        form = PackedForm.on(target, self._form.format, self.shape)
        if form == self._form:
            return self
        (*batch, k, n), other = self.shape, Packed(form, allocate(form.nbytes, f"packing shape {self.shape}"))
        plain = np.zeros((prod(batch), *form.padded), self.dtype)
        plain[:, :k, :n] = self.unpack().reshape(len(plain), k, n)
        for rows, block in other._blocks():
            block[...] = plain[:, rows].reshape(block.shape)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        # Stored as the plain array's bits, so that it opens on any CPU and in any later release.
        return _restore, (self.unpack().view(f"u{self._form.format.bytes}"), self._form.format.name)

    def __repr__(self) -> str:
        return f"<tilery.Packed {self._form.format} {self.shape}>"


def _restore(bits: NDArray[Any], format: str) -> Packed | Quantized:
    return pack(bits.view(arrays.numpy_dtype(element(format))))


def pack(b: Any) -> Packed | Quantized:
    """Lay out a (..., K, N) right operand for `matmul` to reuse. Later changes to `b` do not reach the copy."""
    if isinstance(b, Packed | Quantized):
        return b
    (array, address, _owner), target = arrays.matrices(b, "b"), host_target()
    require_operand(array.format, "b")
    if array.format.is_float and is_coded(array.format):
        return _pack_codes(array, address)
    (*batch, k, n), (*steps, row, column) = array.shape, array.strides
    form = PackedForm.on(target, array.format, array.shape)
    size = form.nbytes
    memory = allocate(size, f"packing shape {array.shape}")
    if programs := prod(batch) * ceil_div(k, form.block_k) * ceil_div(n, packing.TASK_COLUMNS):
        source = Matrix(array.format, row, column).storage(k, n)
        kernel = compiled("pack", packing.trace, source, form.panels, target)
        table = np.array(batch_table(batch, (steps, form.array().strides[:-2])), np.int64)
        count = min(threads.get_num_threads(), programs, ceil_div(size, _BYTES_PER_THREAD))
        launch = threads.launcher(kernel, programs, count, size, range(3), (k, n, row, column, form.block_k))
        launch(address, memory, table)
    return Packed(form, memory)


def _pack_codes(array: Array, address: int) -> Quantized:
    def read(index: int, columns: slice) -> Parts:
        matrix = arrays.as_bytes(array, address)[np.unravel_index(index, array.shape[:-2])]
        return Parts(matrix[:, columns] & np.uint8((1 << array.format.bits) - 1), [])

    return Quantized(unscaled(array.format), array.shape, False, read)
