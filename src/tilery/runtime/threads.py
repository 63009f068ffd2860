"""Running a kernel's programs, on the calling thread alone or with the pool's workers."""

import ctypes
import operator
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilery.catalog.targets import CPU_SCRATCH
from tilery.errors import TileryError
from tilery.runtime import pool_code
from tilery.runtime.entry import Door, door, function_address, keep_forever
from tilery.runtime.host import libc, real_host, usable_cpus
from tilery.runtime.jit import compiled
from tilery.runtime.memory import address_of, allocate
from tilery.runtime.pool_code import MOST_THREADS, Pool, Seat

_WORK_PER_CALL = 1 << 29  # instructions on each thread between two chances for Ctrl-C

chosen: int | None = None  # by set_num_threads
_pool: _Pool | None = None
_growing = threading.Lock()


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return chosen or _default_count()


@cache
def _default_count() -> int:
    text = os.environ.get("TILERY_NUM_THREADS", "").strip()
    given: Any = int(text) if text.isdecimal() else text
    return _checked(given, "TILERY_NUM_THREADS") if text else min(usable_cpus(), MOST_THREADS)


def set_num_threads(count: int) -> None:
    """Use at most `count` threads in each call from now on."""
    global chosen
    chosen = _checked(count, "the number of threads")


def _checked(count: int, what: str) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MOST_THREADS:
        raise TileryError(f"{what} must be an integer from 1 to {MOST_THREADS}, not {count!r}")
    return operator.index(count)


def launcher(
    kernel: int, programs: int, threads: int, work: int, pointers: Sequence[int], numbers: Sequence[int]
) -> Door:
    """A function that runs all of a kernel's programs. It takes ndarrays or addresses.

    The kernel's parameters are that function's arguments at the positions `pointers`, then `numbers`.
    """
    calls = min(-(-work // (_WORK_PER_CALL * threads)), programs // threads) or 1
    if threads == calls == 1:
        return door(kernel, 0, programs, pointers, numbers)
    each = -(-programs // (calls * threads)) * threads
    chunk = max(1, each // (threads * 16))
    jobs = np.array([(kernel, at, min(at + each, programs), threads, chunk) for at in range(0, programs, each)])
    bound: tuple[_Pool | None, list[Door]] = None, []

    def run(*operands: object) -> None:
        nonlocal bound
        pool, doors = bound
        if pool is None or pool is not _pool or pool.knows_torch != ("torch" in sys.modules):
            pool = _pool_with(threads)
            doors = [door(pool.launch, pool.address, address_of(job), pointers, numbers) for job in jobs]
            bound = pool, doors
        for enter in doors:
            enter(*operands)

    return run


def _pool_with(threads: int) -> _Pool:
    global _pool
    with _growing:
        pool = _pool = _pool or _Pool()
        pool.look_for_openmp()
        while pool.seats < threads:
            pool.add_worker()
        return pool


def _native(name: str) -> int:
    return compiled(name, pool_code.trace, name, real_host())


def _forever(size: int) -> int:
    memory = allocate(size)
    keep_forever(memory)
    return address_of(memory)


class _Pool:
    def __init__(self) -> None:
        self.address = _forever(Pool.SEATS + MOST_THREADS * Seat.SIZE)
        self.launch = _native("launch")
        self.seats = 1
        self.knows_torch = False
        self._link(libc, Pool.SYSCALL, Pool.SCHED_YIELD, Pool.CLOCK_GETTIME, Pool.SCHED_GETCPU)
        self._link(libc, Pool.PTHREAD_GETAFFINITY_NP, Pool.PTHREAD_SETAFFINITY_NP)

    def _set(self, offset: int, value: int) -> None:
        ctypes.c_void_p.from_address(self.address + offset).value = value

    def _link(self, library: ctypes.CDLL, *fields: Pool) -> None:
        for field in fields:
            self._set(field, function_address(library, field.name.lower().replace("gomp", "GOMP")))

    def add_worker(self) -> None:
        seat = Pool.SEATS + self.seats * Seat.SIZE
        for field, value in (
            (Seat.POOL, self.address),
            (Seat.INDEX, self.seats),
            (Seat.SCRATCH, _forever(CPU_SCRATCH)),
        ):
            self._set(seat + field, value)
        serve, argument = ctypes.c_void_p(_native("serve")), ctypes.c_void_p(self.address + seat)
        # The worker inherits this mask, and so leaves every signal to Python's threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            error = libc.pthread_create(ctypes.c_void_p(self.address + seat + Seat.THREAD), None, serve, argument)
            self.seats += 1  # even if it failed: the others take an empty seat's programs
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if error:
            message = f"Tilery could not start a thread ({os.strerror(error)}), and runs on fewer"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def look_for_openmp(self) -> None:
        """PyTorch's threads spin for milliseconds after each operation. While they do, calls borrow them."""
        if self.knows_torch == ("torch" in sys.modules):
            return
        self.knows_torch = not self.knows_torch
        with suppress(OSError, AttributeError, KeyError):
            if not _was_forked():
                # Symbols are looked up through the module's own dependencies, whatever its libgomp is called.
                library = ctypes.CDLL(sys.modules["torch._C"].__file__, os.RTLD_NOLOAD)
                self._set(Pool.MEMBER, _native("member"))
                self._link(libc, Pool.PTHREAD_SELF, Pool.PTHREAD_GETCPUCLOCKID)
                self._link(library, Pool.OMP_GET_MAX_THREADS, Pool.OMP_GET_THREAD_NUM, Pool.GOMP_PARALLEL)


def _was_forked() -> bool:
    """After a fork with no exec, libgomp waits for ever on its parent's threads."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & 0x40)  # PF_FORKNOEXEC


def _after_fork() -> None:
    global _pool, _growing
    _pool, _growing = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
