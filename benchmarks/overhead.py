"""The cost of a tiny call, and of starting from nothing."""

import os
import subprocess
import sys
import tempfile
import timeit
from statistics import median

import numpy as np

import tilery

TIMED = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
FIRST_CALL = "import numpy, tilery; a = numpy.ones((512, 512), 'f'); tilery.matmul(a, a)"


def _in_new_process(code, cache):
    environment = {**os.environ, "TILERY_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", TIMED.format(code)], env=environment))


def _beside_pytorch():
    import torch

    a, x = np.ones((512, 512), np.float32), torch.ones(512, 512)
    calls = lambda: tilery.matmul(a, a), lambda: x @ x
    ours, theirs, both = (
        median(timeit.repeat(call, number=1, repeat=100)) for call in (*calls, lambda: [each() for each in calls])
    )
    print(f"512x512x512 in turns with PyTorch's: {both / (ours + theirs):.2f} of the sum of their times alone")


def _new_shapes():
    """Depths that share a kernel, and rows that each need their own."""
    a = np.ones((300, 300), np.float32)
    plans = [timeit.timeit(lambda k=k: tilery.matmul(a[:8, :k], a[:k, :16]), number=1) for k in range(20, 200)]
    thin = "import numpy, tilery; a = numpy.ones((64, 64), 'f'); tilery.matmul(a[:1], a); start = time.perf_counter()"
    with tempfile.TemporaryDirectory() as cache:
        kernels = _in_new_process(f"{thin}; [tilery.matmul(a[:m], a) for m in range(2, 7)]", cache)
    print(f"a new shape: {median(plans) * 1e6:.0f} us for its plan, and {kernels / 5:.3f} s if it needs a thin kernel")


def report(_):
    import torch

    for peer, a in (("NumPy", np.ones((16, 16), np.float32)), ("PyTorch", torch.ones(16, 16))):
        calls = lambda a=a: tilery.matmul(a, a), lambda a=a: a @ a
        turns = [[timeit.timeit(call, number=5000) / 5000 for call in calls] for _ in range(20)]
        ours, theirs = map(min, zip(*turns, strict=True))
        print(f"warm 16x16x16: {ours * 1e6:.2f} us, {ours / theirs:.1f}x {peer}'s {theirs * 1e6:.2f} us")
    _new_shapes()
    _beside_pytorch()
    turns = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            turns.append([_in_new_process(code, cache) for code in ("import numpy", FIRST_CALL, FIRST_CALL)])
    numpy, cold, cached = map(min, zip(*turns, strict=True))
    for name, seconds in (("an empty cache", cold), ("a filled cache", cached)):
        print(f"import and first call, {name}: {seconds:.2f} s, {seconds / numpy:.1f}x NumPy's import of {numpy:.3f} s")
