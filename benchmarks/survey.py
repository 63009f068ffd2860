"""Shapes drawn at random, so that none can have been tuned for, with plain arrays beside NumPy and PyTorch."""

from math import prod
from statistics import geometric_mean, quantiles
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import best_times

import tilery


class Point(NamedTuple):
    label: str
    seconds: float  # the faster peer's
    arrays: float  # Tilery's speed beside that peer, given arrays
    tensors: float  # and beside PyTorch, given tensors


def _draw(rng):
    """Sizes are log-uniform, so most products are thin one way or another."""
    while True:
        batch, m, n, k = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (3000, 30_000, 30_000, 30_000))
        batch = batch if rng.random() < 0.3 else 1
        if 1e4 < prod((batch, m, n, k)) < 1e9 and batch * (m * k + k * n + m * n) < 1e7:
            return (batch,) * (batch > 1), m, n, k


def _operand(rng, batch, rows, columns, order, dtype):
    """C is row-major, F column-major, and S every other column of a wider matrix."""
    shape = {"C": (rows, columns), "F": (columns, rows), "S": (rows, 2 * columns)}[order]
    whole = rng.random((*batch, *shape), dtype)
    return whole.mT if order == "F" else whole[..., ::2] if order == "S" else whole


def measure(threads, seed, count):
    tilery.set_num_threads(threads)
    torch.set_num_threads(threads)
    threadpool_limits(threads, "blas")
    rng, points = np.random.default_rng(seed), []
    for _ in range(count):
        (batch, m, n, k), orders = _draw(rng), rng.choice(list("CFS"), 2, p=(0.55, 0.35, 0.1))
        dtype = np.float32 if rng.random() < 0.75 else np.float64
        a, b = _operand(rng, batch, m, k, orders[0], dtype), _operand(rng, batch, k, n, orders[1], dtype)
        x, y = torch.from_numpy(a), torch.from_numpy(b)
        np.testing.assert_allclose(tilery.matmul(a, b), a @ b, rtol=1e-3)
        calls = {
            "arrays": lambda a=a, b=b: tilery.matmul(a, b),
            "tensors": lambda x=x, y=y: tilery.matmul(x, y),
            "numpy": lambda a=a, b=b: a @ b,
            "torch": lambda x=x, y=y: x @ y,
        }
        times = best_times(calls, rounds=4, seconds=0.002 * threads, drop_slow=False, settle=threads > 1)
        best = min(times["numpy"], times["torch"])
        label = f"{'x'.join(map(str, (*batch, m, n, k)))} {''.join(orders)} {dtype.__name__}"
        points.append(Point(label, best, best / times["arrays"], times["torch"] / times["tensors"]))
    _summarise(points, threads)
    return points


def _summarise(points, threads):
    for point in sorted(points, key=lambda point: point.arrays)[:8]:
        print(f"{threads}t {point.label:>36} {point.seconds * 1e6:9.1f} us {point.arrays:5.2f}x")
    for way in ("arrays", "tensors"):
        for name, is_long in (("under 20 us", False), ("longer", True)):
            ratios = [getattr(point, way) for point in points if (point.seconds >= 20e-6) == is_long]
            print(
                f"  {threads}t {way:8}{name:12}{len(ratios):4} shapes, "
                f"mean {geometric_mean(ratios):.2f}x, lowest twentieth {quantiles(ratios, n=20)[0]:.2f}x, "
                f"worst {min(ratios):.2f}x, {sum(ratio < 0.9 for ratio in ratios)} below 0.9x"
            )


def report(options):
    for threads in options.threads:
        measure(threads, options.seed, options.count)
