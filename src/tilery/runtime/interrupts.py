"""Ctrl-C for a kernel that may not come back to Python for a long time, if ever.

Its loops watch a flag. While it runs, a native handler of SIGINT sets that flag and then does what Python's would.
"""

import ctypes
import signal
import threading
from dataclasses import replace
from functools import cache

from tilery import codegen
from tilery import lang as tl
from tilery.ir import Function, Type, Value
from tilery.runtime.entry import Door, function_address, keep_forever
from tilery.runtime.host import libc, real_host

_SIGACTION_BYTES = 256  # more than the structure has, on x86-64 and on AArch64
_interrupted, _never = ctypes.c_int64(), ctypes.c_int64()
keep_forever((_interrupted, _never))


def watching(function: Function) -> Function:
    """The same kernel, with the flag's address as its first parameter."""
    flag = Value(Type(tl.pointer))
    body = replace(function.body, params=[flag, *function.body.params])
    return replace(function, param_names=("stop.flag", *function.param_names), body=body, stop_flag=flag)


def interruptible(enter: Door) -> Door:
    """Pass the flag to a kernel from `watching`. It is cut short only where a KeyboardInterrupt is sure to follow."""

    def run(*operands: object) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            enter(ctypes.addressof(_never), *operands)
            return
        usual, _interrupted.value = ctypes.create_string_buffer(_SIGACTION_BYTES), 0
        libc.sigaction(signal.SIGINT, None, usual)
        try:
            ctypes.pythonapi.PyOS_setsig(signal.SIGINT, _handler())
            enter(ctypes.addressof(_interrupted), *operands)
        finally:
            libc.sigaction(signal.SIGINT, usual, None)

    return run


@cache
def _handler() -> ctypes.c_void_p:
    """It holds addresses of this process, so it stays out of the disk cache."""

    def on_signal(number: tl.Tile) -> None:
        null = tl.scalar(0, tl.pointer)
        tl.call(null + function_address(ctypes.pythonapi, "PyErr_SetInterruptEx"), number)
        tl.atomic("swap", null + ctypes.addressof(_interrupted), 1)

    host = real_host()
    function = tl.trace(on_signal, host, {"number": tl.i32}, "on_signal", is_kernel=False)
    return ctypes.c_void_p(codegen.load(codegen.to_object(codegen.to_llvm(function), host), "on_signal", host))
