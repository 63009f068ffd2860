"""Launching through cuda-bindings, against a stand-in for the driver."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_product, random

import tilery
from tilery import TileryError, emulator
from tilery.runtime import cuda, device

torch = pytest.importorskip("torch")
pytest.importorskip("cuda.bindings")
import nvidia_hardware  # noqa: E402
from mock_cuda import CONTEXT, LAUNCH_FAILED, PROCESSORS, MockCuda, has_real_driver  # noqa: E402
from mock_hip import OnGpu  # noqa: E402


@pytest.fixture
def gpu(request, monkeypatch, tmp_path, tmp_path_factory, linker):
    if has_real_driver():
        pytest.skip("a stand-in cannot share a process with NVIDIA's driver; `make check-nvidia` tests the real one")
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    mock = MockCuda(monkeypatch, getattr(request, "param", 90), tmp_path_factory.getbasetemp())
    yield mock
    assert mock.errors == []


def on_gpu(array):
    return torch.from_numpy(array).clone().as_subclass(OnGpu)


A, B = random((200, 72), np.float16), random((72, 40), np.float16)


def test_hopper_runs_on_the_current_stream_after_one_known_answer(gpu):
    a, b, bias = on_gpu(A), on_gpu(B), random((40,), np.float16)
    for gpu.stream in (0, 0x7F00_1234_5678):
        result = tilery.matmul(a, b, bias=on_gpu(bias), activation="relu")
        assert_product(result.cpu().numpy(), A, B, bias, "relu")
    assert (gpu.launches, gpu.grids) == ([0, 0, 0x7F00_1234_5678], [1, PROCESSORS, PROCESSORS])
    assert all("wgmma" in each for each in gpu.modules)
    assert (len(gpu.modules), len(gpu.maps), gpu.contexts) == (2, 4, [])

    # Other addresses get other maps, on a thread that has never used CUDA and on one whose context is current.
    with ThreadPoolExecutor(1) as pool:
        assert_product(pool.submit(tilery.matmul, on_gpu(-A), b).result().cpu().numpy(), -A, B)
    gpu.contexts.append(CONTEXT)
    gpu.failures["cuCtxPushCurrent"] = LAUNCH_FAILED
    assert_product(tilery.matmul(a, on_gpu(-B)).cpu().numpy(), A, -B)

    # As a later process finds things: the outcome and the PTX are on disk.
    device._devices.clear()
    launches = len(gpu.launches)
    tilery.matmul(a, b)
    assert (len(gpu.launches), gpu.modules[-1]) == (launches + 1, gpu.modules[-2])


def test_a_graph_captures_a_warm_call_and_replays_it_on_new_values(gpu):
    a, b = on_gpu(np.full((32, 16), 2, np.float16)), on_gpu(np.ones((16, 32), np.float16))
    gpu.capturing = True
    with pytest.raises(TileryError, match="once before the capture"):
        tilery.matmul(a, b)
    gpu.capturing = False
    assert (tilery.matmul(a, b).cpu() == 32).all()
    gpu.capturing = True
    result = tilery.matmul(a, b)
    a.fill_(3)
    gpu.replay()
    assert (result.cpu() == 48).all()


@pytest.mark.parametrize(("gpu", "target"), [(75, "sm_75"), (90, "sm_90a"), (121, "sm_89")], indirect=["gpu"])
def test_quantized_weights_are_uploaded_and_k_is_split(gpu, target):
    x, weights = random((2, 2048), np.float16), tilery.quantize(random((2048, 64)), "int4")
    assert_product(tilery.matmul(on_gpu(x), weights).cpu().numpy(), x, weights.dequantize())
    assert len(gpu.launches) == 4
    assert f".target {target}\n" in gpu.modules[-1]


def test_each_way_through_the_kernels_has_its_own_known_answer(gpu):
    a, b = on_gpu(A), on_gpu(B)
    tilery.matmul(a[:, :64], b[:64])
    assert_product(tilery.matmul(a[:, 1:65], b[:64]).cpu().numpy(), A[:, 1:65], B[:64])
    kinds = [("wgmma" in each, "cp.async.cg" in each) for each in gpu.modules]
    assert kinds == [(True, False)] * 2 + [(False, False)] * 2


def test_a_dlpack_array_is_read_where_it_lies(gpu, monkeypatch):
    class Foreign:
        def __init__(self, array):
            self.tensor = on_gpu(array)

        def __dlpack_device__(self):
            return 2, 1

    monkeypatch.setattr(torch, "from_dlpack", lambda array: array.tensor)
    assert_product(tilery.matmul(Foreign(A), Foreign(B)).cpu().numpy(), A, B)


def test_a_wrong_answer_is_an_error_every_time(gpu):
    gpu.miscalculates = True
    for _ in range(2):
        with pytest.raises(TileryError, match=r"Mock \(sm_90, CUDA 12080\) got 1 of .* wrong with wgmma"):
            tilery.matmul(on_gpu(A), on_gpu(B))
    assert len(gpu.launches) == 2


def test_every_return_code_is_checked(gpu):
    a, b = on_gpu(A), on_gpu(B)
    names = "cuDriverGetVersion cuDeviceGet cuDevicePrimaryCtxRetain cuDeviceGetAttribute cuCtxGetCurrent"
    names += " cuCtxPushCurrent cuModuleGetFunction cuFuncSetAttribute cuTensorMapEncodeTiled cuLaunchKernel"
    for name in (*names.split(), "cuCtxPopCurrent"):
        gpu.failures = {name: LAUNCH_FAILED}
        with pytest.raises(TileryError, match=f"{name} failed with CUDA_ERROR_LAUNCH_FAILED"):
            tilery.matmul(a, b)
    gpu.failures, gpu.failure = {}, True
    with pytest.raises(TileryError, match="CUDA_ERROR_INVALID_PTX; ptxas fatal: not for this chip"):
        tilery.matmul(a, b)


@pytest.mark.parametrize("gpu", [70], indirect=True)
def test_an_old_chip_is_refused(gpu):
    with pytest.raises(TileryError, match="needs sm_75 or later"):
        tilery.matmul(on_gpu(A), on_gpu(B))


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    cuda._driver.cache_clear()
    with pytest.raises(TileryError, match=r"cuda-bindings.*\[nvidia\]"):
        cuda.version()


def test_the_hardware_check_notices_a_difference(gpu, monkeypatch):
    witness = nvidia_hardware.Witness(device.device_of(on_gpu(A)))
    witness.test = "a product"
    monkeypatch.setattr(emulator, "run", witness.run)
    record = nvidia_hardware.instructions(witness.device.target)[0]
    for gpu.miscalculates in (False, True):
        assert witness.differences == []
        nvidia_hardware.check_instruction(witness, record)
        for target in ("sm_80", "sm_90"):
            assert_product(tilery.matmul(A, B, emulate=target), A, B)
    assert witness.launches == 12
    assert {each.partition(":")[0] for each in witness.differences} == {record.name, "a product"}
