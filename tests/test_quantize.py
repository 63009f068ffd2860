"""`tilery.quantize` against independent statements of each rule, and what a quantized operand holds."""

import copy
import pickle
import threading

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import FORMATS, at_page_edge, bfloat16, random, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import tilery
from tilery import TileryError, formats, scaled_formats
from tilery.api import plane_codec

MX = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp6_e3m2": ml_dtypes.float6_e3m2fn,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
}


def rounded(x, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -top, top).astype(dtype).astype(np.float32)


def wide_ranging(k, n):
    """bf16 values, which often tie, in columns from the subnormal to the huge."""
    return (random((k, n)) * np.exp2(np.linspace(-140, 124, n))).astype(bfloat16).astype(np.float32)


@pytest.mark.parametrize("format", [each for each in formats.BY_DTYPE.values() if each.bits <= 8] + [formats.e8m0])
def test_every_code_agrees_with_ml_dtypes(format):
    expected = np.arange(2**format.bits, dtype=np.uint8).view(format.dtype).astype(np.float64)
    np.testing.assert_array_equal(format.values(), expected)
    assert (np.signbit(format.values()) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("name", MX)
def test_mx_follows_the_ocp_rule(name):
    x = wide_ranging(96, 500)
    blocks = x.reshape(3, 32, 500).astype(np.float64)
    top = np.floor(np.log2(float(ml_dtypes.finfo(MX[name]).max)))
    with np.errstate(divide="ignore"):
        scales = np.exp2(np.maximum(np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - top, -127))
    expected = (rounded(blocks / scales, MX[name]) * scales).reshape(x.shape)
    np.testing.assert_array_equal(tilery.quantize(x, name).dequantize(), expected)


def test_ties_go_to_even_and_large_elements_saturate():
    x = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -7.9]], np.float32)
    assert tilery.quantize(x, "mxfp4", axis=1).dequantize().tolist() == [[0, 1, 1, 2, 2, 4, 4, -6]]
    assert tilery.quantize(np.array([[500.0]]), "mxfp8").dequantize() == 448
    x = np.array([[-8, 0.5, 1.5, 2.5, -2.5, 7.9]], np.float32)
    assert tilery.quantize(x, "int4", axis=1).dequantize().tolist() == [[-8, 0, 2, 2, -2, 7]]


@pytest.mark.parametrize(("name", "kind"), [("int4", "Q4_0"), ("int8", "Q8_0")])
def test_integers_match_gguf_where_nothing_ties(name, kind):
    x, kind = random((40, 256)), gguf.GGMLQuantizationType[kind]
    expected = gguf.dequantize(gguf.quantize(x, kind), kind)
    np.testing.assert_array_equal(tilery.quantize(x.T, name).dequantize(), expected.T)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_an_f16_scale_saturates_and_underflows_gracefully(name):
    x = np.array([[1e-30, 3e-5, 1e30]], np.float32)
    tiny, small, huge = tilery.quantize(x, name).dequantize()[0]
    assert tiny == 0
    assert small == pytest.approx(3e-5, rel=0.02)
    assert huge == 65504 * (8 if name == "int4" else 127)


def test_fp8_scales_each_column():
    x = wide_ranging(70, 90)[:, 10:]
    scales = np.abs(x).max(0) / np.float32(448)
    expected = rounded(x / scales, ml_dtypes.float8_e4m3fn) * scales
    np.testing.assert_array_equal(tilery.quantize(x, "fp8").dequantize(), expected)


def test_nvfp4_has_two_levels():
    x = random((64, 70)) * np.linspace(0.01, 50, 70, dtype=np.float32)
    blocks, outer = x.reshape(4, 16, 70), np.abs(x).max() / np.float32(2688)
    scales = rounded(np.abs(blocks).max(1, keepdims=True) / np.float32(6) / outer, ml_dtypes.float8_e4m3fn)
    expected = rounded(blocks / (scales * outer), ml_dtypes.float4_e2m1fn) * scales * outer
    np.testing.assert_array_equal(tilery.quantize(x, "nvfp4").dequantize(), expected.reshape(x.shape))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_becomes_nan_and_goes_no_further(name, special):
    x = np.ones((64, 3), np.float32)
    x[33, 1], x[:, 2] = special, 0
    operand = tilery.quantize(x, name)
    expected = np.zeros(x.shape, bool)
    expected[{"fp8": slice(33, 34), "nvfp4": slice(32, 48)}.get(name, slice(32, 64)), 1] = True
    np.testing.assert_array_equal(np.isnan(operand.dequantize()), expected)
    np.testing.assert_allclose(tilery.matmul(np.ones(64, np.float32), operand), [64, np.nan, 0], rtol=0.01)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8"])
def test_either_axis_any_storage_batches_and_threads(name):
    x = random((2, 1, 1100, 1030)).astype(bfloat16)
    tilery.set_num_threads(1)
    expected = np.stack([tilery.quantize(each[0].astype(np.float32), name).dequantize() for each in x])[:, None]
    tilery.set_num_threads(3)
    np.testing.assert_array_equal(tilery.quantize(at_page_edge(x), name).dequantize(), expected)
    np.testing.assert_array_equal(tilery.quantize(x.mT.copy(), name, axis=-1).dequantize(), expected.mT)
    tensor = torch.nn.Parameter(torch.from_numpy(x.astype(np.float32)).repeat_interleave(2, -1))[..., ::2]
    np.testing.assert_array_equal(tilery.quantize(tensor, name, axis=2).dequantize(), expected)


SPECIALS = [0, -0.0, np.nan, np.inf, -np.inf, 1e-45, -1e-39, 2.0**-126, 6e-8, 448, 65504, 3.4e38, -3.4e38]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=25)
@given(
    shape=st.tuples(st.lists(st.integers(0, 2), max_size=2), st.integers(0, 600), st.integers(0, 140)),
    steps=st.tuples(*[st.sampled_from([1, 1, -1, 3, 0])] * 2),
    flags=st.tuples(*[st.booleans()] * 3),
    size=st.sampled_from([1, 1e-3, 300]),
    specials=st.lists(st.tuples(st.integers(0, 1 << 20), st.sampled_from(SPECIALS)), max_size=4),
)
def test_any_shape_strides_and_values(name, shape, steps, flags, size, specials):
    (batch, k, n), (is_left, by_columns, at_end) = shape, flags
    stored = random(
        (*batch, *(count and (count - 1) * abs(step) + 1 for count, step in zip((k, n), steps, strict=True)))
    )
    stored *= size
    for at, value in specials * bool(stored.size):
        stored.flat[at % stored.size] = value
    stored = at_page_edge(stored.mT.copy(), at_end).mT if by_columns else at_page_edge(stored, at_end)
    x = np.broadcast_to(stored[..., :: steps[0] or 1, :: steps[1] or 1], (*batch, k, n))
    got = tilery.quantize(x.mT, name, -1).dequantize().mT if is_left else tilery.quantize(x, name, -2).dequantize()
    assert got.shape == x.shape
    record = scaled_formats.SCALED[name]
    for index in np.ndindex(*batch) if k * n else ():
        np.testing.assert_array_equal(got[index], tilery.quantize(x[index].copy(), name).dequantize())
        starts, given = np.arange(0, k, record.block or k), x[index].astype(np.float64)

        def of_block(values, starts=starts):
            return np.repeat(np.maximum.reduceat(values, starts), record.block or k, 0)[:k]

        spoilt = ~np.isfinite(given)
        np.testing.assert_array_equal(np.isnan(got[index]), of_block(spoilt) if record.block else spoilt)
        magnitudes = np.where(spoilt, 0, abs(given))
        largest = of_block(magnitudes)
        # The widest step is a quarter of the block's largest magnitude; an MX block may also saturate by as much.
        allowed = largest * {"int8": 1 / 200, "int4": 1 / 7.9, "fp8": 1 / 27}.get(name, 1 / 4)
        allowed += {"int": 2.0**-17, "nvf": magnitudes.max() * 2.0**-17}.get(name[:3], 0) + 2.0**-126
        saturates = name.startswith("int") & (largest > 65504 * 8)
        assert (np.isnan(got[index]) | saturates | (abs(got[index] - np.where(spoilt, 0, given)) <= allowed)).all()
        assert not np.isinf(got[index]).any()


def test_ctrl_c_stops_every_thread(monkeypatch):
    stored = []

    def write(*_):
        stored.append(1)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    monkeypatch.setattr(plane_codec, "write", write)
    tilery.set_num_threads(3)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        tilery.quantize(np.broadcast_to(np.float32(1), (1024, 1 << 21)), "mxfp4")
    assert threading.active_count() == before
    assert len(stored) < 2048


def test_no_thread_can_be_started(monkeypatch):
    def start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    tilery.set_num_threads(3)
    assert (tilery.quantize(np.ones((1024, 3072), np.float32), "mxfp4").dequantize() == 1).all()


@pytest.mark.parametrize("name", FORMATS)
def test_size_and_copies(name):
    operand, record = tilery.quantize(random((256, 128)), name), scaled_formats.SCALED[name]
    bits = record.element.bits + sum(level.format.bits / (level.span or 256) for level in record.scales)
    assert operand.nbytes <= 1.1 * 256 * 128 * bits / 8
    for shape in ((2, 45, 7), (0, 5), (5, 0)):
        operand = tilery.quantize(random(shape), name, axis=-1)
        for each in (pickle.loads(pickle.dumps(operand)), copy.deepcopy(operand)):
            assert (each.shape, each.format) == (shape, name)
            assert each.dequantize().tobytes() == operand.dequantize().tobytes()


def test_temporary_memory_is_bounded():
    code = """
        import resource
        x = np.ones((4096, 16384), np.float16)
        tilery.quantize(x[:, :1024], "nvfp4")
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        before = peak()
        result = tilery.quantize(x, "nvfp4")
        print(peak() - before - result.nbytes)
    """
    assert int(run_python(code, TILERY_NUM_THREADS="2")) < 24 << 20  # the array is 128 MiB


def test_a_new_format_is_only_a_record(monkeypatch):
    record = scaled_formats.ScaledFormat(
        "mxint4", formats.i4, (scaled_formats.Scale(formats.e8m0, 16),), rule="exponent"
    )
    monkeypatch.setitem(scaled_formats.SCALED, "mxint4", record)
    b = np.random.default_rng(0).integers(4, 8, (50, 20)).astype(np.float32) / 64
    assert (tilery.matmul(np.ones((1, 50), bfloat16), tilery.quantize(b, "mxint4"), out_dtype="f32") == b.sum(0)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((4, 4)), "mxfp5"), "Did you mean"),
        ((np.ones((4, 4)), "q4_k"), "unknown format to quantize to"),
        ((np.ones((4, 4)), ["mxfp4"]), "unknown format"),
        ((np.ones(4), "mxfp4"), "matrix"),
        ((np.ones((4, 4), np.int64), "mxfp4"), "int64"),
        ((np.ones((4, 4)), "mxfp4", 2), "axis must be K's"),
        ((np.ones((4, 4)), "mxfp4", 1.0), "axis must be K's"),
        ((np.broadcast_to(1.0, (2**29, 2**29)), "mxfp4"), "cannot be allocated"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(TileryError, match=message):
        tilery.quantize(*arguments)


def test_blocks_must_run_along_k():
    x = np.ones((32, 32), np.float32)
    with pytest.raises(TileryError, match="axis=1"):
        tilery.matmul(tilery.quantize(x, "mxfp4"), x)
    with pytest.raises(TileryError, match="axis=0"):
        tilery.matmul(x, tilery.quantize(x, "mxfp4", axis=1))
