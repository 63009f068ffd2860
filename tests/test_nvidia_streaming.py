"""Hopper's kernel for few rows."""

import numpy as np
import pytest
from helpers import assert_product, bfloat16, random
from test_amd import operand

import tilery
from tilery import emulator
from tilery.kernels.hopper import stream_recipe


def streamed(a, b, **options):
    """The emulated product, which must have come from this kernel."""
    with emulator.counting() as runs:
        got = tilery.matmul(a, b, emulate="sm_90", **options)
    (run,) = runs
    assert any(line[0].endswith("stream.py") for line in run.by_line)
    assert run.bank_conflicts < run.matrix_instructions / 8 + 64  # only a few, as the sums are added up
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


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 8), (2, 70, 24), (9, 132, 1800)])
@pytest.mark.parametrize("right", [bfloat16, np.int8])
def test_plain_weights_in_batches(few_processors, right, m, n, k):
    k *= 2
    a, b, bias = random((2, 1, m, k), bfloat16), random((3, n, k), right).mT, random((m, 1))
    assert_product(streamed(a, b, bias=bias, activation="gelu"), a, b, bias, "gelu")


@pytest.mark.parametrize(("m", "b"), [(1, "mxfp4"), (8, "int4"), (16, "int4"), (32, "fp8"), (2, "bf16")])
def test_ptxas_does_not_spill(m, b):
    kernel = tilery.compile_matmul("sm_90", m, 14336, a="bf16", b=b, b_layout="nk")
    assert "kernel for few rows" in kernel.notes[-1]
    assert kernel.report.spills == 0
