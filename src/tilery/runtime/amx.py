"""Linux's permission to use AMX. A process must ask, because the tiles make each signal's frame 8 KiB larger."""

import ctypes
import errno
import os
from dataclasses import replace
from functools import cache

from tilery.catalog import Target

ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18

_REASONS = {
    errno.ENOSPC: "a thread's alternate signal stack is too small for the tiles",
    errno.EINVAL: "this kernel does not know the request, as before Linux 5.16",
}


@cache
def refusal() -> str | None:
    """Ask, and say why not if the answer is no. A yes holds for every thread, and for children until they exec."""
    if not (code := _request()):
        return None
    return f"Linux refused this process the use of AMX ({_REASONS.get(code) or os.strerror(code)})"


def _request() -> int:
    arguments = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    return ctypes.get_errno() if ctypes.CDLL(None, use_errno=True).syscall(*arguments) else 0


@cache
def without_amx(target: Target) -> Target:
    return replace(target, features=tuple(each for each in target.features if not each.startswith("amx")))
