"""Epilogues beside PyTorch's, the other ways into the same kernels, and growth with size."""

import ctypes
import json
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import cases
import numpy as np
from timing import best_times

import tilery

SHAPES = (1, 3001, 769), (7, 1009, 1013), (197, 3067, 761), (20_011, 13, 67), (1021, 1031, 29), (1009, 1013, 1019)


def _name(shape):
    return "x".join(map(str, shape))


def epilogues(_):
    """A bias and each activation in f32 on one thread, beside `linear` and then PyTorch's own function."""
    import torch
    from torch.nn import functional

    tilery.set_num_threads(1)
    torch.set_num_threads(1)
    functions = {
        "relu": torch.relu_,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "silu": lambda x: functional.silu(x, inplace=True),
    }
    print(f"{'':18}", *(f"{name:>10}" for name in functions))
    for m, n, k in SHAPES:
        a, w, bias = torch.randn(m, k), torch.randn(n, k) / k**0.5, torch.randn(n)
        packed, ratios = tilery.pack(w.T), []
        for name, function in functions.items():
            calls = {
                "tilery": lambda a=a, b=packed, bias=bias, name=name: tilery.matmul(a, b, bias=bias, activation=name),
                "torch": lambda a=a, w=w, bias=bias, function=function: function(functional.linear(a, w, bias)),
            }
            torch.testing.assert_close(*(call() for call in calls.values()), atol=1e-4, rtol=1e-4)
            ours, theirs = best_times(calls, drop_slow=False).values()
            ratios.append(theirs / ours)
        print(f"{_name((m, n, k)):>18}", *(f"{ratio:9.2f}x" for ratio in ratios))


def _exported(shape, folder):
    name = f"product_{_name(shape)}"
    _, code = tilery.export(tilery.compile_matmul("host", *shape), name, folder)
    library = Path(folder, f"{name}.so")
    subprocess.run(["cc", "-shared", "-o", library, code], check=True)
    return ctypes.CDLL(library)[name]


def _command_line(m, n, k):
    """The time of one product, as `tilery run` gives it."""
    line = [sys.executable, "-m", "tilery", "run", "--json", "-m", str(m), "-n", str(n), "-k", str(k), "--a", "f32"]
    return json.loads(subprocess.check_output(["env", "TILERY_NUM_THREADS=1", *line]))[0]["seconds"]


def interfaces(_):
    """Each one's speed beside NumPy's, in f32 on one thread. The command line packs its weights. It needs `cc`."""
    import torch
    from threadpoolctl import threadpool_limits

    tilery.set_num_threads(1)
    threadpool_limits(1, "blas")
    for shape in SHAPES:
        a, b = cases.operands("f32", *shape)
        x, y, out = torch.from_numpy(a), torch.from_numpy(b), np.empty(shape[:2], np.float32)
        with tempfile.TemporaryDirectory() as folder:
            function, pointers = _exported(shape, folder), [ctypes.c_void_p(each.ctypes.data) for each in (a, b, out)]
        assert function(*pointers) == 0
        np.testing.assert_allclose(out, a @ b, atol=1e-3)
        calls = {
            "numpy": lambda a=a, b=b: a @ b,
            "arrays": cases.checked(a, b),
            "tensors": lambda x=x, y=y: tilery.matmul(x, y),
            "exported C": lambda function=function, pointers=pointers: function(*pointers),
        }
        times = best_times(calls, drop_slow=False) | {"command line": _command_line(*shape)}
        numpy = times.pop("numpy")
        print(f"{_name(shape):>18}", *(f"  {name} {numpy / seconds:.2f}x" for name, seconds in times.items()))


def _product(m, n, k, batch=(), format=None):
    a, b = np.ones((*batch, m, k), np.float32), np.ones((*batch, k, n), np.float32)
    right, out = tilery.quantize(b, format) if format else b, np.ones((*batch, m, n), np.float32)
    return lambda: tilery.matmul(a, right, out=out)


def _conversion(convert, n):
    b = np.ones((4096, n), np.float32)
    return lambda: convert(b)


GROWING = {
    "rows": lambda scale: _product(4000 * scale, 1024, 1024),
    "columns": lambda scale: _product(64, 8000 * scale, 2048),
    "depth": lambda scale: _product(256, 256, 50_000 * scale),
    "batches": lambda scale: _product(8, 8, 8, (200_000 * scale,)),
    "mxfp4 columns": lambda scale: _product(4, 8000 * scale, 4096, format="mxfp4"),
    "pack": lambda scale: _conversion(tilery.pack, 4096 * scale),
    "quantize": lambda scale: _conversion(lambda b: tilery.quantize(b, "mxfp4"), 4096 * scale),
}


def _grown(name, scale):
    """Seconds, and how far the process's peak memory rose above its operands and any result, in bytes."""
    GROWING[name](1)()
    call, seconds = GROWING[name](scale), []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak()
    for _ in range(3):
        start = time.perf_counter()
        kept = call().nbytes * (name in ("pack", "quantize"))
        seconds.append(time.perf_counter() - start)
    return min(seconds), max(_peak() - before - kept, 0)


def _peak():
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])


def growth(_):
    """Ten times the size along one axis, each in a new process."""
    for name in GROWING:
        with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (usual, memory), (larger, more) = pool.starmap(_grown, [(name, 1), (name, 10)], chunksize=1)
        print(
            f"{name:14}{usual * 1e3:6.0f} ms, then {larger / usual:4.1f}x; "
            f"{memory / 2**20:.0f} MiB, then {more / 2**20:.0f} MiB"
        )
