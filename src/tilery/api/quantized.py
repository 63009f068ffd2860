"""Operands that are kept as codes and scales."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from threading import Lock, Thread
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.api import plane_codec
from tilery.api.plane_codec import Parts
from tilery.catalog import Target
from tilery.formats import element, i8
from tilery.kernels.cpu import planes
from tilery.kernels.cpu.decoding import ordinary_codes
from tilery.kernels.problem import Coding, Matrix
from tilery.lang import ceil_div, round_up
from tilery.runtime import arrays
from tilery.runtime.arrays import Array
from tilery.runtime.host import host_target
from tilery.runtime.memory import allocate
from tilery.runtime.threads import get_num_threads
from tilery.scaled_formats import SCALED, ScaledFormat, unscaled

Reader = Callable[[int, slice], Parts]  # from a matrix's flat position in the batch, and some of its columns
_CHUNK = 1 << 20  # elements that a thread works on at a time


class CodedForm(NamedTuple):
    """Where a quantized operand's codes and scales are. It serves as the operand's signature."""

    coding: Coding
    batch: tuple[int, ...]
    k: int
    n: int  # M, for a left operand, which is stored as its transpose
    is_left: bool

    @staticmethod
    def on(target: Target, format: ScaledFormat, shape: tuple[int, ...], is_left: bool) -> CodedForm:
        k, n = shape[-2:][::-1] if is_left else shape[-2:]
        return CodedForm(planes.coding_for(format, target), shape[:-2], k, n, is_left)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.batch, self.n, self.k) if self.is_left else (*self.batch, self.k, self.n)

    @property
    def matrix_bytes(self) -> int:
        return planes.plane_starts(self.coding, self.k, self.n)[-1]

    @property
    def nbytes(self) -> int:
        return prod(self.batch) * self.matrix_bytes

    def array(self) -> Array:
        """The shape, and the strides of the batches."""
        steps = (prod(self.batch[at + 1 :]) * self.matrix_bytes for at in range(len(self.batch)))
        return Array(self.coding.format.element, self.shape, (*steps, 0, 0))

    def matrix(self, plain: Matrix) -> Matrix:
        return plain._replace(block_k=planes.BLOCK_K, coding=self.coding)

    def chunks(self) -> Iterator[tuple[int, slice]]:
        step = round_up(ceil_div(_CHUNK, round_up(max(self.k, 1), self.coding.format.unit)), 64)
        for index in range(prod(self.batch) if self.k else 0):
            for left in range(0, self.n, step):
                yield index, slice(left, min(left + step, self.n))


def _each_chunk(form: CodedForm, work: Callable[[int, slice], None]) -> None:
    """NumPy and the kernels release the GIL, so Python's threads serve, unless the matrices are small."""
    count = min(get_num_threads(), prod(form.shape) // _CHUNK) if form.k * form.n >= _CHUNK // 16 else 1
    chunks, lock, failures = form.chunks(), Lock(), list[BaseException]()

    def serve() -> None:
        try:
            while not failures:
                with lock:
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                work(*chunk)
        except BaseException as error:  # Ctrl-C too: the others stop after their chunks
            failures.append(error)

    helpers = []
    try:
        with suppress(RuntimeError):  # no more threads can be started, and the caller's is enough
            for _ in range(count - 1):
                (helper := Thread(target=serve)).start()
                helpers.append(helper)
        serve()
    except BaseException as error:
        failures.append(error)
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


class Quantized(arrays.Prepared):
    """An operand in a narrow or block-scaled format, laid out for this CPU's kernels."""

    def __init__(
        self, format: ScaledFormat, shape: tuple[int, ...], is_left: bool, read: Reader, target: Target | None = None
    ) -> None:
        form = CodedForm.on(target or host_target(), format, shape, is_left)
        count, size = prod(form.batch), form.matrix_bytes
        self._memory = allocate(count * size, f"a quantized operand of shape {shape}").reshape(count, size)
        # For floats, every code from the first unusual one up to the sign bit is unusual too.
        ordinary = ordinary_codes(format.element)
        unusual = [code for code, usual in enumerate(ordinary) if not usual]

        found = {"special": False, "tiny": False}

        def store(index: int, columns: slice) -> None:
            parts = read(index, columns)
            plane_codec.write(self._memory[index], form.coding, form.k, form.n, columns, parts)
            suspect = unusual and ((parts.codes & 0x7F).max() >= unusual[0] & 0x7F)
            if suspect and not np.array(ordinary)[parts.codes].all():
                found["special"] = True
            if plane_codec.has_tiny_values(parts, format):
                found["tiny"] = True

        _each_chunk(form, store)
        self._form = form._replace(coding=form.coding._replace(special=found["special"], tiny=found["tiny"]))
        super().__init__(self._form, self._memory)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.shape

    @property
    def format(self) -> str:
        return self._form.coding.format.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """The elements'."""
        format = self._form.coding.format.element
        return arrays.numpy_dtype(format if format.is_float else i8)

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def dequantize(self) -> NDArray[np.float32]:
        """The values that matmul multiplies, as float32."""
        return self._assemble(np.float32, lambda parts, out: plane_codec.values(parts, self._form.coding.format, out))

    def unpack(self) -> NDArray[Any]:
        """The elements without their scales. For an array that was only packed, that is the array, bit for bit."""
        format = self._form.coding.format.element
        if format.is_float:
            return self._assemble(np.uint8, lambda parts, out: np.copyto(out, parts.codes)).view(self.dtype)
        return self._assemble(
            np.int8, lambda parts, out: np.copyto(out, np.array(format.values(), np.int8)[parts.codes])
        )

    def on(self, target: Target) -> Quantized:
        """The same operand as another chip would lay it out, for the emulator."""
        return Quantized(self._form.coding.format, self.shape, self._form.is_left, self._read, target)

    def _read(self, index: int, columns: slice) -> Parts:
        return plane_codec.read(self._memory[index], self._form.coding, self._form.k, self._form.n, columns)

    def _assemble(self, dtype: Any, convert: Callable[[Parts, NDArray[Any]], object]) -> NDArray[Any]:
        result = np.empty((len(self._memory), *self.shape[-2:]), dtype)
        by_columns = result.mT if self._form.is_left else result

        def fill(index: int, columns: slice) -> None:
            convert(self._read(index, columns), by_columns[index, :, columns])

        _each_chunk(self._form, fill)
        return result.reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        # Stored as plain codes and scales, so that it opens on any CPU and in any later release.
        form = self._form
        matrices = [
            tuple(self._read(index, slice(0, form.n))) for index in range(len(self._memory) * bool(form.k * form.n))
        ]
        return _restore, (self.format, self.shape, form.is_left, matrices)

    def __repr__(self) -> str:
        return f"<tilery.Quantized {self.format} {self.shape}, K on axis {-1 if self._form.is_left else -2}>"


def _restore(name: str, shape: tuple[int, ...], is_left: bool, matrices: list[Any]) -> Quantized:
    def read(index: int, columns: slice) -> Parts:
        codes, levels = matrices[index]
        return Parts(codes[:, columns], [level[:, columns] for level in levels])

    return Quantized(SCALED.get(name) or unscaled(element(name)), shape, is_left, read)
