"""The door from Python into a kernel: a builtin function, generated like any other code.

A call through ctypes, with the addresses fetched in Python, takes longer than a small product does.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from tilery import lang as tl
from tilery.catalog import Target
from tilery.catalog.targets import CPU_SCRATCH
from tilery.ir import Function
from tilery.runtime.host import libc, real_host
from tilery.runtime.jit import compiled
from tilery.runtime.memory import ARRAY_DATA, HUGE_PAGE

Door = Callable[..., object]

_ARGUMENT_BYTES = 4096  # at the end of a thread's scratch memory
_BYTES_DATA = bytes.__basicsize__ - 1
_OBJECT_TYPE = object.__basicsize__ - 8
_METH_FASTCALL, _MADV_HUGEPAGE = 0x80, 14
_C_FUNCTIONS = (
    *("pthread_getspecific", "pthread_setspecific", "aligned_alloc", "madvise"),
    *("PyLong_AsVoidPtr", "PyLong_FromLong", "PyErr_NoMemory", "PyEval_SaveThread", "PyEval_RestoreThread"),
)


class _Record(IntEnum):
    """Offsets in the bytes that a door is bound to. The argument block follows, its pointers given as positions."""

    SHARED = 0  # the C functions, then the scratch memory's key, then NumPy's array type
    FUNCTION = 8
    THIRD = 16
    FOURTH = 24
    POINTERS = 32
    WORDS = 40
    BLOCK = 48


def _trace(target: Target) -> Function:
    def enter(bound: tl.Tile, objects: tl.Tile) -> tl.Tile:
        record = bound + _BYTES_DATA
        shared = tl.peek(record + _Record.SHARED, tl.pointer)
        key, array_type = (tl.peek(shared + 8 * (len(_C_FUNCTIONS) + at)) for at in range(2))

        def c(name: str, *arguments: tl.Index) -> tl.Tile:
            return tl.call(tl.peek(shared + 8 * _C_FUNCTIONS.index(name), tl.pointer), *arguments, result=tl.pointer)

        scratch = tl.Variable(c("pthread_getspecific", key))
        with tl.when(scratch.value == 0):
            scratch.value = c("aligned_alloc", HUGE_PAGE, CPU_SCRATCH + HUGE_PAGE)
            c("pthread_setspecific", key, scratch.value)
            c("madvise", scratch.value, CPU_SCRATCH, _MADV_HUGEPAGE)
        result = tl.Variable(scratch.value)
        with tl.when(scratch.value == 0):
            result.value = c("PyErr_NoMemory")
        with tl.when(scratch.value != 0):
            block, pointers = scratch.value + CPU_SCRATCH, tl.peek(record + _Record.POINTERS)
            for at in tl.range(0, 8 * tl.peek(record + _Record.WORDS), 8):
                tl.poke(block + at, tl.peek(record + _Record.BLOCK + at))
            for at in tl.range(0, 8 * pointers, 8):
                operand = tl.peek(objects + 8 * tl.peek(block + at), tl.pointer)
                is_array = tl.peek(operand + _OBJECT_TYPE) == array_type
                with tl.when(is_array):
                    tl.poke(block + at, tl.peek(operand + ARRAY_DATA))
                with tl.when(~is_array):
                    tl.poke(block + at, c("PyLong_AsVoidPtr", operand))
            state = c("PyEval_SaveThread")
            others = tl.peek(record + _Record.THIRD), tl.peek(record + _Record.FOURTH)
            tl.call(tl.peek(record + _Record.FUNCTION, tl.pointer), block, scratch.value, *others)
            c("PyEval_RestoreThread", state)
            result.value = c("PyLong_FromLong", 0)
        return result.value

    return tl.trace(enter, target, {"bound": tl.pointer, "objects": tl.pointer}, "enter", is_kernel=False)


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def keep_forever(value: object) -> None:
    """For what native code may still use while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@cache
def _shared() -> tuple[int, Callable[[bytes], Door]]:
    key = ctypes.c_uint()
    if libc.pthread_key_create(ctypes.byref(key), libc.free):  # a thread's scratch memory is freed when it ends
        raise MemoryError("the process has no thread-specific key left")
    addresses = [function_address(ctypes.pythonapi, name) for name in _C_FUNCTIONS]
    table = (ctypes.c_size_t * (len(addresses) + 2))(*addresses, key.value, id(np.ndarray))
    name = ctypes.create_string_buffer(b"tilery_kernel")
    method = (ctypes.c_size_t * 4)(ctypes.addressof(name), compiled("enter", _trace, real_host()), _METH_FASTCALL, 0)
    keep_forever((table, name, method))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin: Any = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return ctypes.addressof(table), lambda record: new_builtin(method, record, None)


def door(function: int, third: int, fourth: int, pointers: Sequence[int], numbers: Sequence[int]) -> Door:
    """A builtin that calls `function(block, scratch, third, fourth)` without the GIL.

    The block holds the builtin's own arguments at the positions `pointers`, then `numbers`.
    Each argument must be exactly an ndarray or an address, and none may be missing: nothing is checked.
    """
    shared, bind = _shared()
    words = len(pointers) + len(numbers)
    assert 8 * words <= _ARGUMENT_BYTES
    return bind(
        struct.pack(f"{6 + words}q", shared, function, third, fourth, len(pointers), words, *pointers, *numbers)
    )
