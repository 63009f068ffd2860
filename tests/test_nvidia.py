"""The multi-stage kernel on NVIDIA's chips, by the same checks as on AMD's: right in the emulator, with no finding."""

import itertools

import numpy as np
import pytest
from helpers import FORMATS, assert_product, bfloat16, from_parts, random
from test_amd import MX, SCHEDULES, check, operand

import tilery
from tilery import emulator
from tilery.formats import ELEMENTS
from tilery.kernels.gpu import shared
from tilery.runtime.arrays import numpy_dtype

TARGETS = ["sm_75", "sm_80", "sm_89", "sm_90", "sm_120"]
# Aligned, ragged, tiny, few-row, and ragged with rows that cp.async can take.
SHAPES = [(64, 64, 512), (37, 70, 299), (1, 3, 4), (9, 136, 288), (72, 24, 592)]


def pairs_of(target):
    dense = ["f16", "bf16", "f32", "f64", "i8", "i4"] + ["e4m3", "e5m2"] * (target not in ("sm_89", "sm_90"))
    weights = zip(itertools.cycle(("bf16", "f16") if target != "sm_75" else ("f16",)), FORMATS, strict=False)
    return [*((each, each) for each in dense), ("u8", "i8"), *weights, ("mxfp8", "mxfp4")]


@pytest.mark.parametrize(
    ("number", "target", "a", "b"),
    [(at, *each) for at, each in enumerate((target, *pair) for target in TARGETS for pair in pairs_of(target))],
)
def test_every_type_on_every_target(number, target, a, b):
    schedule = SCHEDULES[number % len(SCHEDULES)]
    schedule = schedule and {name: value for name, value in schedule.items() if name != "tiles_k" or b == "f16"}
    check(target, a, b, SHAPES[number % len(SHAPES)], schedule, ("CC", "CF", "FC", "FF")[number % 4])


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("schedule", [{"stages": 2}, {"stages": 3, "waves_k": 2, "split_k": 2}, {"tiles_m": 4}])
def test_copies_in_each_order(orders, schedule):
    with emulator.counting() as runs:
        check("sm_86", "f16", "f16", (40, 72, 424), schedule, orders)
    assert any(line[0].endswith("nvidia_feeds.py") and each.global_bytes for line, each in runs[0].by_line.items())


@pytest.mark.parametrize(("at", "pair"), list(enumerate([*itertools.product(MX, repeat=2), ("nvfp4", "nvfp4")])))
def test_sm_120_applies_block_scales_in_the_instruction(at, pair):
    assert "block_scale" in tilery.compile_matmul("sm_120", 8, 8, 64, a=pair[0], b=pair[1]).engine.instruction.name
    tiles = (4, 2, 1)[at % 3]
    schedule = {"waves_m": 1, "waves_n": 1, "waves_k": 1 + at % 2, "tiles_m": tiles, "tiles_n": 8 // tiles}
    check("sm_120", *pair, (66, 35, 288), schedule)


@pytest.mark.parametrize("activations", ["f16", "bf16"])
@pytest.mark.parametrize(("rows", "weights"), [(1, "mxfp4"), (16, "int4"), (5, "fp8"), (32, "int8"), (3, "mxfp8_e5m2")])
def test_few_rows_decode_weights_in_registers(activations, rows, weights):
    notes = " ".join(tilery.compile_matmul("sm_89", rows, 72, 2080, a=activations, b=weights).notes)
    assert "transpose is computed" in notes and "cp.async brings" in notes
    (a, _), (b, values), bias = operand(activations, (rows, 2080), 1), operand(weights, (2080, 72), 0), random((72,))
    assert_product(tilery.matmul(a, b, bias=bias, out_dtype="f32", emulate="sm_89"), a, values, bias)


@pytest.mark.parametrize("wide", [np.float16, bfloat16])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", ["e2m1", "i4", "u4", "i8", "u8", "e4m3", "e5m2", "e4m3fnuz", "e3m2"])
@pytest.mark.emulator_only
def test_every_code_is_decoded_exactly(name, order, wide):
    format = ELEMENTS[name]
    codes = np.zeros((32, 256), np.uint8, order)
    codes[np.arange(256) % 31, np.arange(256)] = np.arange(256) % (1 << format.bits)
    b = codes.view(numpy_dtype(format))
    given = tilery.pack(b) if order == "F" and format.bits < 8 and format.is_float else b
    got = tilery.matmul(np.ones((1, 32), wide), given, out_dtype="f32", emulate="sm_80")
    np.testing.assert_array_equal(got[0], b.astype(np.float32).sum(0))


def test_every_int4_code():
    codes = (np.arange(32)[:, None] + np.arange(16)).astype(np.uint8) % 16
    weights = from_parts("int4", codes, np.ones((1, 16), np.float16))
    got = tilery.matmul(np.eye(32, dtype=bfloat16), weights, emulate="sm_90")
    np.testing.assert_array_equal(got.astype(np.float32), weights.dequantize())


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100", "sm_120"])
def test_fp8_sums_keep_a_small_term_beside_a_large_one(target):
    a = np.zeros((5, 256), numpy_dtype(ELEMENTS["e4m3"]))
    a[:, 0], a[:, 128] = 256, 1
    assert (tilery.matmul(a, a.T, emulate=target, schedule={"waves_k": 1}) == 65537).all()
    whole = np.round(random((40, 208))).astype(a.dtype)  # sums that 13 bits hold
    assert_product(tilery.matmul(whole, whole.T, emulate=target, schedule={"waves_k": 1}), whole, whole.T)


@pytest.mark.parametrize("k", [4, 8])
def test_f32_is_rounded_only_where_that_is_permitted(k):
    a, one = np.float32([[2049], [2051]]), np.ones((1, 1), np.float32)
    schedule = {"instruction": f"mma.sync.aligned.m16n8k{k}.row.col.f32.tf32.tf32.f32"}
    assert tilery.matmul(a, one, emulate="sm_80").ravel().tolist() == [2049, 2051]
    assert tilery.matmul(a, one, precision="tf32", schedule=schedule, emulate="sm_80").ravel().tolist() == [2048, 2052]
    with pytest.raises(tilery.TileryError, match=r"these can: fma\.rn\.f32"):
        tilery.matmul(a, one, schedule=schedule, emulate="sm_80")
    assert "no matrix instruction" in " ".join(tilery.compile_matmul("sm_80", 8, 8, 8).notes)


def conflicts_in_the_pipeline(target, a, b, order, m=4096):
    """With the schedule of a large product, on one block of it."""
    full = tilery.compile_matmul(target, m, a=a, b=b, b_layout="kn" if order == "C" else "nk").schedule
    schedule = {name: full[name] for name in full if name != "programs"} if m > 16 else None
    with emulator.counting() as runs:
        check(target, a, b, (16, 128, 128 if schedule else 1024), schedule, "C" + order)
    lines = [each for line, each in runs[0].by_line.items() if line[0].endswith(("staging.py", "feeds.py"))]
    assert sum(each.scratch_bytes for each in lines) > 0
    return sum(each.bank_conflicts for each in lines)


@pytest.mark.parametrize(
    "case",
    [
        *((target, "f16", "f16", order) for target in ("sm_75", "sm_80", "sm_86") for order in "CF"),
        ("sm_80", "i8", "i8", "F"),
        ("sm_120", "mxfp4", "mxfp4", "F"),
        ("sm_80", "bf16", "mxfp4", "F", 1),
        ("sm_80", "bf16", "fp8", "F", 1),
    ],
)
def test_the_main_loop_has_no_bank_conflicts(case):
    assert conflicts_in_the_pipeline(*case) == 0


def test_it_would_have_some_without_the_swizzle(monkeypatch):
    monkeypatch.setattr(shared, "_find_swizzle", lambda _: ())
    assert conflicts_in_the_pipeline("sm_80", "bf16", "bf16", "C") > 0


@pytest.mark.parametrize(
    ("target", "a", "b", "options", "instruction", "loop"),
    [
        ("sm_75", "f16", "f16", {}, "m16n8k8.row.col.f32.f16", "ldmatrix"),
        ("sm_75", "i8", "i8", {"b_layout": "nk"}, "m8n8k16.row.col.s32.s8", "ldmatrix"),
        ("sm_80", "bf16", "bf16", {"bias": True, "activation": "gelu"}, "m16n8k16.row.col.f32.bf16", "x4.trans"),
        ("sm_80", "f16", "f16", {"k": 4099}, "m16n8k16.row.col.f32.f16", "ldmatrix"),
        ("sm_80", "f16", "f16", {"k": 4}, "m16n8k16.row.col.f32.f16", ""),
        ("sm_80", "f64", "f64", {"b_layout": "nk"}, "m8n8k4.row.col.f64", "cp.async"),
        ("sm_80", "f32", "f32", {"precision": "tf32"}, "m16n8k8.row.col.f32.tf32", "ldmatrix"),
        ("sm_86", "f32", "f32", {}, "fma.rn.f32", ""),
        ("sm_89", "e4m3", "e5m2", {"b_layout": "nk"}, "m16n8k32.row.col.f32.e4m3.e5m2", "cp.async"),
        ("sm_80", "bf16", "mxfp4", {"m": 1, "n": 14336}, "m16n8k16.row.col.f32.bf16", "fma.rn.bf16x2"),
        ("sm_89", "f16", "int4", {"m": 16, "n": 14336}, "m16n8k16.row.col.f32.f16", "fma.rn.f16x2"),
        ("sm_100", "i8", "i8", {}, "m16n8k32.row.col.s32.s8", "ldmatrix"),
        ("sm_120", "mxfp4", "mxfp4", {}, "kind::mxf4.block_scale", "cp.async"),
        ("sm_120", "nvfp4", "nvfp4", {}, "scale_vec::4X", "cp.async"),
        ("sm_120", "mxfp8", "mxfp6_e3m2", {}, "kind::mxf8f6f4", "ldmatrix"),
    ],
)
def test_ptxas_takes_each_kernel_with_no_spill(target, a, b, options, instruction, loop):
    report = tilery.compile_matmul(target, a=a, b=b, **options).report
    assert instruction in report.instruction and report.main_loop[report.instruction]
    assert any(loop in name for name in report.main_loop)
    assert report.spills == 0 and not any("ptxas says" in note for note in report.notes)


def test_a_spill_is_reported():
    assert tilery.compile_matmul("sm_80", a="i8", schedule={"waves_m": 4, "waves_n": 4, "tiles_m": 4}).report.spills
