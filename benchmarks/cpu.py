"""Time Tilery beside OpenBLAS, PyTorch, ONNX Runtime and OpenVINO, in turns, in one run."""

import argparse
import os
from itertools import product
from math import prod
from statistics import geometric_mean

# Some machines pin OpenBLAS to an old kernel, which would flatter us. CI turns OpenVINO's telemetry off.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ["CI"] = "true"

import cases
import conversion
import features
import limits
import numpy as np
import overhead
import peers
import picture
import survey
from timing import best_times

import tilery
from tilery.formats import element
from tilery.runtime.host import host_target

DENSE, NARROW = "f32 bf16 f16 int8", "mxfp4 fp8 int4"
# Each suite's kinds, and its shapes as MxNxK.
SUITES = {
    "large": (DENSE, "1024x1024x1024 2048x2048x2048 512x4096x4096"),
    "few-rows": (DENSE, "2x4096x4096 4x4096x4096 8x4096x4096 16x4096x4096 32x4096x4096 8x14336x4096"),
    "other": (
        DENSE,
        "1x4096x4096 1x14336x4096 1x768x768 64x64x64 127x255x511 197x3072x768 4096x64x4096 4096x1024x64 "
        "67x1031x4099 3001x17x1009 20011x13x67 1021x1031x29",
    ),
    "unpacked": ("f32 f64", "128x128x128 256x256x256 511x513x509 1024x1024x1024"),
    "narrow-cached": (NARROW, "1x4096x4096 2x4096x4096 4x4096x4096 8x4096x4096"),
    "narrow-streamed": (NARROW, "1x16384x14336 2x16384x14336 4x16384x14336 8x16384x14336"),
    "narrow-many": (NARROW, "32x4096x4096 128x4096x4096 512x4096x4096"),
    "both-mxfp4": ("mxfp4x2", "512x4096x4096"),
    "int8-activations": ("int4a8", "1x4096x4096 8x4096x4096 32x4096x4096 512x4096x4096"),
}


def contests(suite, kind, shape, threads):
    """(label, Tilery's call, the bytes of its weights, the peers' calls) for each way of running this shape."""
    a, b = cases.operands(kind, *shape)
    if suite != "unpacked":
        calls = {peer.__name__: peer(kind.removesuffix("x2"), a, b, threads) for peer in peers.PEERS}
        yield "", *cases.prepared(kind, a, b), {name: call for name, call in calls.items() if call}
        return
    for orders in ("CC", "CF", "FC", "FF"):
        x, y = np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1])
        yield orders, cases.checked(x, y), b.nbytes, {"openblas": peers.openblas(kind, x, y, threads)}


def share_of_limits(kind, shape, size, threads, seconds):
    """Of the peak rate for the activations' type, and of memory's bandwidth. Over 100%, a cache or bytes helped."""
    format = element(cases.DENSE.get(kind, "bf16"))
    arithmetic = 2 * prod(shape) / seconds / limits.operations_per_second(format, threads)
    return f"{arithmetic:4.0%} of peak {size / seconds / limits.bytes_per_second(threads):4.0%} of memory"


def run_suite(suite, kinds, shapes, thread_counts):
    """Print each contest, and give the ratios by kind and thread count."""
    ratios = {}
    for kind, text, threads in product(kinds, shapes, thread_counts):
        tilery.set_num_threads(threads)
        shape = tuple(map(int, text.split("x")))
        for label, ours, size, theirs in contests(suite, kind, shape, threads):
            times = best_times({"tilery": ours, **theirs})
            seconds = times.pop("tilery")
            peer = min(times, key=times.get)
            ratios.setdefault(f"{kind} {threads}t", []).append(times[peer] / seconds)
            print(
                f"{kind:8}{threads}t {text:>16} {label:3}{seconds * 1e6:10.1f} us {times[peer] * 1e6:10.1f} us "
                f"{peer:12}{times[peer] / seconds:5.2f}x  {share_of_limits(kind, shape, size, threads, seconds)}",
                flush=True,
            )
    return ratios


def plot(options):
    """Draw the sweep over rows, and the survey, on the most threads that were asked for."""
    threads, rows = max(options.threads), (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 512)
    kinds = f"{DENSE} {NARROW}".replace(" f16", "").split()
    ratios = run_suite("plot", kinds, [f"{m}x4096x4096" for m in rows], [threads])
    points = survey.measure(threads, options.seed, options.count)
    picture.draw(rows, dict(zip(kinds, ratios.values(), strict=True)), points, threads, options.picture)


REPORTS = {
    "plot": plot,
    "survey": survey.report,
    "epilogues": features.epilogues,
    "interfaces": features.interfaces,
    "growth": features.growth,
    "overhead": overhead.report,
    "quantizing": conversion.quantizing,
    "formats": conversion.formats,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES | REPORTS)}")
    parser.add_argument("--kinds", nargs="+", help="only these of each suite's kinds")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--shapes", nargs="+", metavar="MxNxK", help="in place of each suite's own")
    parser.add_argument("--seed", type=int, default=0, help="of the survey's shapes")
    parser.add_argument("--count", type=int, default=400, help="of the survey's shapes")
    parser.add_argument("--picture", default="performance.svg", help="the file that `plot` writes")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *REPORTS}:
        parser.error(f"unknown suite {unknown.pop()!r}")

    peaks = (f"{kind} {limits.operations_per_second(element(name), 1) / 1e9:.0f}" for kind, name in cases.DENSE.items())
    print(f"{host_target().processor}, one core: {', '.join(peaks)} Gop/s; {limits.bytes_per_second(1) / 1e9:.0f} GB/s")
    a, b = np.full((1, 2), 255, np.uint8), np.full((2, 1), 127, np.int8)
    theirs = peers.onnxruntime("int8", a, b, 1)()[0].item()
    print(f"[255, 255] . [127, 127]: Tilery gives {tilery.matmul(a, b).item()}, ONNX Runtime {theirs}")
    for suite in options.suites or [name for name in SUITES | REPORTS if name != "plot"]:
        print(f"\n{suite}")
        if suite in REPORTS:
            REPORTS[suite](options)
            continue
        kinds, shapes = map(str.split, SUITES[suite])
        kinds = [kind for kind in kinds if kind in (options.kinds or kinds)]
        ratios = run_suite(suite, kinds, options.shapes or shapes, options.threads)
        if len(ratios) > 1:
            ratios["all"] = [ratio for each in ratios.values() for ratio in each]
        for name, each in ratios.items():
            print(f"  {name:11} geometric mean {geometric_mean(each):.2f}x, worst {min(each):.2f}x")


if __name__ == "__main__":
    main()
