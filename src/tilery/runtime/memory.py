"""Aligned memory for kernels, and the addresses of NumPy arrays."""

import ctypes
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.errors import TileryError

HUGE_PAGE = 2 << 20
ARRAY_DATA = object.__basicsize__  # where an ndarray keeps its pointer, as NumPy's C macro PyArray_DATA reads it
_pointers = (ctypes.c_size_t * (1 << 56)).from_address(ARRAY_DATA)  # by an object's address, in words


def address_of(array: NDArray[Any]) -> int:
    """The same as `array.ctypes.data`, which takes longer than a small product."""
    return _pointers[id(array) >> 3]


def allocate(size: int, purpose: str = "scratch memory") -> NDArray[np.uint8]:
    """Zeroed bytes, aligned to a cache line, and on huge pages if there are enough of them."""
    if size < HUGE_PAGE // 2:
        memory, alignment = np.zeros(size + 128, np.uint8), 128
    else:
        try:
            mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError, OverflowError:
            raise TileryError(f"{purpose} needs {size} bytes, which cannot be allocated") from None
        memory, alignment = np.frombuffer(mapping, np.uint8), HUGE_PAGE
        with suppress(OSError):  # only whole huge pages, so that a small tail takes no more than it needs
            mapping.madvise(mmap.MADV_HUGEPAGE, -address_of(memory) % alignment, size // alignment * alignment)
    start = -address_of(memory) % alignment
    return memory[start : start + size]
