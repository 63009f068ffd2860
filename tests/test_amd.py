"""The GPU matmul from end to end, in the emulator. A finding there is an exception, so each pass also means none."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from helpers import FORMATS, assert_product, bfloat16, from_parts, random

import tilery
from tilery import TileryError, emulator
from tilery.formats import ELEMENTS
from tilery.kernels.gpu import shared
from tilery.runtime.arrays import numpy_dtype

CDNA = ["gfx908", "gfx90a", "gfx942", "gfx950"]
TARGETS = [*CDNA, "gfx1100", "gfx1201", "gfx1100:wave64", "gfx1201:wave64"]
MX = [name for name in FORMATS if name.startswith("mx")]
SHAPES = [(64, 64, 512), (37, 70, 299), (1, 3, 4), (17, 136, 288), (70, 6, 600)]  # aligned, ragged and tiny
SCHEDULES = [
    None,
    {"waves_m": 2, "waves_n": 2, "tiles_m": 1, "tiles_n": 1, "stages": 1},
    {"waves_m": 1, "waves_n": 1, "tiles_m": 4, "tiles_n": 2, "stages": 3, "tiles_k": 2, "waves_k": 1},
    {"waves_m": 1, "waves_n": 2, "tiles_m": 1, "tiles_n": 2, "waves_k": 2},
    None,
    {"waves_n": 1, "tiles_n": 4, "split_k": 2},
    {"waves_m": 1, "waves_n": 1, "tiles_m": 2, "tiles_n": 1, "split_k": 3, "stages": 1},
]


def operand(name, shape, axis):
    """An operand whose K is `axis`, and its values."""
    if name in FORMATS:
        spread = 2.0 ** np.random.default_rng(axis).integers(-2, 3, shape)  # so that neighbouring scales differ
        quantized = tilery.quantize((random(shape, seed=axis) * spread**3).astype(np.float32), name, axis)
        return quantized, quantized.dequantize()
    format = ELEMENTS[name]
    values = random(shape, seed=axis)
    values[abs(values) < 2**-14] = 0  # gfx90a flushes f16's subnormals
    if format.is_integer:
        values = np.random.default_rng(axis).integers(format.min, format.max, shape, endpoint=True)
    return (values.astype(numpy_dtype(format)),) * 2


def check(target, a, b, shape, schedule=None, orders="CC"):
    m, n, k = shape
    (left, x), (right, y) = operand(a, (m, k), 1), operand(b, (k, n), 0)
    left, right = (
        np.asarray(each, order=order) if isinstance(each, np.ndarray) else each
        for each, order in zip((left, right), orders, strict=True)
    )
    out_dtype = "f32" if {a, b} & {"f16", "bf16"} else None
    assert_product(tilery.matmul(left, right, out_dtype=out_dtype, schedule=schedule, emulate=target), x, y)


def pairs_of(target):
    dense = ["f16", "bf16", "i8", "u8", "i4", "u4", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"]
    dense += ["f32"] * (target in CDNA) + ["f64"] * (target in CDNA[1:])
    weights = zip(itertools.cycle(("bf16", "f16")), FORMATS, strict=False)
    return [*((each, each) for each in dense), ("u8", "i8"), ("i4", "u4"), *weights, ("mxfp8", "mxfp4")]


# Shapes, schedules and operand orders cycle with coprime periods, so that each meets all of the others.
@pytest.mark.parametrize(
    ("number", "target", "a", "b"),
    [(at, *each) for at, each in enumerate((target, *pair) for target in TARGETS for pair in pairs_of(target))],
)
def test_every_type_on_every_target(number, target, a, b):
    schedule = SCHEDULES[number % len(SCHEDULES)]
    if schedule and (a not in ("f16", "f32", "f64") or b in FORMATS):
        schedule = {name: value for name, value in schedule.items() if name != "tiles_k"}  # some need more
    check(target, a, b, SHAPES[number % len(SHAPES)], schedule, ("CC", "CF", "FC", "FF")[number % 4])


@pytest.mark.parametrize(("at", "pair"), list(enumerate(itertools.product(MX, repeat=2))))
def test_scaled_mfma_takes_any_pair_in_both_shapes(at, pair):
    for shape, tiles in (("16x16x128", (4, 2, 1)[at % 3]), ("32x32x64", (1, 4, 2)[at % 3])):
        schedule = {"instruction": f"v_mfma_scale_f32_{shape}_f8f6f4", "waves_m": 1, "waves_n": 1, "waves_k": 1}
        check("gfx950", *pair, (66, 35, 288), schedule | {"tiles_m": tiles, "tiles_n": 4 // tiles})


@pytest.mark.parametrize(
    ("target", "a", "b", "instruction"),
    [
        ("gfx908", "f32", "f32", "v_mfma_f32_32x32x2f32"),
        ("gfx942", "f32", "f32", "v_mfma_f32_32x32x2_f32"),
        ("gfx942", "f16", "f16", "v_mfma_f32_32x32x8_f16"),
        ("gfx942", "u8", "u8", "v_mfma_i32_32x32x16_i8"),
        ("gfx942", "e4m3fnuz", "e5m2fnuz", "v_mfma_f32_32x32x16_fp8_bf8"),
        ("gfx942", "f32", "mxfp4", None),
        ("gfx950", "e4m3", "e5m2", "v_mfma_f32_16x16x32_fp8_bf8"),
        ("gfx950", "e2m1", "e3m2", "v_mfma_f32_32x32x64_f8f6f4"),
        ("gfx950", "e4m3", "mxfp4", "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", "fp8", "fp8", None),
        ("gfx1201", "nvfp4", "int4", None),
        ("gfx1201", "i4", "i4", "v_wmma_i32_16x16x16_iu4"),
        *(("sm_80", each, each, None) for each in ("f16", "bf16", "i8", "f64")),
    ],
)
def test_other_instructions(target, a, b, instruction):
    check(target, a, b, (37, 70, 299), {"instruction": instruction})


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_the_largest_blocks_in_more_than_one_band(target):
    schedule = tilery.compile_matmul(target, a="f16").schedule
    counts = {name: schedule[name] for name in ("waves_m", "waves_n", "tiles_m", "tiles_n", "tiles_k", "stages")}
    check(target, "f16", "f16", (260, 264, 136), counts)
    check(target, "f16", "f16", (11 * 16 - 3, 3 * 16, 8), dict.fromkeys(counts, 1))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_batches_and_epilogues_with_k_split_between_workgroups(activation):
    a, b, bias = random((2, 1, 3, 400), np.float16), random((3, 400, 20), np.float16), random((3, 3, 20), bfloat16)
    with emulator.counting() as runs:
        got = tilery.matmul(a, b, bias=bias, activation=activation, schedule={"split_k": 3}, emulate="gfx942")
    assert_product(got, a, b, bias, activation)
    assert len(runs) == 2


def test_few_rows_split_k_with_no_atomics():
    kernel = tilery.compile_matmul("gfx942", 4, 4096, 4096, a="bf16", b="mxfp4")
    assert kernel.schedule["split_k"] > 1
    assert kernel.schedule["programs"] >= 304
    assert "atomic" not in kernel.asm


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("name", ["e5m2", "e5m2fnuz"])
def test_every_code_of_an_e5m2_is_read_as_what_it_is(target, name):
    codes = np.arange(256, dtype=np.uint8).view(numpy_dtype(ELEMENTS[name]))[None]
    got = tilery.matmul(np.ones((1, 1), codes.dtype), codes, emulate=target)
    np.testing.assert_array_equal(got, codes.astype(np.float32))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_edges_take_nothing_from_their_neighbours(target):
    a, b = np.full((32, 33), np.nan, bfloat16), np.ones((33, 5), bfloat16)
    a[0], b[:, 4] = 1, np.inf
    np.testing.assert_allclose(tilery.matmul(a, b, emulate=target)[0].astype(float), [33, 33, 33, 33, np.inf])


@pytest.mark.parametrize("target", ["gfx90a", "gfx1201:wave64"])
def test_formats_that_come_only_from_checkpoints(target):
    rng, a = np.random.default_rng(0), random((5, 512), np.float16)

    def level(span, dtype):
        return rng.integers(1, 9, (512 // span, 20)).astype(dtype)

    for name, bits, levels in (
        ("q4_k", 4, [level(32, "u1"), level(256, "f2"), level(32, "u1"), level(256, "f2")]),
        ("q6_k", 6, [-level(16, "i1"), level(256, "f2")]),
        ("fp8_block128", 6, [level(128, "f4")]),
        ("nvfp4_divided", 4, [level(16, "u1") + 50, level(512, "f4")]),
    ):
        b = from_parts(name, rng.integers(0, 1 << bits, (512, 20), np.uint8), *levels)
        assert_product(tilery.matmul(a, b, out_dtype="f32", emulate=target), a, b.dequantize())


def test_batches_of_quantized_and_packed_weights():
    a, b = random((2, 5, 70), bfloat16), random((2, 70, 9))
    for weights in (tilery.quantize(b, "mxfp6_e3m2", 1), tilery.pack(b.astype(ml_dtypes.float4_e2m1fn))):
        assert_product(tilery.matmul(a, weights, emulate="gfx950"), a, weights.dequantize())


def test_f32_is_rounded_only_where_that_is_permitted():
    def product(target, precision):
        return tilery.matmul(np.float32([[2049], [2051]]), np.ones((1, 1), "f4"), precision=precision, emulate=target)

    assert product("gfx942", "exact").ravel().tolist() == [2049, 2051]
    assert product("gfx942", "tf32").ravel().tolist() == [2048, 2052]
    np.testing.assert_allclose(product("gfx1201", "bf16"), 2048)
    with pytest.raises(TileryError, match="precision='bf16'"):
        product("gfx1201", "exact")


def conflicts_in_the_pipeline(target, a, b, order):
    """With the schedule of a 4096^3 product, on one block of it."""
    full = tilery.compile_matmul(target, a=a, b=b, b_layout="kn" if order == "C" else "nk").schedule
    with emulator.counting() as runs:
        check(target, a, b, (16, 256, 256), {name: full[name] for name in full if name != "programs"}, "C" + order)
    lines = [traffic for line, traffic in runs[0].by_line.items() if line[0].endswith("staging.py")]
    assert sum(each.scratch_bytes for each in lines) > 0
    return sum(each.bank_conflicts for each in lines)


@pytest.mark.parametrize(
    ("target", "a", "b", "order"),
    [
        *((target, "f16", "f16", "C") for target in TARGETS[:6]),
        *(("gfx950", each, each, "F") for each in ("f16", "mxfp4", "mxfp6_e2m3")),
        ("gfx942", "i8", "i8", "C"),
        ("gfx942", "bf16", "mxfp4", "F"),
    ],
)
def test_the_main_loop_has_no_bank_conflicts(target, a, b, order):
    assert conflicts_in_the_pipeline(target, a, b, order) == 0


def test_it_would_have_some_without_the_swizzle(monkeypatch):
    monkeypatch.setattr(shared, "_find_swizzle", lambda _: ())
    assert conflicts_in_the_pipeline("gfx942", "bf16", "bf16", "F") > 0
