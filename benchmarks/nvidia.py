"""python benchmarks/nvidia.py [SUITE ...]: Tilery beside cuBLAS and Triton on this machine's NVIDIA GPU.

Each result is first checked against float64. Kernels are timed in turns, inside CUDA graphs, on random
data. Few-row products take turns at enough copies of their weights to overflow the L2 cache.
"""

import copy
import statistics
import sys
import time
from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn.functional import gelu, linear

import tilery

SIZES = 2048, 4096, 8192
OTHERS = "1024x1024x1024 3000x3000x3000 5120x5120x5120 8192x8192x512 512x4096x4096 128x4096x4096 64x14336x4096"
LAYERS = (4096, 14336), (14336, 4096), (4096, 4096)  # K and N
STREAMED_BYTES = 160e6
CALLS, ROUNDS = 24, 9


@triton.jit
def product(a, b, out, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = N // COLUMNS
    down = tl.num_programs(0) // across
    row, column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    i, j, k = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, 64)
    left, right = a + i[:, None] * K + k[None, :], b + j[None, :] * K + k[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, K, 64):
        sums = tl.dot(tl.load(left + at), tl.load(right + at), sums)
    tl.store(out + i[:, None] * N + j[None, :], sums.to(out.dtype.element_ty))


def with_triton(a, weights, rows=128, columns=128):
    out = a.new_empty(len(a), len(weights))
    product[(out.numel() // (rows * columns),)](a, weights, out, *weights.shape, rows, columns, num_warps=8)
    return out


def require_right(got, a, b, finish=lambda x: x):
    rows = slice(None, None, max(len(a) // 61, 1))
    expected = finish(a[rows].double() @ b.double())
    if not (got[rows].double() - expected).abs().max() <= expected.abs().max() * 2**-7:
        sys.exit(f"A {tuple(got.shape)} result is wrong.")


def seconds(*contestants, count=CALLS):
    """The median time of a call on the GPU, with no launch overhead. Each contestant is calls that take turns."""
    graphs = {}
    for calls in contestants:
        for call in calls:
            call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for at in range(count):
                calls[at % len(calls)]()
        graphs[graph] = []
    for _ in range(ROUNDS):
        for graph, times in graphs.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # so that the clock has settled under this load
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop) / 1e3 / count)
    return [statistics.median(each) for each in graphs.values()]


def fused_by_pytorch(a, weights, bias):
    return gelu(linear(a, weights, bias))


def large():
    wide = torch.cuda.get_device_capability() in ((8, 0), (9, 0))
    for dtype in dict.fromkeys((best_type(), torch.float16)):
        for size in SIZES:
            a, weights = torch.randn(2, size, size, device="cuda", dtype=dtype)
            bias, plain = weights[0].clone(), partial(tilery.matmul, a, weights.T)
            fused = partial(plain, bias=bias, activation="gelu")
            require_right(plain(), a, weights.T)
            require_right(fused(), a, weights.T, lambda x, bias=bias: gelu(x + bias))
            peers = partial(linear, a, weights), partial(with_triton, a, weights, columns=256 if wide else 64)
            calls = plain, *peers, fused, partial(fused_by_pytorch, a, weights, bias)
            ours, cublas, theirs, both, apart = seconds(*([each] for each in calls), count=CALLS * SIZES[0] // size)
            print(
                f"{dtype} {size}^3: {2e-12 * size**3 / ours:.0f} TFLOP/s, {cublas / ours:.2f}x cuBLAS, "
                f"{theirs / ours:.2f}x Triton; with bias and GELU {apart / both:.2f}x PyTorch"
            )


def other():
    for shape in OTHERS.split():
        m, n, k = map(int, shape.split("x"))
        a, weights = (torch.randn(each, k, device="cuda", dtype=best_type()) for each in (m, n))
        require_right(tilery.matmul(a, weights.T), a, weights.T)
        ours, cublas = seconds([partial(tilery.matmul, a, weights.T)], [partial(linear, a, weights)])
        print(f"{shape}: {ours * 1e6:.1f} us, {cublas / ours:.2f}x cuBLAS")


def few_rows():
    for k, n in LAYERS:
        for format, bits in (("mxfp4", 4), ("int4", 4), ("fp8", 8)):
            weights = tilery.quantize(torch.randn(k, n), format)
            values = torch.as_tensor(weights.dequantize()).cuda()
            copies = [copy.deepcopy(weights) for _ in range(int(STREAMED_BYTES * 8 / (k * n * bits)) + 1)]
            plain = [values.T.to(best_type()).contiguous() for _ in range(int(STREAMED_BYTES / (2 * k * n)) + 1)]
            said = []
            for rows in (1, 4, 16):
                a = torch.randn(rows, k, device="cuda", dtype=best_type())
                require_right(tilery.matmul(a, copies[0]), a, values)
                calls = [partial(tilery.matmul, a, each) for each in copies], [partial(linear, a, x) for x in plain]
                ours, cublas = seconds(*calls)
                said.append(f"{rows} rows {ours * 1e6:.1f} us, {cublas / ours:.2f}x cuBLAS")
            print(f"K={k} N={n} {format}: {'; '.join(said)}")


def overhead():
    a = torch.randn(64, 64, device="cuda", dtype=torch.float16)
    weights = tilery.quantize(torch.randn(64, 64), "int4")
    calls = {
        "Tilery": partial(tilery.matmul, a, a.T),
        "Tilery, with int4 weights": partial(tilery.matmul, a[:1], weights),
        "Triton": partial(with_triton, a, a, 64, 64),
        "PyTorch": partial(linear, a, a),
    }
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(300):
                call()
            times[name].append((time.perf_counter() - start) / 300)
    for name, each in times.items():
        print(f"{name}: {statistics.median(each) * 1e6:.1f} us of the host's time for a call")


def best_type():
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


SUITES = {"large": large, "other": other, "few-rows": few_rows, "overhead": overhead}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SUITES.keys():
        sys.exit(f"No suite is called {', '.join(unknown)}; there are: {', '.join(SUITES)}")
    print(torch.cuda.get_device_name())
    for name in sys.argv[1:] or SUITES:
        SUITES[name]()
