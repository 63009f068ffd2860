"""Searches on the hardware for `tilery tune`, which has to make its own operands."""

from importlib import import_module
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilery.api.tuning import matmul
from tilery.api.tuning.search import Tuning
from tilery.api.user import Kernel
from tilery.catalog import Target
from tilery.cli import operands
from tilery.cli.options import Product
from tilery.errors import TileryError
from tilery.formats import Format, element
from tilery.runtime.arrays import numpy_dtype
from tilery.runtime.device import device_of
from tilery.runtime.host import resolve_target
from tilery.runtime.memory import allocate

GPU_DRIVERS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")


def find_gpu(target: Target) -> Any:
    """PyTorch's device for a GPU of this kind, if there is one. PyTorch is slow to load, so look for a driver first."""
    if not (any(Path(each).exists() for each in GPU_DRIVERS) and find_spec("torch")):
        return None
    torch = import_module("torch")
    tensors = (torch.empty(0).to(f"cuda:{index}") for index in range(torch.cuda.device_count()))
    return next((each.device for each in tensors if device_of(each).target is target), None)


def _moved(operand: Any, gpu: Any) -> Any:
    if gpu is None or not isinstance(operand, np.ndarray):
        return operand
    torch = import_module("torch")
    return torch.from_numpy(operand.view(f"i{operand.itemsize}")).view(getattr(torch, operand.dtype.name)).to(gpu)


def _fetched(result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return result
    return result.cpu().view(import_module("torch").uint8).numpy().view(numpy_dtype(element(result.dtype)))


def of_matmul(case: Product, target: str, b_layout: str, seconds: float, gpu: Any) -> Tuning:
    made = operands.make(case, resolve_target(target), b_layout, emulated=False)
    options: dict[str, Any] = made.options | {"bias": _moved(made.options["bias"], gpu), "seconds": seconds}
    return matmul.tune(
        _moved(made.a, gpu), _moved(made.b, gpu), **options, check=lambda got: made.check(_fetched(got))[1]
    )


def of_kernel(
    kernel: Kernel, target: str, types: dict[str, str], values: dict[str, Any], seconds: float, gpu: Any
) -> Tuning:
    signature, sizes = kernel.signature, kernel.sizes | values
    if missing := [axis for axis in signature.axes if axis not in sizes]:
        raise TileryError(f"tuning needs every size; add --set {','.join(f'{axis}=N' for axis in missing)}")
    formats: list[Format] = [each.format for each in kernel.compile(target, types, **values).variant.operands]
    shapes, rng = [[sizes[axis] for axis in axes] for axes in signature.arrays.values()], np.random.default_rng(0)
    if any(prod(shape) > operands.MOST_ELEMENTS for shape in shapes):
        raise TileryError("tune makes arrays of up to 2^28 elements; use smaller sizes")
    allocate(sum(prod(shape) * each.bytes for each, shape in zip(formats, shapes, strict=True)), "tuning these arrays")
    arrays = [_moved(operands.random(rng, format, *shape), gpu) for format, shape in zip(formats, shapes, strict=True)]
    return kernel.tune(
        *arrays, seconds=seconds, **{name: values[name] for name in values if name not in signature.axes}
    )
