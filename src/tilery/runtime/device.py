"""A GPU as PyTorch presents it: its memory, its current stream, and which chip it is."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery import codegen
from tilery.catalog import named_target
from tilery.errors import TileryError, missing_extra
from tilery.formats import Format, u8
from tilery.ir import Function
from tilery.runtime import cuda, dlpack, hip
from tilery.runtime.arrays import is_tensor


class Device:
    """There is one for each GPU, so they compare by identity."""

    def __init__(self, index: int) -> None:
        try:
            self._torch = import_module("torch")
            properties = self._torch.cuda.get_device_properties(index)
        except ImportError:
            raise missing_extra("PyTorch, which holds results on a GPU,", "torch") from None
        except (AssertionError, RuntimeError) as error:
            raise TileryError(f"PyTorch cannot use GPU {index} ({error}); install its CUDA or ROCm build") from None
        self.index = index
        self.place, self._is_amd = self._torch.device("cuda", index), bool(self._torch.version.hip)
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

    def is_current(self) -> bool:
        return bool(self._torch._C._cuda_getDevice() == self.index)

    def stream_handle(self) -> int:
        """That of `stream`, by the quick way that PyTorch's own compiler takes."""
        return self._torch._C._cuda_getCurrentRawStream(self.index)  # type: ignore[no-any-return]

    def stream(self) -> Any:
        """Asked at each launch, since the caller may have changed it."""
        return self._torch.cuda.current_stream(self.place)

    def is_capturing(self) -> bool:
        return bool(self._torch.cuda.is_current_stream_capturing())

    def require_not_capturing(self, what: str) -> None:
        if self.is_capturing():
            raise TileryError(f"{what}, which a graph cannot capture; make the same call once before the capture")

    def empty(self, shape: tuple[int, ...], format: Format) -> Any:
        try:
            return self._torch.empty(size=shape, dtype=getattr(self._torch, format.dtype), device=self.place)
        except RuntimeError as error:
            raise TileryError(f"{shape} elements cannot be allocated on {self.place}: {error}") from None

    def upload(self, memory: NDArray[Any]) -> Any:
        """A contiguous array's bytes. They have arrived when this returns."""
        return self.empty((memory.nbytes,), u8).copy_(self._torch.from_numpy(memory.reshape(-1).view(np.uint8)))

    def borrow(self, array: Any, name: str) -> tuple[tuple[Any, ...], int, object]:
        """Another library's array. Its producer orders its own work on it before the current stream's."""
        stream = self.stream_handle()
        if self._is_amd:
            return dlpack.inspect(array, name, (dlpack.ROCM, self.index), stream)
        return dlpack.inspect(array, name, (dlpack.CUDA, self.index), stream or dlpack.CUDA_DEFAULT_STREAM)

    def code(self, function: Function) -> bytes:
        """What `load` takes."""
        return codegen.to_binary(codegen.to_llvm(function), self.target) if self._is_amd else cuda.image(function)

    def load(self, code: bytes, name: str) -> hip.Kernel | cuda.Kernel:
        return hip.Kernel(code, name) if self._is_amd else cuda.Kernel(code, name, self.index)


device_at = cache(Device)


def device_of(array: Any) -> Device:
    """The GPU that holds a tensor, or another library's array."""
    return device_at(array.device.index if is_tensor(array) else int(array.__dlpack_device__()[1]))
