"""Time Tilery beside OpenBLAS, PyTorch, ONNX Runtime and OpenVINO, in turns, in one run."""

import argparse
import os
from statistics import geometric_mean

# Some machines pin OpenBLAS to an old kernel, which would flatter us. CI turns OpenVINO's telemetry off.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ["CI"] = "true"

import limits
import numpy as np
import overhead
import peers
from timing import best_times

import tilery
from tilery.formats import element
from tilery.runtime.arrays import numpy_dtype
from tilery.runtime.host import host_target

KINDS = {"f32": "f32", "bf16": "bf16", "f16": "f16", "int8": "i8", "f64": "f64"}
SUITES = {
    "large": "1024x1024x1024 2048x2048x2048 512x4096x4096",
    "few-rows": "2x4096x4096 4x4096x4096 8x4096x4096 16x4096x4096 32x4096x4096 8x14336x4096 16x4096x11008",
    "other": "1x4096x4096 1x14336x4096 1x768x768 64x64x64 127x255x511 197x3072x768 1000x1000x1000 "
    "4096x64x4096 4096x1024x64 67x1031x4099 3001x17x1009",
    "unpacked": "128x128x128 200x200x200 256x256x256 511x513x509 1024x1024x1024 2048x2048x2048",
}


def operands(kind, m, n, k):
    rng, format = np.random.default_rng(0), element(KINDS[kind])
    if kind == "int8":
        return (rng.integers(-127, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    return (rng.standard_normal(shape, np.float32).astype(numpy_dtype(format)) for shape in ((m, k), (k, n)))


def check(a, b, result):
    """A fast wrong answer counts for nothing."""
    rows = np.linspace(0, len(a) - 1, 3, dtype=int)
    expected = a[rows].astype(np.float64) @ b.astype(np.float64)
    assert np.abs(result[rows].astype(np.float64) - expected).max() <= 0.01 * np.abs(expected).max()


def contests(suite, kind, shape, threads):
    """(label, Tilery's call, the peers' calls) for each way of running this shape."""
    a, b = operands(kind, *shape)
    if suite != "unpacked":
        packed = tilery.pack(b)
        check(a, b, tilery.matmul(a, packed))
        calls = {peer.__name__: peer(kind, a, b, threads) for peer in peers.PEERS}
        yield "", lambda: tilery.matmul(a, packed), {name: call for name, call in calls.items() if call}
        return
    for orders in ("CC", "CF", "FC", "FF"):
        x, y = np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1])
        check(x, y, tilery.matmul(x, y))
        yield orders, lambda x=x, y=y: tilery.matmul(x, y), {"openblas": peers.openblas(kind, x, y, threads)}


def share_of_limit(kind, shape, threads, seconds):
    (m, n, k), format = shape, element(KINDS[kind])
    arithmetic = 2 * m * n * k / seconds / limits.operations_per_second(format, threads)
    memory = n * k * format.bytes / seconds / limits.bytes_per_second(threads)
    # Above 100% of memory, the weights were partly in cache.
    return f"{arithmetic:4.0%} of peak" if arithmetic >= memory else f"{memory:4.0%} of memory"


def run_suite(suite, shapes, kinds, thread_counts):
    ratios = {}
    for kind in kinds:
        for threads in thread_counts:
            tilery.set_num_threads(threads)
            for text in shapes:
                shape = tuple(map(int, text.split("x")))
                for label, ours, theirs in contests(suite, kind, shape, threads):
                    times = best_times({"tilery": ours, **theirs})
                    seconds = times.pop("tilery")
                    peer = min(times, key=times.get)
                    ratios.setdefault((kind, threads), []).append(times[peer] / seconds)
                    print(
                        f"{kind:5}{threads}t {text:>16} {label:3}{seconds * 1e6:10.1f} us {times[peer] * 1e6:10.1f} us "
                        f"{peer:12}{times[peer] / seconds:5.2f}x  {share_of_limit(kind, shape, threads, seconds)}",
                        flush=True,
                    )
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=[*SUITES, "overhead"], default=[*SUITES, "overhead"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, help="default: all but f64; f32 and f64 when unpacked")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--shapes", nargs="+", metavar="MxNxK", help="in place of each suite's own")
    options = parser.parse_args()

    peaks = (f"{kind} {limits.operations_per_second(element(name), 1) / 1e9:.0f}" for kind, name in KINDS.items())
    print(f"{host_target().processor}, one core: {', '.join(peaks)} Gop/s; {limits.bytes_per_second(1) / 1e9:.0f} GB/s")
    summary = []
    for suite in options.suites:
        print(f"\n{suite}")
        if suite == "overhead":
            overhead.report()
            continue
        usable = ["f32", "f64"] if suite == "unpacked" else ["f32", "bf16", "f16", "int8"]
        kinds = [kind for kind in options.kinds or usable if kind in usable]
        ratios = run_suite(suite, options.shapes or SUITES[suite].split(), kinds, options.threads)
        rows = {f"{kind} {threads}t": each for (kind, threads), each in ratios.items()}
        rows["all"] = [ratio for each in ratios.values() for ratio in each]
        summary += [
            f"{suite:9}{name:8}{geometric_mean(each):6.2f}x{min(each):6.2f}x" for name, each in rows.items() if each
        ]
    print("\nagainst the fastest peer: geometric mean, worst", *summary, sep="\n")


if __name__ == "__main__":
    main()
