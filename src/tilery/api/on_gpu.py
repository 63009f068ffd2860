"""`tilery.matmul` for tensors on a GPU: on their own device, and on its current stream."""

from __future__ import annotations

from collections.abc import Hashable
from math import gcd
from typing import Any
from weakref import WeakKeyDictionary

from tilery.api import options
from tilery.api.call import Call, prepare
from tilery.api.gpu_launch import Launcher, trusted_launcher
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

_uploads: WeakKeyDictionary[Prepared, dict[Device, tuple[Signature, Any]]] = WeakKeyDictionary()


class GpuCall(Call):
    def _launcher(self, problem: Problem) -> Door:
        wanted = options.for_gpu(self.wanted or winners.for_matmul(problem, self.target, 1), self.target)
        launchers: dict[Hashable, Launcher] = {}
        names = ("a", "b", "out", "bias")[: 3 + bool(problem.bias)]

        def run(device: Device, *addresses: int) -> None:
            placed = dict(zip(names, addresses, strict=False))
            key = device, *(gcd(address, 16) for address in placed.values())
            if key not in launchers:
                launchers[key] = trusted_launcher(device, plan(problem.at(placed), self.target, wanted))
            launchers[key](*placed.values())

        return run


def matmul_on_gpu(
    a: Any, b: Any, bias: Any, activation: Any, out: Any, out_dtype: Any, precision: str, schedule: Any
) -> Any:
    given = {"a": a, "b": b, "bias": bias, "out": out if out is None else arrays.require_writable(out)}
    borrowed = [name for name, each in given.items() if dlpack.is_on_gpu(each)]
    on_gpu = (each for name, each in given.items() if name in borrowed or getattr(each, "is_cuda", False))
    device = device_of(next(on_gpu))
    with device.current():
        signatures, addresses, _owners = zip(
            *(device.borrow(x, name) if name in borrowed else inspect_on(device, name, x) for name, x in given.items()),
            strict=True,
        )
        call = prepare(
            *signatures,
            options.activation_from(activation),
            None if out_dtype is None else element(out_dtype),
            options.precision_from(precision),
            options.schedule_from(schedule),
            device.target,
            1,
            GpuCall,
        )
        result = _run(device, call, out, *addresses)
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


def inspect_on(device: Device, name: str, operand: Any) -> tuple[Signature | None, int, object]:
    if operand is None:
        return None, 0, None
    if isinstance(operand, Prepared):
        signature, tensor = _uploaded(device, operand)
        tensor.record_stream(device.stream())  # so that its memory is not reused while a kernel still reads it
        return signature, tensor.data_ptr(), tensor
    if not arrays.is_tensor(operand) or operand.device != device.place:
        where = f"on {operand.device}" if arrays.is_tensor(operand) else f"a {type(operand).__name__}"
        raise TileryError(f"{name} is {where}, but another operand is on {device.place}; make it a tensor there")
    return arrays.inspect_tensor(operand, name)


def _uploaded(device: Device, operand: Prepared) -> tuple[Signature, Any]:
    """What `pack`, `quantize` or `load` made. It is copied to each device once, and freed there with the original."""
    copies = _uploads.setdefault(operand, {})
    if device not in copies:
        device.require_not_capturing("packed or quantized weights are copied to the GPU on their first use")
        laid = for_gpu(operand)
        if isinstance(laid, GpuQuantized):
            copies[device] = laid.form, device.upload(laid.memory)
        else:
            copies[device] = (laid.dtype, laid.shape, laid.strides), device.upload(laid.mT)
    return copies[device]
