"""The models against MMA-Sim, an independent one, on inputs that the captured results do not reach."""

import numpy as np
import pytest
from hard_inputs import hard_operands

import tilery
from tilery import numerics
from tilery.catalog import named_target

torch = pytest.importorskip("torch")
nv_ptx = pytest.importorskip("mmasim.nv_ptx", reason="mmasim is in the bench extra")
amd = pytest.importorskip("mmasim.amd")

NAMES = {
    **{"sm_75": "Turing", "sm_80": "Ampere", "sm_89": "Ada Lovelace", "sm_90": "Hopper", "sm_100": "Blackwell"},
    **{"sm_120": "RTX Blackwell", "gfx908": "CDNA1", "gfx90a": "CDNA2", "gfx942": "CDNA3"},
}
CASES = {
    "sm_75": "m8n8k4.f32.f16.f16.f32 m8n8k4.f32.f16.f16.f16 m8n8k4.f16.f16.f16.f16 m16n8k8.f16.f16.f16.f16",
    "sm_80": "m16n8k16.f32.f16.f16.f32 m16n8k16.f32.bf16.bf16.f32 m16n8k8.f32.tf32.tf32.f32 m8n8k4.f64.f64.f64.f64",
    "sm_89": "m16n8k32.f32.e4m3.e5m2.f32 m16n8k16.f16.e5m2.e4m3.f16",
    "sm_90": "m16n8k16.f16.f16.f16.f16 m16n8k16.f32.bf16.bf16.f32 m64n8k8.f32.tf32.tf32 m64n16k16.f32.f16.f16 "
    "m64n8k32.f32.e5m2.e4m3 m64n8k32.f16.e4m3.e4m3",
    "sm_100": "m16n8k16.f32.f16.f16.f32",
    "sm_120": "m16n8k32.f32.e4m3.e4m3.f32 m16n8k32.kind::f8f6f4.f32.e2m1.e3m2.f32 "
    "m16n8k32.kind::f8f6f4.f16.e2m3.e5m2.f16 m16n8k32.kind::mxf8f6f4.block32.f32.e5m2.e2m1.f32.ue8m0 "
    "m16n8k64.kind::mxf4.block32.f32.e2m1.e2m1.f32.ue8m0 m16n8k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.f32.ue4m3",
    "gfx908": "f32_16x16x16f16 f32_16x16x8bf16 f32_4x4x4f16 f32_16x16x4f32",
    "gfx90a": "f32_16x16x16f16 f32_16x16x8bf16 f32_16x16x16bf16_1k",
    "gfx942": "f32_16x16x16_f16 f32_16x16x16_bf16 f32_4x4x4_16b_bf16 f32_16x16x8_xf32 f32_16x16x32_fp8_bf8 "
    "f32_32x32x16_bf8_bf8",
}


def _pair(target, spelling):
    """Tilery's record, and MMA-Sim's instruction."""
    if target.startswith("gfx"):
        return tilery.instruction(f"v_mfma_{spelling}", target), amd.MFMA(NAMES[target], spelling)
    if spelling.startswith("m64"):
        return tilery.instruction(f"wgmma.mma_async.sync.aligned.{spelling}", target), nv_ptx.WGMMA("Hopper", spelling)
    shape, rest = spelling.split(".", 1)
    rest = rest.replace("block32", "block_scale").replace("block16", "block_scale.scale_vec::4X")
    record = tilery.instruction(f"mma.sync.aligned.{shape}.row.col.{rest}", target)
    return record, (nv_ptx.MMABlockScale if record.scale_a else nv_ptx.MMA)(NAMES[target], spelling)


def _tensor(codes, record, name):
    """Each element of D's own row of A or column of B, in MMA-Sim's containers."""
    fragment = record.inputs[name]
    if name != "c":
        codes = codes[:, :, None, :] if name[-1] == "a" else codes.transpose(0, 2, 1)[:, None]
        codes = np.broadcast_to(codes, (len(codes), record.m, record.n, codes.shape[-1]))
    if fragment.format.bits == 4:
        codes = codes << 2 if fragment.pitch == 8 else codes[..., ::2] << 4 | codes[..., 1::2]
    spelled = {"tf32": "float32", "ue4m3": "float8_e4m3fn"}.get(fragment.format.name, fragment.format.dtype)
    return torch.from_numpy(codes.copy()).view(getattr(torch, spelled) if fragment.format.bits >= 8 else torch.uint8)


@pytest.mark.parametrize(("target", "spelling"), [(x, each) for x, cases in CASES.items() for each in cases.split()])
def test_hard_inputs_give_the_same_bits(target, spelling):
    record, other = _pair(target, spelling)
    codes = hard_operands(record, each=4096 // (record.m * record.n))
    ours = numerics.multiply_add(record, named_target(target), **codes)
    theirs = other.dpa(*(_tensor(each, record, name) for name, each in codes.items())).numpy()
    compared = np.ones(ours.shape, bool)
    if target == "gfx942" and record.a.format.bits == 8:
        compared = np.isfinite(codes["c"].view(np.float32))  # MMA-Sim can drop any other C; the chip does not
    if target.startswith("gfx") or record.a.format.bits == 64:  # its NaNs' bits are NVIDIA's, or the host's
        np.testing.assert_array_equal(np.isnan(ours.view(theirs.dtype))[compared], np.isnan(theirs)[compared])
        compared &= ~np.isnan(theirs)
    np.testing.assert_array_equal(ours[compared], theirs.view(ours.dtype)[compared])
