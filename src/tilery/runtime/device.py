"""A GPU as PyTorch presents it: its memory, its current stream, and which chip it is."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery import codegen
from tilery.catalog import named_target
from tilery.errors import TileryError
from tilery.formats import Format
from tilery.ir import Function
from tilery.runtime import cuda, hip


class Device:
    """There is one for each GPU, so they compare by identity."""

    def __init__(self, tensor: Any) -> None:
        self._torch, self.place = sys.modules["torch"], tensor.device
        self._like, self._is_amd = tensor.new_empty(0), bool(self._torch.version.hip)
        properties = self._torch.cuda.get_device_properties(self.place)
        if not self._is_amd:
            self.target = cuda.target_for(properties.major, properties.minor)
            self.description = f"{properties.name} (sm_{properties.major}{properties.minor}, CUDA {cuda.version()})"
            return
        chip = properties.gcnArchName.partition(":")[0]  # what follows are its xnack and sramecc modes
        try:
            self.target = named_target(chip)
        except TileryError:
            raise TileryError(f"{self.place} is a {chip}, which `tilery targets` does not list; use .cpu()") from None
        self.description = f"{properties.name} ({properties.gcnArchName}, HIP {hip.version()})"

    def current(self) -> Any:
        """A context in which this is the current device."""
        return self._torch.cuda.device(self.place)

    def stream(self) -> Any:
        """Asked at each launch, since the caller may have changed it."""
        return self._torch.cuda.current_stream(self.place)

    def require_not_capturing(self, what: str) -> None:
        if self._torch.cuda.is_current_stream_capturing():
            raise TileryError(f"{what}, which a graph cannot capture; make the same call once before the capture")

    def empty(self, shape: tuple[int, ...], format: Format) -> Any:
        try:
            return self._like.new_empty(shape, dtype=getattr(self._torch, format.dtype))
        except RuntimeError as error:
            raise TileryError(f"{shape} elements cannot be allocated on {self.place}: {error}") from None

    def upload(self, memory: NDArray[Any]) -> Any:
        """A contiguous array's bytes. They have arrived when this returns."""
        host = self._torch.from_numpy(memory.reshape(-1).view(np.uint8))
        return self._like.new_empty(host.shape, dtype=host.dtype).copy_(host)

    def code(self, function: Function) -> bytes:
        """What `load` takes."""
        return codegen.to_binary(codegen.to_llvm(function), self.target) if self._is_amd else cuda.image(function)

    def load(self, code: bytes, name: str) -> hip.Kernel | cuda.Kernel:
        return hip.Kernel(code, name) if self._is_amd else cuda.Kernel(code, name, self.place.index)


_devices: dict[Any, Device] = {}


def device_of(tensor: Any) -> Device:
    if tensor.device not in _devices:
        _devices[tensor.device] = Device(tensor)
    return _devices[tensor.device]
