"""`tilery.matmul` for tensors on a GPU: on their own device, and on its current stream."""

from collections.abc import Hashable
from math import gcd
from typing import Any
from weakref import WeakKeyDictionary

from tilery.api import options
from tilery.api.call import Call, prepare
from tilery.api.gpu_launch import trusted_launcher
from tilery.api.gpu_operands import GpuQuantized, for_gpu
from tilery.api.tuning import winners
from tilery.errors import TileryError
from tilery.formats import element
from tilery.kernels.choice import plan
from tilery.kernels.problem import Problem
from tilery.runtime import arrays, dlpack
from tilery.runtime.arrays import Prepared, Signature
from tilery.runtime.device import Device, device_of
from tilery.runtime.entry import Door

# Each copy with the streams that have used it.
_uploads: WeakKeyDictionary[Prepared, dict[Device, tuple[Signature, Any, set[int]]]] = WeakKeyDictionary()
_NAMES = "a", "b", "out", "bias"
_ABSENT = None, 0, None


class GpuCall(Call):
    def _launcher(self, problem: Problem) -> Door:
        wanted = options.for_gpu(self.wanted or winners.for_matmul(problem, self.target, 1), self.target)
        launchers: dict[Hashable, Door] = {}
        count = len(problem.matrices)

        def run(device: Device, a: int, b: int, out: int, bias: int) -> None:
            addresses = (a, b, out, bias)[:count]
            key = (device, *(gcd(each, 16) for each in addresses)) if (a | b | out | bias) % 16 else device
            if key not in launchers:
                placed = problem.at(dict(zip(_NAMES, addresses, strict=False)))
                launchers[key] = trusted_launcher(device, plan(placed, self.target, wanted))
            launchers[key](device.stream_handle(), *addresses)

        return run


def matmul_on_gpu(a: Any, b: Any, bias: Any, out: Any, *settings: Any) -> Any:
    """`settings` are the activation, out_dtype, precision and schedule."""
    given = a, b, out if out is None else arrays.require_writable(out), bias
    is_plain = type(a) in arrays.PLAIN_TENSORS and a.is_cuda
    device = device_of(a if is_plain else next(x for x in given if getattr(x, "is_cuda", False) or dlpack.is_on_gpu(x)))
    if not device.is_current():
        with device.current():
            return matmul_on_gpu(a, b, bias, out, *settings)
    borrowed: list[object] = []
    a_signature, a, _a_owner = inspect_on(device, "a", a, borrowed)
    b_signature, b, _b_owner = inspect_on(device, "b", b, borrowed)
    bias_signature, bias, _bias_owner = _ABSENT if bias is None else inspect_on(device, "bias", bias, borrowed)
    out_signature, address, _out_owner = _ABSENT if out is None else inspect_on(device, "out", out, borrowed)
    activation, out_dtype, precision, schedule = settings
    call = prepare(
        a_signature,
        b_signature,
        bias_signature,
        out_signature,
        None if activation is None else options.activation_from(activation),
        None if out_dtype is None else element(out_dtype),
        options.precision_from(precision),
        None if schedule is None else options.schedule_from(schedule),
        device.target,
        1,
        GpuCall,
    )
    result = _run(device, call, out, a, b, bias, address)
    if borrowed and not device.is_capturing():
        device.stream().synchronize()  # their library knows nothing of this stream, and may reuse their memory
    return result


def _run(device: Device, call: Call, out: Any, a: int, b: int, bias: int, address: int) -> Any:
    if out is not None and not call.overlaps(address, a, b, bias):
        call.run(device, a, b, address, bias)
        arrays.note_written(out)
        return out
    call = call if out is None else call.into_new
    result = device.empty(call.result.shape, call.result.format)
    call.run(device, a, b, result.data_ptr(), bias)
    return result if out is None else out.copy_(result)


def inspect_on(
    device: Device, name: str, operand: Any, borrowed: list[object] | None = None
) -> tuple[Signature | None, int, object]:
    """Other libraries' arrays are taken only if they can be noted in `borrowed`."""
    if arrays.is_tensor(operand) and operand.device == device.place:
        return arrays.inspect_tensor(operand, name)
    if isinstance(operand, Prepared):
        return _uploaded(device, operand)
    if operand is None:
        return _ABSENT
    if borrowed is not None and dlpack.is_on_gpu(operand):
        borrowed.append(operand)
        return device.borrow(operand, name)
    where = f"on {operand.device}" if arrays.is_tensor(operand) else f"a {type(operand).__name__}"
    raise TileryError(f"{name} is {where}, but another operand is on {device.place}; make it a tensor there")


def _uploaded(device: Device, operand: Prepared) -> tuple[Signature, int, object]:
    """What `pack`, `quantize` or `load` made. It is copied to each device once, and freed there with the original."""
    copies = _uploads.get(operand) or _uploads.setdefault(operand, {})
    if device not in copies:
        device.require_not_capturing("packed or quantized weights are copied to the GPU on their first use")
        laid = for_gpu(operand)
        if isinstance(laid, GpuQuantized):
            copies[device] = laid.form, device.upload(laid.memory), set()
        else:
            copies[device] = (laid.dtype, laid.shape, laid.strides), device.upload(laid.mT), set()
    signature, tensor, streams = copies[device]
    if (stream := device.stream_handle()) not in streams:
        tensor.record_stream(device.stream())  # so that its memory is not reused while a kernel still reads it
        streams.add(stream)
    return signature, tensor.data_ptr(), tensor
