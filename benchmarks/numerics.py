"""tilery.mma beside MMA-Sim, on one thread, in millions of products a second.

MMA-Sim gets its batched entry, `dpa`, with operands already expanded, at the batch size that suits it best.
"""

import sys
from functools import partial

import numpy as np
import torch
from mmasim import amd, nv_ptx
from timing import best_times

import tilery
from tilery import numerics
from tilery.catalog import named_target

PRODUCTS = 1 << 24
MMA, WGMMA = "mma.sync.aligned.", "wgmma.mma_async.sync.aligned."
CASES = [
    ("sm_80", f"{MMA}m16n8k16.row.col.f32.f16.f16.f32", nv_ptx.MMA("Ampere", "m16n8k16.f32.f16.f16.f32")),
    ("sm_80", f"{MMA}m16n8k8.row.col.f32.tf32.tf32.f32", nv_ptx.MMA("Ampere", "m16n8k8.f32.tf32.tf32.f32")),
    ("sm_89", f"{MMA}m16n8k32.row.col.f32.e4m3.e4m3.f32", nv_ptx.MMA("Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32")),
    ("sm_90", f"{MMA}m16n8k16.row.col.f32.f16.f16.f32", nv_ptx.MMA("Hopper", "m16n8k16.f32.f16.f16.f32")),
    ("sm_90", f"{WGMMA}m64n64k16.f32.bf16.bf16", nv_ptx.WGMMA("Hopper", "m64n64k16.f32.bf16.bf16")),
    ("gfx908", "v_mfma_f32_32x32x8f16", amd.MFMA("CDNA1", "f32_32x32x8f16")),
    ("gfx90a", "v_mfma_f32_32x32x8f16", amd.MFMA("CDNA2", "f32_32x32x8f16")),
    ("gfx942", "v_mfma_f32_32x32x8_f16", amd.MFMA("CDNA3", "f32_32x32x8_f16")),
    ("gfx942", "v_mfma_f32_16x16x32_fp8_fp8", amd.MFMA("CDNA3", "f32_16x16x32_fp8_fp8")),
    ("gfx1100", "v_wmma_f32_16x16x16_f16", None),
    ("gfx1201", "v_wmma_f32_16x16x16_f16", None),
    ("sapphirerapids", "tdpbf16ps", None),
]


def operands(record, batch):
    for name in "abc":
        dtype = getattr(torch, record.inputs[name].format.dtype or "float32")
        yield torch.randn(batch, *numerics.operand_shape(record, name)).to(dtype)


def rate(call, products):
    return products / best_times({"it": call}, rounds=2)["it"] / 1e6


def their_rate(other, record, products):
    batch = max(1, products // (record.m * record.n * record.k))
    a, b, c = operands(record, batch)
    shape = batch, record.m, record.n, record.k
    return rate(partial(other.dpa, a[:, :, None].expand(shape), b.mT[:, None].expand(shape), c), np.prod(shape))


def main():
    torch.set_num_threads(1)
    tilery.set_num_threads(1)
    print(f"{'target':<15}{'instruction':<56}{'Tilery':>8}{'MMA-Sim':>9}{'ratio':>7}{'one call':>11}")
    for target, name, other in CASES:
        if not all(word in f"{target} {name}" for word in sys.argv[1:]):
            continue
        record = tilery.instruction(name, target)
        batch = PRODUCTS // (record.m * record.n * record.k)
        ours = rate(partial(tilery.mma, name, *operands(record, batch), target), PRODUCTS)
        codes = [
            np.zeros((1, *numerics.operand_shape(record, x)), numerics.bits_dtype(record.inputs[x])) for x in "abc"
        ]
        single = 1 / rate(partial(numerics.multiply_add, record, named_target(target), *codes), 1)
        theirs = other and max(their_rate(other, record, 1 << bits) for bits in (16, 18, 20))
        beside = f"{theirs:9.1f}{ours / theirs:6.0f}x" if other else f"{'-':>9}{'-':>7}"
        print(f"{target:<15}{name:<56}{ours:8.0f}{beside}{single:8.1f} us")


if __name__ == "__main__":
    main()
