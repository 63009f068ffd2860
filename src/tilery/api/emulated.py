"""`tilery.matmul(..., emulate=TARGET)`: the same call, with that target's kernels run in the emulator."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from tilery import emulator
from tilery.api import deep, options
from tilery.api.call import Call, prepare
from tilery.api.gpu_operands import for_gpu
from tilery.api.packed import Packed
from tilery.api.quantized import Quantized
from tilery.api.shapes import Form
from tilery.catalog import Target
from tilery.emulator import Buffer
from tilery.emulator.buffers import Role
from tilery.errors import TileryError
from tilery.formats import u8
from tilery.kernels import choice
from tilery.kernels.cpu import matmul, schedule
from tilery.kernels.problem import Problem
from tilery.runtime import arrays
from tilery.runtime.arrays import Array
from tilery.runtime.entry import Door
from tilery.runtime.host import resolve_target
from tilery.runtime.memory import address_of

MOST_PRODUCTS, MOST_ELEMENTS = 1 << 36, 1 << 27
CORES = 256  # of an emulated CPU. Its tasks run as one cohort, so more of them take less time.
_OPERANDS = ("a", "b", "out", "bias")


def emulated_target(name: object) -> Target:
    if not isinstance(name, str):
        raise TileryError(f"emulate takes a target's name, such as 'gfx942', not {name!r}")
    return resolve_target(name)


def emulating(name: object, a: Any, b: Any, bias: Any) -> tuple[Callable[..., Call], Any, Any, Any]:
    """What stands in for `prepare`, and the operands as that target would hold them."""
    target = emulated_target(name)

    def prepare_emulated(*call: Any) -> Call:
        return prepare(*call[:-2], target, CORES, EmulatedCall)

    return prepare_emulated, _laid_out(a, target), _laid_out(b, target), _laid_out(bias, target)


def require_within_limits(batch: tuple[int, ...], m: int, n: int, k: int) -> None:
    if prod(batch) * m * n * k > MOST_PRODUCTS or max(prod(batch) * m * n, m * k, k * n) > MOST_ELEMENTS:
        raise TileryError(
            "the emulator takes up to 2^36 multiply-adds, and 2^27 elements in a matrix or the whole result, which "
            f"{'x'.join(map(str, (*batch, m, n, k)))} exceeds; emulate a part of the product"
        )


def _laid_out(operand: Any, target: Target) -> Any:
    if isinstance(operand, Packed | Quantized):
        return operand.on(target) if target.is_cpu else for_gpu(operand)
    if isinstance(operand, np.ndarray) and not (target.is_cpu or operand.flags.aligned):
        return operand.copy()  # as an upload would: a GPU's elements are always aligned
    return operand


class EmulatedCall(Call):
    def _launcher(self, problem: Problem) -> Door:
        require_within_limits(problem.batch, *problem[:3])
        if parts := deep.parts_of(self, self.wanted):
            return deep.launcher(self, parts)

        def run(*operands: Any) -> None:
            described = zip(operands, (self.a, self.b, self.result, self.bias), (*self.forms, None, None), strict=True)
            roles: tuple[Role, ...] = "input", "input", "output", "input"
            buffers = {
                name: _buffer(given, array, form, role)
                for name, role, (given, array, form) in zip(_OPERANDS, roles, described, strict=True)
                if array
            }
            (self._on_cpu if self.target.is_cpu else self._on_gpu)(
                problem, buffers, prod((*problem.batch, *problem[:3]))
            )

        return run

    def _on_cpu(self, problem: Problem, buffers: dict[str, Buffer], products: int) -> None:
        plan = schedule.plan(problem, self.target, self.most_threads, options.for_cpu(self.wanted, self.target))
        pointers = [buffers.get(_OPERANDS[at]) for at in plan.operand_order]
        arguments = [*pointers, Buffer(np.array(plan.batch_table, np.int64), "input"), *plan.geometry]
        emulator.run(_cpu_kernel(plan.recipe), arguments, plan.programs, multiply_adds=products)

    def _on_gpu(self, problem: Problem, buffers: dict[str, Buffer], products: int) -> None:
        problem = problem.at({name: address_of(buffer.array) for name, buffer in buffers.items()})
        plan = choice.plan(problem, self.target, options.for_gpu(self.wanted, self.target)).in_size_class()
        function = _gpu_kernel(plan)
        buffers["workspace"] = Buffer(np.zeros(plan.workspace_bytes, np.uint8), "workspace", aligned=True)
        for programs, numbers in plan.launches:
            given = {**buffers, **numbers, "out": buffers["out"] if numbers.get("finishing", 1) else None}
            arguments = {name: given[name] for name in function.param_names}
            emulator.run(function, arguments, programs, multiply_adds=products)

    def overlaps(self, out: int, a: int, b: int, bias: int) -> bool:
        """Inputs are copied, so nothing overlaps. But a GPU cannot write elements that are not aligned."""
        size = self.result.format.bytes
        return not self.target.is_cpu and any(each % size for each in (out, *self.result.strides))


_cpu_kernel = lru_cache(maxsize=16)(matmul.trace)
_gpu_kernel = lru_cache(maxsize=16)(choice.trace)


def _buffer(given: Any, array: Array, form: Form | None, role: Role) -> Buffer:
    if form:
        array = arrays.contiguous(u8, (form.nbytes,))
    address = address_of(given) if isinstance(given, np.ndarray) else given
    return Buffer(arrays.as_bytes(array, address, writable=role == "output"), role)
