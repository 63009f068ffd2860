"""The CPU that this process runs on."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from tilery import codegen
from tilery.catalog import TARGETS, Target, named_target
from tilery.catalog.targets import AVX2, AVX512, cpu
from tilery.errors import TileryError

libc = ctypes.CDLL(None)
_stand_in: ContextVar[Target | None] = ContextVar("tilery_stand_in", default=None)
stand_in = _stand_in.get

# Linux's auxiliary vector, as (entry, bit). LLVM reads few of these from an Arm host.
_ARM_FEATURES = {"neon": (16, 1), "lse": (16, 8), "dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}


def resolve_target(name: str) -> Target:
    return host_target() if str(name).strip().lower() == "host" else named_target(name)


@cache
def real_host() -> Target:
    """This CPU, by the features that it really has."""
    machine = platform.machine()
    if sys.platform != "linux" or machine not in ("x86_64", "aarch64"):
        raise TileryError(f"Tilery runs on Linux on x86-64 and AArch64, not on {sys.platform} on {machine}")
    processor, present = codegen.host_processor()
    if machine == "aarch64":
        libc.getauxval.restype = ctypes.c_ulong
        present = {name for name, (entry, bit) in _ARM_FEATURES.items() if libc.getauxval(entry) >> bit & 1}
    elif missing := [name for name in AVX2 if name not in present]:
        raise TileryError(f"this CPU lacks {', '.join(missing)}; on x86 Tilery needs a Haswell or later")
    elif not present.issuperset(AVX512):
        present = {name for name in present if not name.startswith("avx512")}
    known = dict.fromkeys(name for target in TARGETS.values() for name in target.features)
    return cpu("host", processor, tuple(name for name in known if name in present), _l2_bytes())


def can_run(target: Target) -> bool:
    return target.is_cpu and set(target.features) <= set(real_host().features)


def host_target() -> Target:
    """What `matmul` compiles for: this CPU, or an older one that it stands in for."""
    return _stand_in.get() or _default_target()


@contextmanager
def standing_in_for(target: Target) -> Iterator[None]:
    token = _stand_in.set(target)
    try:
        yield
    finally:
        _stand_in.reset(token)


@cache
def _default_target() -> Target:
    name = os.environ.get("TILERY_TARGET", "").strip()
    if name.lower() in ("", "host"):
        return real_host()
    try:
        target = named_target(name)
    except TileryError as error:
        raise TileryError(f"TILERY_TARGET: {error}") from None
    if not can_run(target):
        runnable = ", ".join(each.name for each in TARGETS.values() if can_run(each))
        raise TileryError(f"TILERY_TARGET is {name}, whose code this CPU cannot run; it can stand in for: {runnable}")
    return target


def _l2_bytes() -> int:
    """The L2 cache's share for each two hardware threads that use it, within the range that blocks are sized for."""
    folder = Path("/sys/devices/system/cpu/cpu0/cache/index2")
    try:
        size = int((folder / "size").read_text().strip().removesuffix("K")) * 1024
        sharers = int((folder / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
    except OSError, ValueError:
        return 512 * 1024
    return min(max(size // max(1, sharers // 2), 256 * 1024), 2048 * 1024)


def usable_cpus(root: Path = Path("/")) -> int:
    """How many threads can run at once, given this process's affinity and its control groups' CPU quotas."""
    limits = [len(os.sched_getaffinity(0))]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            old = f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
            quota = (_text(folder / "cpu.max") or old).split()
            if len(quota) == 2 and quota[0].isdigit():
                limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())  # a group's name may be any bytes
    except OSError:
        return ""
