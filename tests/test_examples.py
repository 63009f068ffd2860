"""The examples, from one source, on this CPU and in the emulator. The references here are their own."""

import math
import tracemalloc

import numpy as np
import pytest
from helpers import EXAMPLES, assert_product, at_page_edge, bfloat16, example, random
from simulators import simulated

import tilery

NAMES = ["matmul", "gated_mlp", "attention", "convolution"]
# Each chip with a type that reaches its matrix engine.
CHIPS = [(None, np.float32), (None, bfloat16), ("sapphirerapids", bfloat16), ("gfx942", bfloat16)]
CHIPS += [("gfx1100", np.float16), ("sm_90", np.float16)]
on_each_chip = pytest.mark.parametrize(("chip", "dtype"), CHIPS)


def assert_close(got, expected):
    tolerance = {np.float32: 1e-5, np.float16: 2e-3, bfloat16: 1.6e-2}[got.dtype.type]
    assert got.shape == expected.shape
    assert np.abs(got.astype(float) - expected).max() <= tolerance * np.abs(expected).max()


def operands(dtype, *shapes):
    return [at_page_edge(random(shape, dtype, seed)) for seed, shape in enumerate(shapes)]


@on_each_chip
def test_matmul(chip, dtype):
    for m, n, k in ((37, 70, 275), (1, 1, 1), (5, 3, 0)):
        a, b = (random(shape, dtype) for shape in ((m, k), (k, n)))
        assert_product(example("matmul").matmul(a, b, emulate=chip), a, b)


@pytest.mark.parametrize("chip", [None, "sapphirerapids", "gfx942"])
def test_matmul_of_any_strides_and_of_integers(chip):
    matmul = example("matmul").matmul
    a, b = random((70, 45), bfloat16)[::-2], random((33, 45), bfloat16).T
    assert_product(matmul(a, b, np.full((33, 35), np.nan, np.float32).T, emulate=chip), a, b)
    a, b = operands(np.int8, (9, 67), (67, 40))
    assert_product(matmul(a, b, np.empty((9, 40), np.int32), emulate=chip), a, b)


@on_each_chip
def test_gated_mlp(chip, dtype):
    x, gate, up = operands(dtype, (5, 150), (37, 150), (37, 150))
    opening, raised = (x.astype(float) @ each.astype(float).T for each in (gate, up))
    expected = opening * np.exp(-np.logaddexp(0, -opening)) * raised
    assert_close(example("gated_mlp").gated_mlp(x, gate, up, emulate=chip), expected)


@pytest.mark.parametrize("rows", [1, 2, 35])
def test_gated_mlp_of_other_heights(rows):
    arrays, mlp = operands(np.float32, (rows, 4200), (300, 4200), (300, 4200)), example("gated_mlp")
    assert_close(mlp.gated_mlp(*arrays), mlp.reference(*arrays))


def attended(q, k, v):
    q, k, v = (each.astype(float) for each in (q, k, v))
    out = np.empty_like(q)
    for *head, at in np.ndindex(q.shape[:-1]):
        scores = k[*head, : at + 1] @ q[*head, at] / math.sqrt(q.shape[-1])
        out[*head, at] = np.exp(scores - np.logaddexp.reduce(scores)) @ v[*head, : at + 1]
    return out


@on_each_chip
def test_attention(chip, dtype):
    q, k, v = operands(dtype, *[(1, 2, 107, 42)] * 3)
    assert_close(example("attention").attention(q, k, v, emulate=chip), attended(q, k, v))


def test_attention_is_causal_and_survives_large_scores():
    attention = example("attention").attention
    q, k, v = operands(np.float32, *[(2, 1, 200, 42)] * 3)
    assert np.abs(attention(q * 30, k * 30, v) - attended(q * 30, k * 30, v)).max() < 2e-3
    before, k[:, :, 150:] = attention(q, k, v), 1e6
    np.testing.assert_array_equal(attention(q, k, v)[:, :, :150], before[:, :, :150])


def test_attention_needs_no_memory_that_grows_with_the_sequence():
    attention = example("attention").attention
    assert len({attention.compile(n=length).function.scratch_bytes for length in (512, 1 << 20)}) == 1
    q = random((1, 1, 2048, 42))
    attention(q, q, q)
    tracemalloc.start()
    attention(q, q, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * q.nbytes


def convolved(image, filters, padding, stride):
    taps = filters.shape[0]
    padded = np.pad(image.astype(float), [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    rows, columns = (size - taps + 1 for size in padded.shape[1:3])
    parts = (padded[:, r : r + rows, s : s + columns] @ filters[r, s].astype(float) for r, s in np.ndindex(taps, taps))
    return sum(parts)[:, ::stride, ::stride]


@pytest.mark.parametrize("chip", [None, "sapphirerapids", "gfx942", "gfx1100", "sm_90"])
def test_convolution_of_four_f16_channels(chip):
    image, filters = operands(np.float16, (2, 5, 37, 4), (3, 3, 4, 40))
    assert_close(example("convolution").convolve(image, filters, 1, emulate=chip), convolved(image, filters, 1, 1))


@on_each_chip
def test_strided_convolution(chip, dtype):
    image, filters = operands(dtype, (1, 6, 70, 35), (3, 3, 35, 9))
    assert_close(example("convolution").convolve(image, filters, 2, 2, chip), convolved(image, filters, 2, 2))


@pytest.mark.parametrize("name", NAMES)
def test_each_is_short_and_compiles_to_the_matrix_engine(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) <= 100
    kernel = getattr(example(name), name)
    on_x86 = "vdpbf16ps" if name == "gated_mlp" else "tdpbf16ps"  # its few rows run along K
    for target, mnemonic in (("sapphirerapids", on_x86), ("gfx942", "v_mfma"), ("sm_90", "mma.sync")):
        report = kernel.compile(target, "bf16").report
        assert any(each.startswith(mnemonic) for each in report.main_loop)


@pytest.mark.parametrize("target", ["neoverse-v2", "znver5", "sapphirerapids"])
def test_attention_in_other_cpus_machine_code(target):
    q, k, v = (random((1, 1, 100, 20), bfloat16, seed) for seed in range(3))
    with simulated(target):
        assert_close(example("attention").attention(q, k, v), attended(q, k, v))


def test_sums_that_two_branches_read_compile_for_gfx908():
    assert "v_mfma" in example("gated_mlp").gated_mlp.compile("gfx908", "f16").asm


def test_tensors_in_and_out():
    torch = pytest.importorskip("torch")
    q, k, v = (torch.from_numpy(random((2, 50, 3, 42), seed=seed)).transpose(1, 2) for seed in range(3))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(example("attention").attention(q, k, v), expected, atol=1e-5, rtol=1e-5)
    with pytest.raises(tilery.TileryError, match="requires gradients"):
        example("attention").attention(q.requires_grad_(), k, v)
