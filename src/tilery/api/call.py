"""Everything about a matmul call that depends only on its operands' signatures, worked out once."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tilery.api import amx, deep, options, shapes
from tilery.api.quantized import CodedForm
from tilery.api.shapes import Form
from tilery.api.tuning import winners
from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.kernels.cpu import matmul
from tilery.kernels.epilogue import Activation
from tilery.kernels.problem import Problem
from tilery.runtime import arrays, threads
from tilery.runtime.arrays import Array, Signature
from tilery.runtime.entry import Door
from tilery.runtime.host import host_target
from tilery.runtime.jit import compiled
from tilery.runtime.memory import address_of


@dataclass
class Call:
    a: Array
    b: Array
    bias: Array | None
    result: Array
    forms: tuple[Form | None, Form | None]
    activation: Activation | None
    precision: str
    wanted: options.AnySchedule | None
    target: Target
    most_threads: int

    def __post_init__(self) -> None:
        problem = shapes.to_problem(self.a, self.b, self.result, self.bias, self.forms)
        self.problem = problem = problem._replace(activation=self.activation, precision=self.precision)
        self.new_result = arrays.allocator(self.result)
        self.run: Door = lambda *_: None  # takes a, b, out and bias
        if 0 not in self.result.shape:
            self.run = self._launcher(problem)

    def _launcher(self, problem: Problem) -> Door:
        wanted = self.wanted or winners.for_matmul(problem, self.target, self.most_threads)
        if parts := deep.parts_of(self, wanted):
            return deep.launcher(self, parts)
        plan = amx.plan_to_run(problem, self.target, self.most_threads, options.for_cpu(wanted, self.target))
        self._table = np.array(plan.batch_table, np.int64)
        kernel = compiled("matmul", matmul.trace, plan.recipe)
        numbers = address_of(self._table), *plan.geometry
        return threads.launcher(kernel, plan.programs, plan.threads, plan.work, plan.operand_order, numbers)

    @cached_property
    def into_new(self) -> Call:
        """The same call with a fresh contiguous result."""
        return replace(self, result=arrays.contiguous(self.result.format, self.result.shape, self.result.is_torch))

    @cached_property
    def _reaches(self) -> tuple[int, ...]:
        low, high = self.result.span()
        inputs = zip((self.a, self.b, self.bias), (*self.forms, None), strict=True)
        spans = [each.span() if each and not form else None for each, form in inputs]
        return tuple(bound for span in spans for bound in ((span[0] - high, span[1] - low) if span else (0, 0)))

    def overlaps(self, out: int, a: int, b: int, bias: int) -> bool:
        """Whether writing the result at address `out` might change an input."""
        a_low, a_high, b_low, b_high, bias_low, bias_high = self._reaches
        return a_low < out - a < a_high or b_low < out - b < b_high or bias_low < out - bias < bias_high


def _describe(signature: Signature, name: str) -> Array:
    if not isinstance(signature, Form):
        return arrays.describe(signature, name)
    if name == ("a" if isinstance(signature, CodedForm) and signature.is_left else "b"):
        return signature.array()
    if isinstance(signature, CodedForm) and signature.coding.format.scales and name in ("a", "b"):
        raise TileryError(
            f"{name} was quantized along its other axis; blocks must run along K: axis={int(name == 'a')}"
        )
    raise TileryError(f"{name} is packed, but only b can be; pass {name}.dequantize()")


@lru_cache(maxsize=4096)
def prepare(
    a_signature: Signature,
    b_signature: Signature,
    bias_signature: Signature | None,
    out_signature: Signature | None,
    activation: str | Activation | None,
    out_dtype: Any,
    precision: str,
    wanted: options.AnySchedule | None,
    stand_in: Target | None,
    chosen_threads: int | None,
    kind: type[Call] = Call,
) -> Call:
    """`stand_in` and `chosen_threads` are the settings that differ from their defaults, which never change."""
    target, most_threads = stand_in or host_target(), chosen_threads or threads.get_num_threads()

    a, b = _describe(a_signature, "a"), _describe(b_signature, "b")
    a_form, b_form = (each if isinstance(each, Form) else None for each in (a_signature, b_signature))
    a_format, b_format = (
        form.coding.format if isinstance(form, CodedForm) else array.format
        for form, array in ((a_form, a), (b_form, b))
    )
    bias = _describe(bias_signature, "bias") if bias_signature else None
    out = _describe(out_signature, "out") if out_signature else None
    format = options.result_format(a_format, b_format, out_dtype, out.format if out else None)
    shape = shapes.result_shape(a.shape, b.shape)
    if out and out.shape != shape:
        raise TileryError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out and out.overlaps_itself():
        raise TileryError(f"out's strides {out.strides} put several elements in one place; pass a copy of it")
    result = out or arrays.contiguous(format, shape, a.is_torch or b.is_torch)
    if result.span()[1] >= 1 << 47:
        raise TileryError(f"a result of shape {shape} is larger than any memory")
    fused = options.activation_from(activation)
    options.check_epilogue(bias.format if bias else None, fused, format)
    return kind(
        a, b, bias, result, (a_form, b_form), fused, options.precision_from(precision), wanted, target, most_threads
    )
