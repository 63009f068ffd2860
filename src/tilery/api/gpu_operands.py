"""Quantized operands in the form that GPU kernels read. `kernels.gpu.memory` describes it."""

from math import prod
from typing import Any

import numpy as np

from tilery.api.packed import Packed
from tilery.api.plane_codec import Bytes, Parts
from tilery.api.quantized import CodedForm, Quantized, Reader
from tilery.kernels.gpu.memory import Planes
from tilery.kernels.problem import Coding
from tilery.runtime.arrays import Prepared
from tilery.runtime.memory import allocate
from tilery.scaled_formats import ScaledFormat


class GpuForm(CodedForm):
    @staticmethod
    def of(format: ScaledFormat, shape: tuple[int, ...], is_left: bool) -> GpuForm:
        k, n = shape[-2:][::-1] if is_left else shape[-2:]
        return GpuForm(Coding(format, 0, 0), shape[:-2], k, n, is_left)  # it has no panels

    @property
    def planes(self) -> Planes:
        return Planes(self.coding.format, self.k, self.n)

    @property
    def matrix_bytes(self) -> int:
        return self.planes.starts[-1]


class GpuQuantized(Prepared):
    """The bytes that go to a GPU, while they are still on the host."""

    def __init__(self, form: GpuForm, read: Reader) -> None:
        self.form, self.memory = form, allocate(form.nbytes, f"a quantized operand of shape {form.shape}")
        matrices = self.memory.reshape(prod(form.batch), form.matrix_bytes)
        for index, columns in form.chunks():
            _write(matrices[index], form.planes, columns, read(index, columns))
        super().__init__(form, self.memory)


def _write(memory: Bytes, planes: Planes, columns: slice, parts: Parts) -> None:
    codes = np.zeros((columns.stop - columns.start, planes.depth), np.uint8)
    codes[:, : planes.k] = parts.codes.T
    memory[: planes.outer * planes.row_bytes].reshape(planes.outer, -1)[columns] = _end_to_end(
        codes, planes.format.element.bits
    )
    for level, start, given in zip(planes.format.levels, planes.starts, parts.levels, strict=False):
        size = planes.blocks(level) * planes.width * level.format.bytes
        memory[start : start + size].view(given.dtype).reshape(-1, planes.width)[: len(given), columns] = given


def _end_to_end(codes: Bytes, bits: int) -> Bytes:
    if bits == 8:
        return codes
    fours = sum((codes[:, at::4].astype("<u4") & (1 << bits) - 1) << at * bits for at in range(4))
    return np.ascontiguousarray(fours, "<u4")[..., None].view(np.uint8)[..., : bits // 2].reshape(len(codes), -1)


def laid_out(operand: Quantized) -> GpuQuantized:
    form = operand.operand[0]
    assert isinstance(form, CodedForm)
    return GpuQuantized(GpuForm.of(form.coding.format, form.shape, form.is_left), operand._read)


def for_gpu(operand: Any) -> Any:
    """What `pack`, `quantize` or `load` made, as a GPU takes it. Anything else is passed through."""
    if isinstance(operand, Packed):  # with K contiguous, which needs no transposing on the way in
        return np.ascontiguousarray(operand.unpack().mT).mT
    return laid_out(operand) if isinstance(operand, Quantized) else operand
