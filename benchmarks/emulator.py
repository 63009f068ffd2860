"""Seconds to emulate a 512^3 product with all checks on, on one thread, tracing included.

Where MMA-Sim is installed and has the instruction, its time for the arithmetic alone is beside it. That is
scaled from its best rate on batches of up to 2^20 products.
"""

import sys
import time

import ml_dtypes
import numpy as np

import tilery

SIZE = 512
CASES = {
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90"), np.float16),
    **dict.fromkeys(("sapphirerapids", "neoverse-v2"), ml_dtypes.bfloat16),
    "znver5": np.float32,
}


def their_seconds(target):
    try:
        import numerics
    except ImportError:
        return None
    numerics.torch.set_num_threads(1)
    for chip, name, other in numerics.CASES:
        if chip == target and other and name.endswith(("f16", ".f16.f32")):
            record = tilery.instruction(name, target)
            return SIZE**3 / 1e6 / max(numerics.their_rate(other, record, 1 << bits) for bits in (16, 18, 20))
    return None


def seconds(a, b, target):
    start = time.perf_counter()
    tilery.matmul(a, b, emulate=target)
    return time.perf_counter() - start


def main():
    tilery.set_num_threads(1)
    print(f"{'target':<16}{'type':<10}{'first':>7}{'again':>7}{'MMA-Sim':>9}{'ratio':>7}")
    for target in sys.argv[1:] or CASES:
        dtype = np.dtype(CASES.get(target, np.float16))
        a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE)).astype(dtype)
        first, again, theirs = seconds(a, b, target), seconds(a, b, target), their_seconds(target)
        beside = f"{theirs:9.1f}{theirs / first:6.1f}x" if theirs else f"{'-':>9}{'-':>7}"
        print(f"{target:<16}{dtype.name:<10}{first:7.2f}{again:7.2f}{beside}")


if __name__ == "__main__":
    main()
