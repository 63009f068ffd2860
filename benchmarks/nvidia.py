"""python benchmarks/nvidia.py: Tilery beside cuBLAS and Triton on this machine's NVIDIA GPU.

Each result is first checked against float64. Kernels are timed inside CUDA graphs, on random data;
few-row products take turns at enough copies of their weights to overflow the L2 cache.
"""

import sys
import time
from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn.functional import gelu, linear

import tilery

SIZES = 2048, 4096, 8192
LAYER, COPIES = (4096, 14336), 8  # K and N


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


def seconds(*calls):
    """The least time of one call on the GPU, with no launch overhead."""
    graph, best = torch.cuda.CUDAGraph(), float("inf")
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in calls * (16 // len(calls)):
            call()
    for _ in range(5):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        best = min(best, start.elapsed_time(stop) / 16e3)
    return best


def fused_by_pytorch(a, weights, bias):
    return gelu(linear(a, weights, bias))


def dense(dtype, size):
    a, weights = torch.randn(2, size, size, device="cuda", dtype=dtype)
    bias, wide = weights[0].clone(), torch.cuda.get_device_capability() in ((8, 0), (9, 0))
    plain = partial(tilery.matmul, a, weights.T)
    fused = partial(plain, bias=bias, activation="gelu")
    require_right(plain(), a, weights.T)
    require_right(fused(), a, weights.T, lambda x: gelu(x + bias))
    peers = partial(linear, a, weights), partial(with_triton, a, weights, columns=256 if wide else 64)
    ours, cublas, theirs = map(seconds, (plain, *peers))
    ratio = seconds(partial(fused_by_pytorch, a, weights, bias)) / seconds(fused)
    print(
        f"{dtype} {size}^3: {2e-12 * size**3 / ours:.0f} TFLOP/s, {cublas / ours:.2f}x cuBLAS, "
        f"{theirs / ours:.2f}x Triton; with bias and GELU {ratio:.2f}x PyTorch"
    )


def few_rows(dtype, format):
    copies = [tilery.quantize(torch.randn(LAYER), format) for _ in range(COPIES)]
    values = torch.as_tensor(copies[0].dequantize()).cuda()
    plain = [values.T.to(dtype).contiguous().clone() for _ in copies]
    for rows in (1, 4, 16):
        a = torch.randn(rows, LAYER[0], device="cuda", dtype=dtype)
        require_right(tilery.matmul(a, copies[0]), a, values)
        ours = seconds(*(partial(tilery.matmul, a, each) for each in copies))
        cublas = seconds(*(partial(linear, a, each) for each in plain))
        print(f"{rows}x{LAYER[1]}x{LAYER[0]} {format}: {ours * 1e6:.1f} us, {cublas / ours:.2f}x cuBLAS in {dtype}")


def overhead():
    a = torch.randn(64, 64, device="cuda", dtype=torch.float16)
    for name, call in (("Tilery", partial(tilery.matmul, a, a.T)), ("Triton", partial(with_triton, a, a, 64, 64))):
        call()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(500):
            call()
        print(f"{name} takes {(time.perf_counter() - start) / 500e-6:.1f} us of the host's time for a call")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    dtypes = [torch.bfloat16] * (torch.cuda.get_device_capability() >= (8, 0)) + [torch.float16]
    for each in dtypes:
        for size in SIZES:
            dense(each, size)
    for each in ("mxfp4", "int4", "fp8"):
        few_rows(dtypes[0], each)
    overhead()
