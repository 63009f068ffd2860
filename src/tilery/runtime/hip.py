"""Loading and launching code objects with HIP's own library. This has run only against a stand-in for it."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

from tilery.errors import TileryError

_PROTOTYPES: dict[str, list[Any]] = {
    "hipRuntimeGetVersion": [POINTER(c_int)],
    "hipModuleLoadData": [POINTER(c_void_p), c_char_p],
    "hipModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    # The function; the grid and the workgroup, each three ways; more shared memory; the stream; the arguments.
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}


@cache
def _library() -> Any:
    """HIP, through a library of PyTorch's that depends on it. Any other copy would know nothing of its streams."""
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    try:
        for name, types in _PROTOTYPES.items():
            getattr(library, name).argtypes = types
    except AttributeError as error:
        raise TileryError(f"HIP's library was not found ({error}); install PyTorch's ROCm build") from None
    library.hipGetErrorString.restype = c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        _library().hipGetLastError()  # clears it, or PyTorch would blame its own next launch
        meaning = (_library().hipGetErrorString(code) or b"unknown error").decode(errors="replace")
        raise TileryError(f"{name} failed with HIP error {code}: {meaning}")


def version() -> int:
    number = c_int()
    _call("hipRuntimeGetVersion", byref(number))
    return number.value


class Kernel:
    """A function of a code object, on the device that is current. It stays loaded: a graph may still launch it."""

    def __init__(self, code: bytes, name: str) -> None:
        self._code, self._module, self._function = code, c_void_p(), c_void_p()
        _call("hipModuleLoadData", byref(self._module), code)
        _call("hipModuleGetFunction", byref(self._function), self._module, name.encode())

    def launcher(self, programs: int, threads: int) -> Callable[..., None]:
        """A function of a stream and the arguments."""

        def launch(stream: int, *arguments: int) -> None:
            # Each argument gets 8 little-endian bytes, of which HIP reads as many as the code object says.
            values = (ctypes.c_uint64 * len(arguments))(*arguments)
            first = ctypes.addressof(values)
            pointers = (c_void_p * len(arguments))(*range(first, first + 8 * len(arguments), 8))
            _call("hipModuleLaunchKernel", self._function, programs, 1, 1, threads, 1, 1, 0, stream, pointers, None)

        return launch
