"""The emulator's copies of a kernel's arrays. Users' own memory changes only once a run has ended well."""

import mmap
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tilery.emulator.values import first_true
from tilery.errors import TileryError, unknown
from tilery.runtime.memory import address_of

# input      may only be read
# inout      may be read and written
# output     starts uninitialised, and every element must be written
# workspace  starts uninitialised, and may hold garbage
Role = Literal["input", "inout", "output", "workspace"]
ROLES = ("input", "inout", "output", "workspace")

# The state of a byte. Those between these two hold garbage, as 255 less its mark. Gaps between elements are 0.
UNWRITTEN, DEFINED = 1, 255
ALLOCATION_ALIGNMENT = 256
MOST_BYTES = 1 << 31
_MAP_NORESERVE = 0x4000


def lazy_zeros(size: int) -> NDArray[np.uint8]:
    """Bytes that cost nothing until they are touched."""
    if size < 1 << 16:
        return np.zeros(size, np.uint8)
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError, OverflowError:
        raise TileryError(f"the emulator cannot map {size} bytes; use a smaller problem or compact arrays") from None
    with suppress(OSError):  # little of a CPU task's scratch is touched
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _phase(array: NDArray[Any]) -> int:
    """Bytes past an aligned address. What malloc gives beyond 16 is chance, and would make runs differ."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return (address_of(array) - address_of(owner) + address_of(owner) % 16) % ALLOCATION_ALIGNMENT


class Buffer:
    """A NumPy array of any strides as a kernel's argument. It keeps its contents from one run to the next."""

    def __init__(self, array: NDArray[Any], role: Role = "inout", aligned: bool = False) -> None:
        """Its emulated address is as aligned as on a GPU, given its place in its allocation; if `aligned`, fully."""
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise TileryError(f"a buffer is made from a NumPy array of numbers, not {type(array).__name__}")
        if role not in ROLES:
            raise unknown("role", role, ROLES)
        self.is_written_back = role in ("inout", "output")
        if self.is_written_back and not array.flags.writeable:
            raise TileryError(f"a read-only array can be an input, but not an {role}")
        self.role, self.array = role, array.view(f"V{array.itemsize}", np.ndarray)
        if role == "input":  # a broadcast axis has only one element to copy
            self.array = self.array[*(slice(None if stride else 1) for stride in array.strides), ...]
        if self.array.nbytes > MOST_BYTES:
            raise TileryError(f"the emulator takes arrays of up to 2^31 bytes, not {self.array.nbytes}; pass a part")
        low, high = byte_bounds(self.array) if array.size else (address_of(self.array),) * 2
        self.size = high - low
        self.first = address_of(self.array) - low  # where element 0 is
        self.phase = 0 if aligned else _phase(array)
        self.data, self.state = lazy_zeros(self.size), lazy_zeros(self.size)
        starts_defined = role in ("input", "inout")
        self._elements(self.state)[...] = np.void(bytes([DEFINED if starts_defined else UNWRITTEN]) * array.itemsize)
        if starts_defined:
            self._elements(self.data)[...] = self.array

    def _elements(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        array = self.array
        return np.ndarray(array.shape, array.dtype, memory, self.first, array.strides) if array.size else array.copy()

    def first_unwritten(self) -> tuple[int, ...] | None:
        """The index of an element that does not hold a result."""
        missing = self._elements(self.state) != np.void(bytes([DEFINED]) * self.array.itemsize)
        return first_true(missing) if missing.any() else None

    def write_back(self) -> None:
        if self.is_written_back:
            self.array[...] = self._elements(self.data)
