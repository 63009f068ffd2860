"""Launching through HIP, against a stand-in for the GPU."""

import numpy as np
import pytest
from helpers import assert_product, from_parts, random

import tilery
from tilery import TileryError
from tilery.runtime import device, hip

torch = pytest.importorskip("torch")
from mock_hip import LAUNCH_FAILURE, MockGpu, OnGpu  # noqa: E402


@pytest.fixture
def gpu(request, monkeypatch, tmp_path, linker):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    mock = MockGpu(monkeypatch, getattr(request, "param", "gfx942"))
    yield mock
    hip._library.cache_clear()
    assert mock.errors == []


def on_gpu(array):
    return torch.from_numpy(array.copy("K")).as_subclass(OnGpu)


A, B = random((20, 72), np.float16), random((72, 24), np.float16)


@pytest.mark.parametrize("gpu", ["gfx942", "gfx1100"], indirect=True)
def test_a_product_runs_on_the_current_stream_after_one_known_answer(gpu):
    a, b, bias = on_gpu(A), on_gpu(B), random((24,), np.float16)
    for gpu.stream in (0, 0x7F00_1234_5678):
        result = tilery.matmul(a, b, bias=on_gpu(bias), activation="relu")
        assert type(result) is OnGpu
        assert_product(result.cpu().numpy(), A, B, bias, "relu")
    assert gpu.launches == [0, 0, 0x7F00_1234_5678]
    assert (len(gpu.modules), gpu.current) == (2, None)

    # As a later process finds things: the outcome and the code object are on disk.
    device._devices.clear()
    gpu.capturing = True
    tilery.matmul(a, b, bias=on_gpu(bias), activation="relu")
    assert (len(gpu.launches), gpu.modules[2]) == (4, gpu.modules[1])


def test_views_outs_and_empty_operands(gpu):
    a, b = on_gpu(A), on_gpu(B)
    for start in (0, 1):  # the same shapes and strides, but only one is aligned
        got = tilery.matmul(a[:, start : start + 64], b[:64])
        assert_product(got.cpu().numpy(), A[:, start : start + 64], B[:64])
    out = on_gpu(np.full((20, 48), 7, np.float16))
    tilery.matmul(a, b, out=out[:, ::2])
    assert_product(out.cpu().numpy()[:, ::2], A, B)
    assert (out.cpu()[:, 1::2] == 7).all()
    tilery.matmul(a, b, out=a[:, :24])
    assert_product(a.cpu().numpy()[:, :24], A, B)
    launches = len(gpu.launches)
    assert tilery.matmul(a[:0], b).shape == (0, 24)
    assert len(gpu.launches) == launches


@pytest.mark.parametrize("gpu", ["gfx950"], indirect=True)
def test_prepared_weights_are_copied_once_and_k_is_split(gpu):
    x, w = random((2, 1024), np.float16), random((1024, 24), np.float16)
    rng = np.random.default_rng(0)
    levels = [rng.integers(1, 9, (rows, 24)).astype(dtype) for rows, dtype in ((32, "u1"), (4, "f2")) * 2]
    loaded = from_parts("q4_k", rng.integers(0, 16, (1024, 24), np.uint8), *levels)
    for weights in (tilery.pack(w), tilery.quantize(w, "nvfp4"), loaded):
        gpu.capturing = False
        tilery.matmul(on_gpu(x), weights, schedule={"split_k": 2})
        gpu.capturing, launches = True, len(gpu.launches)
        got = tilery.matmul(on_gpu(x), weights, schedule={"split_k": 2})
        assert_product(got.cpu().numpy(), x, weights.dequantize())
        assert len(gpu.launches) == launches + 2


def test_a_wrong_answer_is_an_error_every_time(gpu):
    gpu.miscalculates = True
    for _ in range(2):
        with pytest.raises(TileryError, match=r"Mock \(gfx942.* got 1 of 9792 elements of a known product wrong"):
            tilery.matmul(on_gpu(A), on_gpu(B))


def test_refusals(gpu):
    a, b = on_gpu(A), on_gpu(B)
    with pytest.raises(TileryError, match="b is on cpu, but another operand is on cuda:1"):
        tilery.matmul(a, b.cpu())
    with pytest.raises(TileryError, match="bias is a ndarray"):
        tilery.matmul(a, b, bias=B[0])
    with pytest.raises(TileryError, match=r"pass a\.cpu\(\)"):
        tilery.matmul(a, b, emulate="gfx942")
    gpu.capturing = True
    for right in (b, tilery.pack(B)):
        with pytest.raises(TileryError, match="once before the capture"):
            tilery.matmul(a, right)
    gpu.capturing, gpu.failure = False, LAUNCH_FAILURE
    with pytest.raises(TileryError, match="hipModuleLaunchKernel failed with HIP error 719: launch failure"):
        tilery.matmul(a, b)


@pytest.mark.parametrize("gpu", ["gfx1030"], indirect=True)
def test_a_chip_with_no_matrix_engine_is_refused(gpu):
    with pytest.raises(TileryError, match="cuda:1 is a gfx1030"):
        tilery.matmul(on_gpu(A), on_gpu(B))


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(hip, "_path", lambda: str(tmp_path / "libamdhip64.so"))
    hip._library.cache_clear()
    with pytest.raises(TileryError, match="HIP's library could not be loaded"):
        hip.version()
