"""Products with quantized and narrow operands, against float64 products of the values they stand for."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from helpers import FORMATS, assert_product, bfloat16, from_parts, random
from hypothesis import given, settings
from hypothesis import strategies as st
from simulators import simulated

import tilery
from tilery import formats
from tilery.scaled_formats import SCALED

NARROW = [np.dtype(each.dtype) for each in formats.BY_DTYPE.values() if each.is_float and each.bits <= 8]
rows = st.sampled_from([1, 1, 2, 3, 4, 5, 7, 8, 11, 13, 33, 70])
sizes = st.one_of(st.integers(0, 70), st.sampled_from([128, 257, 512, 1100]))


def any_operand(name, k, n):
    """Random codes and scales, for the formats that `quantize` does not make too."""
    record, rng = SCALED[name], np.random.default_rng(k)

    def finite(format, *shape):
        if format.bits > 8:
            return rng.uniform(0.5, 2, shape).astype(format.dtype)
        usable = [code for code, value in enumerate(format.values()) if value == 0 or 2**-9 <= abs(value) < 2**9]
        return rng.choice(usable, shape).astype(np.uint8).view(np.int8 if format is formats.i8 else np.uint8)

    levels = [finite(level.format, -(-k // level.span) if level.span else 1, n) for level in record.levels]
    return from_parts(name, finite(record.element, k, n).view(np.uint8), *levels)


@settings(max_examples=70)
@given(
    rows,
    sizes,
    sizes,
    st.sampled_from(list(SCALED)),
    st.sampled_from([bfloat16, bfloat16, "f4", "f2", "f8"]),
    st.booleans(),
)
def test_dense_activations_against_any_format(m, n, k, name, dtype, transposed):
    tilery.set_num_threads(1 + m % 3)
    a, b = np.asarray(random((m, k), dtype), order="F" if transposed else "C"), any_operand(name, k, n)
    assert_product(tilery.matmul(a, b, out_dtype="f64" if dtype == "f8" else "f32"), a, b.dequantize())


@settings(max_examples=45)
@given(rows, sizes, sizes, st.sampled_from(FORMATS), st.sampled_from([*FORMATS, *["same"] * 6, "dense", "packed"] * 2))
def test_a_quantized_left_operand(m, n, k, left, right):
    tilery.set_num_threads(1 + m % 3)
    a, b = tilery.quantize(random((m, k)), left, axis=1), random((k, n), seed=1)
    given = (
        b
        if right == "dense"
        else tilery.pack(b)
        if right == "packed"
        else tilery.quantize(b, right.replace("same", left))
    )
    result = tilery.matmul(a, given)
    assert result.dtype == np.float32
    assert_product(result, a.dequantize(), b if right == "dense" else given.dequantize())


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_many_rows_in_many_tasks(name):
    tilery.set_num_threads(3)
    x, b = random((1100, 600)), tilery.quantize(random((600, 200), seed=1), name)
    a = tilery.quantize(x, name, axis=1)
    assert_product(tilery.matmul(a, b), a.dequantize(), b.dequantize())
    assert_product(tilery.matmul(x, b), x, b.dequantize())


def test_batches_bias_and_activation():
    a, b = random((3, 1, 2, 96), bfloat16), tilery.quantize(random((4, 96, 50)), "int4")
    bias = random((50,), bfloat16)
    result = tilery.matmul(a, b, bias=bias, activation="gelu")
    assert result.dtype == bfloat16
    assert_product(result, a, b.dequantize(), bias, "gelu")
    left = tilery.quantize(random((5, 1, 96)), "mxfp4", axis=-1)
    assert_product(tilery.matmul(left, a[0, 0].T), left.dequantize(), a[0, 0].T)


@pytest.mark.parametrize("name", ["int4", "mxfp4", "int8", "fp8"])
@pytest.mark.parametrize("m", [1, 3, 45])
def test_int8_precision_rounds_each_block_of_32_at_most(name, m):
    a, b = random((m, 608)) * np.exp2(np.arange(608) // 32, dtype=np.float32), tilery.quantize(random((608, 70)), name)
    steps = np.repeat(np.abs(a).reshape(m, -1, 32).max(-1), 32, -1) / 127
    error = np.abs(tilery.matmul(a, b, precision="int8") - a.astype(np.float64) @ b.dequantize())
    assert (error <= 0.25 * steps @ np.abs(b.dequantize())).all()
    a[0, 5] = np.nan
    assert np.isnan(tilery.matmul(a, b, precision="int8")).all(1).tolist() == [True] + [False] * (m - 1)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("m", [1, 2, 4])
def test_activations_are_not_rounded_however_far_apart_they_are(dtype, m):
    """Each column picks out one activation, beside others up to 2^200 times as large."""
    reach = 100 if dtype is bfloat16 else 13
    a = (random((m, 64)) * np.exp2(np.random.default_rng(0).integers(-reach, reach, (m, 64)))).astype(dtype)
    for name in ("mxfp4", "int4"):
        result = tilery.matmul(a, tilery.quantize(np.eye(64, dtype=np.float32), name), out_dtype="f32")
        np.testing.assert_array_equal(result, a.astype(np.float32))


@pytest.mark.parametrize("m", [1, 4])
def test_infinite_and_nan_activations(m):
    a, b = np.ones((m, 64), bfloat16), tilery.quantize(np.tile(np.float32([1, -1, 0]), (64, 1)), "mxfp4")
    for value, expected in ((np.inf, [np.inf, -np.inf, np.nan]), (np.nan, [np.nan] * 3)):
        a[0, 40] = value
        np.testing.assert_array_equal(tilery.matmul(a, b, out_dtype="f32"), [expected] + [[64, -64, 0]] * (m - 1))


def check_every_code(dtype, a_dtype, ms=(1, 20)):
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    # With and without the codes that need the careful decoder.
    for kept in (slice(None), np.abs(values) < 2**15):
        b = np.zeros((16, len(values[kept])), dtype)
        b[np.arange(b.shape[1]) % 16, np.arange(b.shape[1])] = codes[kept]
        for m in ms:
            result = tilery.matmul(np.ones((m, 16), a_dtype), tilery.pack(b), out_dtype="f32")
            np.testing.assert_array_equal(result[-1], values[kept])
    return codes, values


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_of_plain_narrow_arrays(dtype):
    codes, values = check_every_code(dtype, bfloat16)
    one = np.ones((1, 1), np.float32)
    np.testing.assert_array_equal(tilery.matmul(one, codes[None])[0], values)
    np.testing.assert_array_equal(tilery.matmul(codes[:, None], np.ones((1, 20), dtype))[:, 0], values)
    b = np.resize(codes, (2, 37, 50))
    assert pickle.loads(pickle.dumps(tilery.pack(b))).unpack().tobytes() == b.tobytes()


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_integers_give_i32(dtype):
    a, b = random((9, 70), np.int8), random((70, 30), np.int8).astype(dtype)
    for right in (b, tilery.pack(b)):
        assert_product(tilery.matmul(a, right), a, b)
    assert tilery.matmul(b.T, b).dtype == np.int32


class TestPitfalls:
    def test_fnuz_against_ocp(self):
        codes, one = np.uint8([[0x38, 0x80, 0x7F]]), np.ones((1, 1), np.float32)
        np.testing.assert_array_equal(tilery.matmul(one, codes.view("float8_e4m3fn")), [[1, 0, np.nan]])
        np.testing.assert_array_equal(tilery.matmul(one, codes.view("float8_e4m3fnuz")), [[0.5, np.nan, 240]])

    @pytest.mark.parametrize(("m", "dtype"), [(1, bfloat16), (4, bfloat16), (1, np.float32), (40, np.float32)])
    def test_the_end_codes_of_e8m0(self, m, dtype):
        b = from_parts("mxfp4", np.full((32, 3), 2, np.uint8), np.uint8([[0, 255, 254]]))
        np.testing.assert_array_equal(
            tilery.matmul(np.full((m, 32), 2.0**120, dtype), b)[0, :2].astype("f"), [0.25, np.nan]
        )
        assert tilery.matmul(np.full((m, 32), 2.0**-126, dtype), b)[0, 2] == 64

    def test_k_of_96_stops_at_its_own_scales(self):
        b = from_parts("mxfp4", np.full((96, 2), 2, np.uint8), np.uint8([[127, 255]] * 3))
        assert tilery.matmul(np.ones(96, bfloat16), b)[0] == 96

    def test_fp8_sums_keep_all_their_bits(self):
        x = np.zeros(256, ml_dtypes.float8_e4m3fn)
        x[0], x[128] = 256, 1
        assert tilery.matmul(x, x) == 65537

    def test_the_largest_integer_sums_do_not_saturate(self):
        b = tilery.quantize(np.tile(np.float32([6, -6]), (64, 1)), "mxfp4")
        for a, precision in ((np.full(64, 127, np.float32), "int8"), (np.full(64, -255, bfloat16), "exact")):
            assert tilery.matmul(a, b, precision=precision, out_dtype="f32").tolist() == [
                384 * float(a[0]),
                -384 * float(a[0]),
            ]


@pytest.mark.parametrize(
    "target", ["skylake-avx512", "icelake-server", "znver5", "alderlake", "neoverse-n1", "neoverse-v2", "haswell"]
)
def test_on_other_cpus(target):
    with simulated(target):
        for name, m in (("mxfp4", 1), ("int4", 7), ("mxfp6_e3m2", 3), ("fp8", 2), ("q6_k", 1), ("q4_k", 14)):
            a, b = random((m, 544), bfloat16), any_operand(name, 544, 70)
            assert_product(tilery.matmul(a, b, out_dtype="f32"), a, b.dequantize())
        x = random((9, 96))
        a, b = tilery.quantize(x, "mxfp4", axis=1), any_operand("mxfp4", 96, 70)
        assert_product(tilery.matmul(a, b), a.dequantize(), b.dequantize())
        whole = np.rint(x * 20)
        whole[:, ::32] = 127  # so that rounding to int8 changes nothing
        assert_product(tilery.matmul(whole, b, precision="int8"), whole, b.dequantize())
    np.testing.assert_array_equal(a.dequantize(), tilery.quantize(x, "mxfp4", axis=1).dequantize())


@pytest.mark.parametrize("target", ["znver5", "neoverse-v2"])
def test_a_format_with_offsets_stays_in_f32_where_bf16_is_permitted(target):
    assert tilery.compile_matmul(target, 1, 64, 256, a="f32", b="q4_k", precision="bf16").report.shape[2] == 1
