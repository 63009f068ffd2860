"""`tilery.matmul`. A warm call only reads its operands' signatures, looks up their plan and runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilery.api import options
from tilery.api.call import Call, prepare
from tilery.catalog import named_target
from tilery.errors import TileryError
from tilery.formats import element
from tilery.kernels.cpu.schedule import Schedule
from tilery.lang import Tile
from tilery.runtime.arrays import inspect, new_tensor_address, note_written, require_writable
from tilery.runtime.host import host_target
from tilery.runtime.memory import address_of
from tilery.runtime.threads import get_num_threads

_ABSENT = (None, 0, None)


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | Callable[[Tile], Tile] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    schedule: Schedule | Mapping[str, int] | None = None,
    emulate: str | None = None,
) -> Any:
    """activation(a @ b + bias), with the shapes and broadcasting of `numpy.matmul`.

    `b` may come from `pack`. Floats are summed in f32 (f64 in f64) and 8-bit integers in i32.
    `activation` is "relu", "gelu", "gelu_tanh", "silu" or a function over tiles. `precision` may
    permit rounding the inputs, and `out` may overlap them. Every refusal is a `TileryError`.
    """
    if emulate is not None:
        raise TileryError(
            f"there is no emulator yet; compile_matmul({named_target(emulate).name!r}, ...) shows the code"
        )
    # The owners keep converted operands alive until the kernel has run.
    a_signature, a_address, _a_owner = inspect(a, "a")
    b_signature, b_address, _b_owner = inspect(b, "b")
    bias_signature, bias_address, _bias_owner = _ABSENT if bias is None else inspect(bias, "bias")
    out_signature, out_address = None, 0
    if out is not None:
        require_writable(out)
        out_signature, out_address, _ = inspect(out, "out")
    if schedule is not None:
        schedule = options.schedule_from(schedule)
    fused = activation if activation is None or type(activation) is str else options.activation_from(activation)
    if type(precision) is not str:
        options.precision_from(precision)
    if out_dtype is not None:
        out_dtype = element(out_dtype)
    target, threads = host_target(), get_num_threads()
    call = prepare(
        a_signature, b_signature, bias_signature, out_signature, fused, out_dtype, precision, schedule, target, threads
    )
    if out is None:
        result = _run_into_new(call, a_address, b_address, bias_address)
        return result if call.result.shape or call.result.is_torch else result[()]
    if call.overlaps(out_address, a_address, b_address, bias_address):
        out[...] = _run_into_new(call.into_new, a_address, b_address, bias_address)
        return out
    call.run(a_address, b_address, out_address, bias_address)
    if call.result.is_torch:
        note_written(out)
    return out


def _run_into_new(call: Call, a: int, b: int, bias: int) -> Any:
    try:
        result = call.new_result()
    except (MemoryError, RuntimeError, ValueError) as error:
        raise TileryError(f"a result of shape {call.result.shape} cannot be allocated: {error}") from None
    call.run(a, b, new_tensor_address(result) if call.result.is_torch else address_of(result), bias)
    return result
