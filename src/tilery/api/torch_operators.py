"""The matmul as `torch.library` operators, so that torch.compile, tracing and CUDA graphs see one opaque step.

A packed or quantized operand is no tensor, so it is passed by its handle. That means nothing in another process.
"""

from typing import Any

import torch
from torch import Tensor

import tilery
from tilery.api import options, shapes
from tilery.errors import TileryError
from tilery.formats import element
from tilery.runtime.arrays import Prepared
from tilery.scaled_formats import find_scaled


def _empty_result(a: Tensor, b: Any, out_dtype: str | None) -> Tensor:
    scaled = find_scaled(getattr(b, "format", None))
    format = options.result_format(element(a.dtype), scaled or element(b.dtype), out_dtype)
    return a.new_empty(shapes.result_shape(tuple(a.shape), tuple(b.shape)), dtype=getattr(torch, format.dtype))


@torch.library.custom_op("tilery::matmul", mutates_args=())
def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, out_dtype: str | None, precision: str
) -> Tensor:
    with torch.no_grad():
        result: Tensor = tilery.matmul(a, b, bias=bias, activation=activation, out_dtype=out_dtype, precision=precision)
    return result


@matmul.register_fake
def _(a: Tensor, b: Tensor, bias: Any, activation: Any, out_dtype: str | None, precision: str) -> Tensor:
    return _empty_result(a, b, out_dtype)


@torch.library.custom_op("tilery::matmul_prepared", mutates_args=())
def matmul_prepared(
    a: Tensor,
    handle: int,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: str | None,
    precision: str,
    stand_in: Tensor | None = None,
) -> Tensor:
    """`stand_in` requires gradients if the operand would. Gradients are for a matrix, with no activation."""
    b = Prepared.find(handle)
    with torch.no_grad():
        result: Tensor = tilery.matmul(a, b, bias=bias, activation=activation, out_dtype=out_dtype, precision=precision)
    return result


@matmul_prepared.register_fake
def _(a: Tensor, handle: int, bias: Any, activation: Any, out_dtype: str | None, *_: Any) -> Tensor:
    return _empty_result(a, Prepared.find(int(handle)), out_dtype)


@torch.library.custom_op("tilery::values", mutates_args=())
def values(handle: int, like: Tensor) -> Tensor:
    """What a prepared operand holds, with the type and device of `like`."""
    return torch.from_numpy(Prepared.find(handle).dequantize()).to(like)


@values.register_fake
def _(handle: int, like: Tensor) -> Tensor:
    return like.new_empty(Prepared.find(int(handle)).shape)


@torch.library.custom_op("tilery::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, stand_in: Tensor) -> Tensor:
    # An operator, so that it fails when a backward pass runs, and not when torch.compile merely traces one.
    raise TileryError(
        "accelerated weights have no gradients. Train before accelerating, or freeze them with "
        "requires_grad_(False), after which inputs and biases get theirs"
    )


@_refuse_gradient.register_fake
def _(gradient: Tensor, stand_in: Tensor) -> Tensor:
    return torch.empty_like(stand_in)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, ctx.handle, bias, ctx.activation, _, _, stand_in = inputs
    ctx.operand = Prepared.find(int(ctx.handle))  # alive until the backward pass
    ctx.a_dtype = a.dtype
    ctx.save_for_backward(bias, stand_in)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.activation or len(ctx.operand.shape) != 2:
        raise TileryError("gradients pass only through a prepared matrix with no activation")
    (bias, stand_in), needs = ctx.saved_tensors, ctx.needs_input_grad
    of_a = (gradient @ values(ctx.handle, gradient.detach()).T).to(ctx.a_dtype) if needs[0] else None
    of_bias = gradient.sum_to_size(bias.shape).to(bias.dtype) if needs[2] else None
    of_weights = _refuse_gradient(gradient, stand_in) if stand_in is not None and needs[6] else None
    return of_a, None, of_bias, None, None, None, of_weights


matmul_prepared.register_autograd(_backward, setup_context=_remember)


def traced_matmul(a: Any, b: Any, bias: Any, activation: Any, out: Any, out_dtype: Any, precision: str) -> Any:
    """`tilery.matmul`, as one step of the graph that PyTorch is recording."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor | Prepared) or callable(activation):
        raise TileryError("while PyTorch traces, matmul takes a tensor, a tensor or prepared b, and a named activation")
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in (a, b, bias)):
        raise TileryError("an operand requires gradients, which matmul does not compute; use torch.no_grad()")
    wanted = out.dtype if out is not None and out_dtype is None else out_dtype
    rest = bias, activation, None if wanted is None else str(wanted), precision
    result = matmul(a, b, *rest) if isinstance(b, Tensor) else matmul_prepared(a, b.handle, *rest)
    return result if out is None else out.copy_(result)
