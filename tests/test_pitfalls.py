"""Kinds of fault that other matrix libraries have had, each with a small input and its answer, on each kind of target.

The host runs its machine code. The others run in the emulator, so a pass also means that it had no finding.
"""

import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from helpers import bfloat16, from_parts
from test_compile import undefined_symbols

import tilery
from tilery import TileryError, codegen, emulator
from tilery.catalog import named_target
from tilery.emulator.buffers import lazy_zeros
from tilery.formats import f16
from tilery.kernels import choice
from tilery.kernels.problem import Matrix, Problem
from tilery.runtime import amx, host

# One of each kind: the host, AMX, Arm, MFMA with and without scales, WMMA, wgmma, and mma.sync with and without scales.
KINDS = [None, "graniterapids", "neoverse-v2", "gfx942", "gfx950", "gfx1100", "sm_90", "sm_120"]
e4m3 = ml_dtypes.float8_e4m3fn


def on_each_kind(*others):
    return pytest.mark.parametrize("target", [*KINDS, *others])


def product(target, a, b, **options):
    """As float64. gfx11 may be out by a last bit, so its sums are rounded to 20."""
    is_integer = getattr(a, "dtype", None) in (np.int8, np.uint8)
    result = tilery.matmul(a, b, emulate=target, out_dtype=None if is_integer else "f32", **options).astype(float)
    fraction, exponent = np.frexp(result)
    return np.ldexp(np.round(fraction * 2**20) / 2**20, exponent) if target == "gfx1100" else result


def assert_all(got, expected):
    np.testing.assert_array_equal(got, np.broadcast_to(expected, got.shape))


@on_each_kind("haswell")
@pytest.mark.parametrize(("a", "b", "answer"), [(np.uint8(255), np.int8(127), 64770), (*np.int8([-128] * 2), 32768)])
def test_integer_pairs_do_not_saturate_at_16_bits(target, a, b, answer):
    assert_all(product(target, np.full((1, 2), a), np.full((2, 1), b)), answer)
    assert_all(product(target, np.full((32, 128), a), np.full((32, 128), b).T), 64 * answer)  # for the tile engines


@on_each_kind()
def test_a_tail_of_k_reads_no_neighbour(target):
    for pitch in (33, 40):  # the second is aligned enough for cp.async and TMA
        a = np.full((32, pitch), np.nan, bfloat16)[:, :33]
        a[0] = 1
        assert_all(product(target, a, np.ones((33, 32), bfloat16))[0], 33)
    codes, scales = np.full((96, 2), 2, np.uint8), np.uint8([[127, 255]] * 3)
    weights = from_parts("mxfp4", np.tile(codes, 16), np.tile(scales, 16))
    for a in (np.ones((20, 96), bfloat16), tilery.quantize(np.ones((20, 96), np.float32), "mxfp4", axis=1)):
        assert_all(product(target, a, weights)[:, :2], [96, np.nan])


@on_each_kind()
def test_old_output_is_not_read(target):
    for size in (3, 32):
        ones, out = np.ones((size, size), bfloat16), np.full((size, size), np.nan, np.float32)
        assert_all(product(target, ones, ones, out=out), size)


@on_each_kind()
def test_f32_is_exact_unless_rounding_is_permitted(target):
    a, b = np.zeros((2, 32, 32), np.float32)
    a[:, 0], b[:, 0] = [2049, 2051] * 16, 1
    if target == "gfx1100":
        with pytest.raises(TileryError, match=r"no instruction that multiplies f32 by f32 exactly"):
            product(target, a, b.T)
        return
    assert_all(product(target, a, b.T).T, [2049, 2051] * 16)
    if target in ("gfx942", "sm_90", "sm_120"):
        assert_all(product(target, a, b.T, precision="tf32").T, [2048, 2052] * 16)


@on_each_kind("gfx1201")
@pytest.mark.parametrize(("dtype", "three"), [(e4m3, [1, 0, np.nan]), (ml_dtypes.float8_e4m3fnuz, [0.5, np.nan, 240])])
def test_fnuz_and_ocp_codes_keep_their_own_meanings(target, dtype, three):
    a, b = np.zeros((32, 32), dtype), np.zeros((256, 32), dtype)
    a[:, 0], b[:, 0] = 1, np.arange(256, dtype=np.uint8).view(dtype)
    got = product(target, a, b.T)
    assert_all(got[:, [0x38, 0x80, 0x7F]], three)
    assert_all(got, b[:, 0].astype(float))


@on_each_kind()
def test_the_end_codes_of_e8m0(target):
    weights = from_parts("mxfp4", np.full((32, 2), 2, np.uint8), np.uint8([[0, 255]]))
    activations = np.full((20, 32), 2.0**120, np.float32)
    for a in (activations.astype(bfloat16), tilery.quantize(activations, "mxfp8", axis=1)):
        assert_all(product(target, a, weights), [0.25, np.nan])


@on_each_kind()
def test_fp4_subnormals(target):
    codes = np.zeros((32, 4), np.uint8)
    codes[0] = 0, 1, 8, 9
    weights, ones = from_parts("mxfp4", codes, np.full((1, 4), 127, np.uint8)), np.ones((20, 32), np.float32)
    assert weights.dequantize()[0].tobytes() == np.float32([0, 0.5, -0.0, -0.5]).tobytes()
    for a in (ones.astype(bfloat16), tilery.quantize(ones, "mxfp4", axis=1)):
        assert_all(product(target, a, weights), [0, 0.5, 0, -0.5])


@on_each_kind()
@pytest.mark.parametrize(("name", "answer"), [("nvfp4", 8), ("nvfp4_divided", 0.5)])
def test_nvfp4s_outer_scale_multiplies_or_divides(target, name, answer):
    twos, one = np.full((16, 2), 4, np.uint8), np.full((1, 2), 0x38, np.uint8)
    weights = from_parts(name, twos, one, np.full((1, 2), 4, np.float32))
    assert_all(product(target, np.eye(16, dtype=bfloat16), weights), answer)


@on_each_kind("sm_89", "sm_100")
def test_fp8_sums_keep_a_small_term_beside_a_large_one(target):
    for rows in (1, 64):
        a = np.zeros((rows, 256), e4m3)
        a[:, 0], a[:, 128] = 256, 1
        assert_all(product(target, a, a.T), 65537)


@pytest.mark.parametrize("target", ["gfx1100", "gfx1100:wave64"])
@pytest.mark.parametrize("out_dtype", ["f32", "f16"])
def test_each_element_reaches_its_lane_on_gfx11(target, out_dtype):
    b = np.arange(256, dtype=np.float16).reshape(16, 16)
    got = tilery.matmul(np.eye(16, dtype=np.float16), b, out_dtype=out_dtype, emulate=target)
    np.testing.assert_allclose(got, b, 2**-22)


@on_each_kind()
def test_offsets_past_32_bits(target):
    rows = np.ndarray((3, 32), np.int8, lazy_zeros((1 << 32) + 32), 0, (1 << 31, 1))
    rows[...] = [[1], [2], [3]]
    assert_all(product(target, rows, np.ones((32, 32), np.int8)).T, [32, 64, 96])
    assert_all(product(target, np.ones((32, 3), np.int8), rows), 6)


@on_each_kind()
def test_no_alignment_is_assumed(target):
    assert_all(product(target, np.ones((64, 72), np.float16)[:, 1:65], np.ones((64, 64), np.float16)), 64)
    assert_all(product(target, np.ones((32, 16), np.float16), np.ones((16, 17), np.float16)), 16)


@pytest.mark.parametrize("gpu", ["gfx942", "sm_90"], indirect=True)
def test_a_batch_of_65537_is_one_launch_along_x(gpu):
    """The stand-ins refuse any other axis. The emulator would take long over this one, so it is only captured."""
    from mock_gpu import on_gpu

    ones = on_gpu(np.ones((65537, 1, 1), np.float16))
    assert_all(tilery.matmul(ones[:3], ones[:3]).cpu().numpy(), 1)
    gpu.capturing = True
    tilery.matmul(ones, ones)
    assert (len(gpu.graph), gpu.grids[-1]) == (1, 65537)


@pytest.mark.parametrize("target", KINDS[3:])
def test_no_stage_is_overwritten_early(target):
    a, b = np.ones((128, 256), np.float16), np.repeat(np.float16([1, 2, 3, 4]), 64 * 64).reshape(256, 64)
    schedule = {"waves_m": 8, "stages": 2}  # on sm_90, two warpgroups that share B
    if target == "sm_90":
        schedule["instruction"] = "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
    assert_all(product(target, a, b, schedule=schedule), 640)


@pytest.mark.parametrize(("dtype", "precision"), [(e4m3, "exact"), (np.int8, "exact"), (np.float32, "tf32")])
def test_wgmma_is_given_only_16_bit_operands_to_transpose(dtype, precision):
    a, b = np.eye(64).astype(dtype), (np.arange(64 * 64).reshape(64, 64) % 13).astype(dtype)
    for right, uses_wgmma in ((b, False), (tilery.pack(b), True)):
        with emulator.counting() as runs:
            assert_all(product("sm_90", a, right, precision=precision), b.astype(float))
        assert any("hopper" in line[0] for line in runs[0].by_line) == uses_wgmma


@pytest.mark.parametrize("gpu", ["gfx942", "sm_90"], indirect=True)
def test_a_side_stream_is_used_and_a_graph_replays_on_new_values(gpu):
    from mock_gpu import SIDE_STREAM, on_gpu

    a, b = on_gpu(np.ones((32, 16), np.float16)), on_gpu(np.ones((16, 32), np.float16))
    tilery.matmul(a, b)
    gpu.stream = SIDE_STREAM
    assert_all(tilery.matmul(a.fill_(2), b).cpu().numpy(), 32)
    gpu.capturing = True
    result = tilery.matmul(a, b)
    gpu.capturing = False
    a.fill_(3)
    gpu.replay()
    assert_all(result.cpu().numpy(), 48)
    assert gpu.launches[-3:] == [0, SIDE_STREAM, SIDE_STREAM]


@pytest.mark.parametrize(
    ("target", "a", "instruction"),
    [
        ("gfx1100", "f16", "v_mfma_f32_16x16x16_f16"),
        ("sapphirerapids", "f16", "tdpfp16ps"),
        ("sm_75", "f32", "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"),
    ],
)
def test_another_chips_instruction_never_reaches_llvm(target, a, instruction):
    with pytest.raises(TileryError, match=re.escape(instruction)):
        tilery.compile_matmul(target, a=a, precision="tf32", instruction=instruction)


@pytest.mark.parametrize("target", ["sapphirerapids", "gfx950", "gfx1100:wave64", "sm_80"])
def test_objects_for_other_chips_call_no_library_and_hold_no_assembly_text(target):
    kernel = tilery.compile_matmul(target, 64, 64, 64, a="bf16", b="mxfp4", out="f16", activation="gelu")
    if target.startswith("sm_"):
        assert not re.search(r"\.extern \.func|\bcall\b", kernel.asm)
        return
    assert set(re.findall(r' asm (?:sideeffect )?"([^"]*)"', kernel.llvm)) <= {""}
    assert undefined_symbols(codegen.to_object(kernel.llvm, kernel.function.target)) == []


def _bf16_ones(rows=32):
    return float(tilery.matmul(np.ones((rows, 32), bfloat16), np.ones((32, 64), bfloat16)).min())


def test_a_spawned_child_asks_for_amx_itself():
    """On a CPU that has none, this shows only that the child multiplies."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert (_bf16_ones(), pool.submit(_bf16_ones).result()) == (32, 32)


@pytest.mark.skipif(not host.can_run(named_target("sapphirerapids")), reason="this CPU has no AMX")
def test_amx_is_configured_anew_for_each_call_on_each_thread():
    text = (
        "declare void @llvm.x86.tilerelease()\ndefine void @release() {\ncall void @llvm.x86.tilerelease()\nret void\n}"
    )
    if amx.refusal():
        pytest.skip(amx.refusal())
    release = ctypes.CFUNCTYPE(None)(
        codegen.load(codegen.to_object(text, host.real_host()), "release", host.real_host())
    )
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda rows: release() or _bf16_ones(rows), [16, 64] * 50)) == {32}


def test_the_cache_tells_precisions_targets_and_wave_sizes_apart(gpu):
    from mock_gpu import on_gpu

    a, one = np.full((4, 1), 2051, np.float32), np.ones((1, 4), np.float32)
    for precision, answer in (("exact", 2051), ("tf32", 2052)):
        gpu.restart()
        assert_all(tilery.matmul(on_gpu(a), on_gpu(one), precision=precision).cpu().numpy(), answer)
    matrix = Matrix(f16, 128, 2)
    targets = map(named_target, ("gfx1100", "gfx1100:wave64", "gfx1101", "gfx1201"))
    assert len({repr(choice.plan(Problem(64, 64, 64, matrix, matrix, matrix), each).kernel) for each in targets}) == 4
