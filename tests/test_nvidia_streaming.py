"""Hopper's kernel for few rows."""

import inspect

import numpy as np
import pytest
from helpers import assert_product, bfloat16, random, seeds
from test_amd import operand

import tilery
from tilery import emulator
from tilery.kernels.hopper import stream, stream_recipe


def streamed(a, b, **options):
    """The emulated product, which must have come from this kernel."""
    with emulator.counting() as runs:
        got = tilery.matmul(a, b, emulate="sm_90", **options)
    (run,) = runs
    source, first = inspect.getsourcelines(stream._Sums)  # adding up the waves' sums, after it, may have conflicts
    own = [each for at, each in run.by_line.items() if at[0] == stream.__file__ and at[1] < first + len(source)]
    assert own and not any(each.bank_conflicts for each in own)
    return got


@pytest.fixture
def few_processors(monkeypatch):
    """So that a small product has several tiles for each workgroup."""
    monkeypatch.setattr(stream_recipe, "PROCESSORS", 2)


@pytest.mark.parametrize("activations", ["f16", "bf16"])
@pytest.mark.parametrize(
    ("rows", "weights"),
    [(1, "mxfp4"), (16, "int4"), (5, "fp8"), (32, "int8"), (3, "mxfp8_e5m2"), (19, "mxfp8"), (9, "nvfp4")],
)
def test_each_format(few_processors, activations, rows, weights):
    (a, _), (b, values), bias = operand(activations, (rows, 2336), 1), operand(weights, (2336, 217), 0), random((217,))
    if (activations, weights) == ("bf16", "mxfp8_e5m2"):
        assert "cannot decode e5m2 to bf16" in tilery.compile_matmul("sm_90", rows, a="bf16", b=weights).notes[0]
    else:
        assert_product(streamed(a, b, bias=bias, out_dtype="f32"), a, values, bias)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 256), (2, 70, 272), (9, 132, 3600)])
@pytest.mark.parametrize("right", [bfloat16, np.int8])
def test_plain_weights_in_batches(few_processors, right, m, n, k):
    a, b, bias = random((2, 1, m, k), bfloat16), random((3, n, k), right).mT, random((m, 1))
    assert_product(streamed(a, b, bias=bias, activation="gelu"), a, b, bias, "gelu")


@pytest.mark.parametrize(("m", "b"), [(1, "mxfp4"), (8, "int4"), (16, "int4"), (32, "fp8"), (2, "bf16"), (1, "nvfp4")])
def test_ptxas_does_not_spill(m, b):
    kernel = tilery.compile_matmul("sm_90", m, 14336, a="bf16", b=b, b_layout="nk")
    assert "kernel for few rows" in kernel.notes[-2]
    assert kernel.report.spills == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"a": "f32"}, "only 16-bit A"),
        ({"b": "mxfp6_e2m3"}, "cannot decode e2m3"),
        ({"b": "q4_k"}, "one level of block scales"),
        ({"b_layout": "kn"}, "end to end along K"),
        ({"k": 257}, "multiples of 16 bytes"),
    ],
)
def test_the_report_says_why_another_kernel_was_taken(options, reason):
    options = {"m": 4, "n": 64, "k": 256, "a": "bf16", "b_layout": "nk"} | options
    assert reason in tilery.compile_matmul("sm_90", **options).notes[0]


@pytest.mark.parametrize("seed", seeds(8))
def test_random_products(few_processors, seed):
    rng = np.random.default_rng(seed)
    m, n, k = (int(rng.integers(*each)) for each in ((1, 33), (8, 300), (8, 60)))
    weights = rng.choice(["mxfp4", "int4", "nvfp4", "fp8", "int8", "mxfp8"])
    (a, _), (b, values) = operand(rng.choice(["f16", "bf16"]), (m, 32 * k), 1), operand(weights, (32 * k, n), 0)
    out = np.full((m, 2 * n), np.nan, np.float32)
    assert_product(streamed(a, b, out=out[:, ::2], activation="silu"), a, values, None, "silu")
    assert np.isnan(out[:, 1::2]).all()
