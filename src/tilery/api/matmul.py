"""`tilery.matmul`. A warm call only reads its operands' signatures, looks up their plan and runs it."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from numpy import ndarray

from tilery.api import options
from tilery.api.call import Call, prepare
from tilery.errors import TileryError
from tilery.formats import element
from tilery.lang import Tile
from tilery.runtime import threads
from tilery.runtime.arrays import (
    PLAIN_TENSORS,
    Prepared,
    Signature,
    inspect,
    inspect_tensor,
    is_tracing,
    new_tensor_address,
    note_written,
    require_writable,
)
from tilery.runtime.dlpack import is_on_gpu
from tilery.runtime.host import stand_in
from tilery.runtime.memory import address_of


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | Callable[[Tile], Tile] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    schedule: options.AnySchedule | Mapping[str, int | str] | None = None,
    emulate: str | None = None,
) -> Any:
    """activation(a @ b + bias), with the shapes and broadcasting of `numpy.matmul`.

    `b` may come from `pack` or `load`, and either from `quantize`.
    Floats are summed in f32 (f64 in f64) and 8-bit integers in i32.
    `activation` is "relu", "gelu", "gelu_tanh", "silu" or a function over tiles. `precision` may
    permit rounding the inputs, and `out` may overlap them.
    `emulate` names a target whose kernel runs in the emulator instead. Every refusal is a `TileryError`.
    """
    planner: Callable[..., Call] = prepare
    if emulate is not None:
        from tilery.api.emulated import emulating

        planner, a, b, bias = emulating(emulate, a, b, bias)
    # The owners keep converted operands alive until the kernel has run. The commonest cases are spelled out
    # here, because each function call costs a tenth of a small product.
    if type(a) is ndarray:
        a_signature: Signature = a.dtype, a.shape, a.strides
    elif is_tracing(a):
        from tilery.api.torch_operators import traced_matmul

        if emulate is not None or schedule is not None:
            raise TileryError("a graph that PyTorch records cannot hold emulate or schedule; call matmul outside it")
        return traced_matmul(a, b, bias, activation, out, out_dtype, precision)
    elif type(a) in PLAIN_TENSORS and a.is_cpu:
        a_signature, a, _a_owner = inspect_tensor(a, "a")
    elif emulate is None and _is_for_gpu(a, b, out):
        return _on_gpu()(a, b, bias, out, activation, out_dtype, precision, schedule)
    else:
        a_signature, a, _a_owner = inspect(a, "a")
    if type(b) is ndarray:
        b_signature: Signature = b.dtype, b.shape, b.strides
    else:
        b_signature, b, _b_owner = b.operand if isinstance(b, Prepared) else inspect(b, "b")
    if bias is None:
        bias_signature, bias = None, 0
    elif type(bias) is ndarray:
        bias_signature = bias.dtype, bias.shape, bias.strides
    else:
        bias_signature, bias, _bias_owner = inspect(options.bias_from(bias), "bias")
    if out is None:
        out_signature = None
    else:
        out_signature, out_address, _ = inspect(require_writable(out), "out")
    if type(precision) is not str:
        options.precision_from(precision)
    call = planner(
        a_signature,
        b_signature,
        bias_signature,
        out_signature,
        activation if activation is None or type(activation) is str else options.activation_from(activation),
        None if out_dtype is None else element(out_dtype),
        precision,
        None if schedule is None else options.schedule_from(schedule),
        stand_in(),
        threads.chosen,
    )
    if out is not None:
        _run_into(out, out_address, call, a, b, bias)
        return out
    try:
        result = call.new_result()
    except (MemoryError, RuntimeError, ValueError) as error:
        raise TileryError(f"a result of shape {call.result.shape} cannot be allocated: {error}") from None
    if type(result) is ndarray:
        call.run(a, b, result, bias)
        return result if result.ndim else result[()]
    call.run(a, b, new_tensor_address(result), bias)
    return result


@cache
def _on_gpu() -> Callable[..., Any]:
    """Loaded on first use. An import statement in each call would cost a microsecond."""
    from tilery.api.on_gpu import matmul_on_gpu

    return matmul_on_gpu


def _is_for_gpu(a: Any, b: Any, out: Any) -> bool:
    if getattr(a, "is_cuda", False) or getattr(b, "is_cuda", False) or is_on_gpu(a):
        return True
    return isinstance(a, Prepared) and (is_on_gpu(b) or getattr(out, "is_cuda", False))


def _run_into(out: Any, address: int, call: Call, a: Any, b: Any, bias: Any) -> None:
    """The inputs are addresses or NumPy arrays."""
    if call.overlaps(
        address,
        address_of(a) if type(a) is ndarray else a,
        address_of(b) if type(b) is ndarray else b,
        address_of(bias) if type(bias) is ndarray else bias,
    ):
        apart = call.into_new.new_result()
        call.into_new.run(a, b, inspect(apart, "out")[1], bias)
        out[...] = apart
        return
    call.run(a, b, address, bias)
    if type(out) is not ndarray and call.result.is_torch:
        note_written(out)
