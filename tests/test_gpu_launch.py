"""Launching through HIP and through cuda-bindings, against stand-ins for the drivers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_product, bfloat16, from_parts, random

import tilery
from tilery import TileryError, codegen, emulator
from tilery.api.stages import Stages
from tilery.catalog import named_target
from tilery.formats import f16
from tilery.kernels import choice
from tilery.kernels.problem import Matrix, Problem
from tilery.runtime import cuda, device, hip

torch = pytest.importorskip("torch")
from mock_cuda import CONTEXTS, PROCESSORS  # noqa: E402
from mock_gpu import LAUNCH_FAILED, SIDE_STREAM, Foreign, OnFirstGpu, OnGpu, on_gpu  # noqa: E402
from witness import Witness, check_instruction, instructions  # noqa: E402

A, B = random((136, 72), np.float16), random((72, 40), np.float16)


def on(*chips):
    return pytest.mark.parametrize("gpu", chips, indirect=True)


@on("gfx942", "gfx1100", "sm_90")
def test_a_product_runs_on_the_current_stream_after_one_known_answer(gpu):
    a, b, bias = on_gpu(A), on_gpu(B), random((40,), np.float16)
    for gpu.stream in (0, SIDE_STREAM):
        result = tilery.matmul(a, b, bias=on_gpu(bias), activation="relu")
        assert type(result) is OnGpu and gpu.busy
        assert_product(result.cpu().numpy(), A, B, bias, "relu")
    assert (gpu.launches, len(gpu.modules), gpu.current) == ([0, 0, SIDE_STREAM], 2, 0)

    # A later process finds the outcome and the code on disk.
    gpu.restart()
    gpu.capturing = True
    tilery.matmul(a, b, bias=on_gpu(bias), activation="relu")
    assert (len(gpu.launches), gpu.modules[2]) == (4, gpu.modules[1])


@on("gfx942", "sm_90")
def test_each_device_has_its_own_kernels_and_weights_on_any_thread(gpu):
    weights = tilery.pack(B)
    with ThreadPoolExecutor(1) as pool:
        for kind in (OnGpu, OnFirstGpu, OnGpu):
            result = pool.submit(tilery.matmul, on_gpu(A, kind), weights).result()
            assert result.device == kind.device
            assert_product(result.cpu().numpy(), A, B)
    assert len(gpu.modules) == 3  # the same model of GPU needs no second known answer
    with pytest.raises(TileryError, match="b is on cuda:0, but another operand is on cuda:1"):
        tilery.matmul(on_gpu(A), on_gpu(B, OnFirstGpu))


def test_slices_of_one_tensor_share_a_module(gpu):
    for a in on_gpu(np.stack([A] * 3)):
        assert_product(tilery.matmul(a, on_gpu(B)).cpu().numpy(), A, B)
    assert len(gpu.modules) == 2


@pytest.mark.parametrize(
    ("gpu", "weights", "rows"),
    [("gfx942", "int4", (2, 15, 9)), ("sm_90", "int4", (2, 7, 4)), ("sm_90", None, (17, 63, 40))],
    indirect=["gpu"],
)
def test_a_growing_batch_compiles_nothing_more(gpu, weights, rows):
    x, w = random((64, 2048 if weights else 72), np.float16), random((2048 if weights else 72, 24), np.float16)
    b = tilery.quantize(w, weights) if weights else on_gpu(w)
    for m in rows:
        out = on_gpu(np.full((64, 24), 7, np.float16))
        tilery.matmul(on_gpu(x[:m]), b, out=out[:m])
        assert_product(out.cpu().numpy()[:m], x[:m], b.dequantize() if weights else w)
        assert (out.cpu()[m:] == 7).all()
    assert len(gpu.modules) == 2


@pytest.mark.parametrize("target", ["gfx942", "gfx1201", "sm_80", "sm_90"])
def test_a_full_size_kernel_that_takes_m_at_launch_does_not_spill(target):
    """`compile_matmul` never shows these kernels."""
    matrix = Matrix(f16, 8192, 2)
    chosen = choice.plan(Problem(4001, 4096, 4096, matrix, matrix, matrix), named_target(target)).in_size_class()
    kernel = Stages(choice.trace(chosen.kernel))
    assert kernel.function.param_names[-1] == "m"
    if target.startswith("gfx"):
        assert ".private_segment_fixed_size: 0\n" in kernel.asm
    else:
        log = codegen.run_ptxas(kernel.asm, kernel.function.target)[1]
        assert " 0 bytes spill stores" in log and "serialized" not in log and "ignored" not in log


def test_views_outs_and_empty_operands(gpu):
    a, b = on_gpu(A), on_gpu(B)
    for start in (0, 1):  # the same shapes and strides, but only one is aligned
        got = tilery.matmul(a[:, start : start + 64], b[:64])
        assert_product(got.cpu().numpy(), A[:, start : start + 64], B[:64])
    out = on_gpu(np.full((136, 80), 7, np.float16))
    tilery.matmul(a, b, out=out[:, ::2])
    assert_product(out.cpu().numpy()[:, ::2], A, B)
    assert (out.cpu()[:, 1::2] == 7).all()
    tilery.matmul(a, b, out=a[:, :40])
    assert_product(a.cpu().numpy()[:, :40], A, B)
    launches = len(gpu.launches)
    assert tilery.matmul(a[:0], b).shape == (0, 40)
    assert len(gpu.launches) == launches
    assert tilery.matmul(on_gpu(A[:2, :0]), on_gpu(B[:0]), bias=b[0]).cpu().tolist() == [B[0].tolist()] * 2


@on("gfx950")
def test_prepared_weights_are_copied_once_and_k_is_split(gpu):
    x, w = random((2, 1024), np.float16), random((1024, 24), np.float16)
    rng = np.random.default_rng(0)
    levels = [rng.integers(1, 9, (rows, 24)).astype(dtype) for rows, dtype in ((32, "u1"), (4, "f2")) * 2]
    loaded = from_parts("q4_k", rng.integers(0, 16, (1024, 24), np.uint8), *levels)
    for weights in (tilery.pack(torch.from_numpy(w)), tilery.quantize(w, "nvfp4"), loaded):
        gpu.stream = 0
        tilery.matmul(on_gpu(x), weights, schedule={"split_k": 2})
        gpu.stream, gpu.capturing = SIDE_STREAM, True
        got = tilery.matmul(on_gpu(x), weights, schedule={"split_k": 2})
        assert (len(gpu.graph), gpu.recorded[-1]) == (2, SIDE_STREAM)
        gpu.capturing = False
        gpu.replay()
        assert_product(got.cpu().numpy(), x, np.asarray(weights.dequantize()))


@pytest.mark.parametrize(
    ("gpu", "target"), [("sm_75", "sm_75"), ("sm_90", "sm_90a"), ("sm_121", "sm_89")], indirect=["gpu"]
)
def test_nvidia_takes_few_rows_in_two_launches_and_hopper_in_one(gpu, target):
    x, weights = random((2, 2048), np.float16), tilery.quantize(random((2048, 64)), "int4")
    assert_product(tilery.matmul(on_gpu(x), weights).cpu().numpy(), x, weights.dequantize())
    assert len(gpu.launches) == 2 * (1 if target == "sm_90a" else 2)  # with the known product
    assert f".target {target}\n" in gpu.modules[-1]


@on("gfx950", "sm_120")
def test_out_chooses_the_gpu_for_two_quantized_operands(gpu):
    a, b, out = tilery.quantize(A, "mxfp8", axis=1), tilery.quantize(B, "mxfp4"), on_gpu(np.zeros((136, 40), "f"))
    assert tilery.matmul(a, b, out=out) is out
    assert_product(out.cpu().numpy(), a.dequantize(), b.dequantize())
    assert_product(tilery.matmul(a, Foreign(B), out_dtype="f32").cpu().numpy(), a.dequantize(), B)


@on("gfx942", "sm_90")
def test_a_dlpack_array_is_read_where_it_lies_before_the_call_returns(gpu):
    for gpu.stream, step in ((0, 1), (SIDE_STREAM, -1)):  # torch.from_dlpack ends the process on a negative stride
        a = Foreign(A, lambda whole, step=step: whole[::step])
        result = tilery.matmul(a, Foreign(B))
        assert type(result) is OnGpu and not gpu.busy
        assert_product(result.cpu().numpy(), A[::step], B)
    with pytest.raises(TileryError, match=r"b is on DLPack device \(\d+, 0\), where this needs it on \(\d+, 1\)"):
        tilery.matmul(a, Foreign(B, index=0))
    with pytest.raises(TileryError, match="a's elements are not aligned"):
        tilery.matmul(Foreign(A, lambda whole: np.ndarray((2, 72), "f2", whole, 1)), on_gpu(B))
    gpu.capturing = True
    tilery.matmul(a, on_gpu(B))
    assert len(gpu.graph) == 1


@pytest.mark.parametrize("kind", [3, 11])
def test_memory_that_a_driver_has_pinned_is_multiplied_on_the_cpu(gpu, kind):
    pinned = Foreign(A)
    pinned.place = kind, 0
    assert_product(tilery.matmul(pinned, B), A, B)


def test_a_dlpack_array_on_a_gpu_that_pytorch_cannot_use():
    class Unusable:
        def __dlpack_device__(self):
            return 2, 99

    with pytest.raises(TileryError, match="PyTorch cannot use GPU 99"):
        tilery.matmul(Unusable(), Unusable())


@pytest.mark.parametrize(
    ("gpu", "words"), [("gfx942", "HIP 7.*v_mfma"), ("sm_90", "CUDA 12080.*wgmma")], indirect=["gpu"]
)
def test_a_wrong_answer_is_an_error_every_time(gpu, words):
    gpu.miscalculates = True
    for _ in range(2):
        with pytest.raises(TileryError, match=rf"Mock \({gpu.chip}.*{words}.* Tilery will not use it"):
            tilery.matmul(on_gpu(A), on_gpu(B))
    assert len(gpu.launches) == 2


@on("sm_90")
def test_each_way_through_nvidias_kernels_has_its_own_known_answer(gpu):
    a, b = on_gpu(A), on_gpu(B)
    tilery.matmul(a[:, :64], b[:64])
    assert_product(tilery.matmul(a[:, 1:65], b[:64]).cpu().numpy(), A[:, 1:65], B[:64])
    kinds = [("wgmma" in each, "cp.async.cg" in each) for each in gpu.modules]
    assert kinds == [(True, False)] * 2 + [(False, False)] * 2


def test_and_so_has_each_of_amds(gpu):
    """The largest tiles keep their sums in another register file, where LLVM has had faults."""
    for tiles in (1, 8):
        tilery.matmul(on_gpu(A), on_gpu(B), schedule={"waves_m": 1, "waves_n": 1, "tiles_m": tiles, "tiles_n": tiles})
    assert [b".agpr_count\x00" in each for each in gpu.modules] == [True, True, False, False]


@on("sm_90")
def test_hopper_gets_a_map_for_each_address_and_a_workgroup_for_each_multiprocessor(gpu):
    a, b, out = on_gpu(A), on_gpu(B), on_gpu(A @ B)
    for _ in range(2):
        tilery.matmul(a, b, out=out)
    assert (gpu.grids, len(gpu.maps), gpu.contexts) == ([1, PROCESSORS, PROCESSORS], 6, [])
    gpu.contexts.append(CONTEXTS[0])
    assert_product(tilery.matmul(on_gpu(-A), b).cpu().numpy(), -A, B)
    assert gpu.contexts == [CONTEXTS[0]]
    gpu.contexts.append(CONTEXTS[1])
    gpu.failures["cuCtxPushCurrent"] = LAUNCH_FAILED
    assert_product(tilery.matmul(a, on_gpu(-B)).cpu().numpy(), A, -B)


def test_refusals(gpu):
    a, b = on_gpu(A), on_gpu(B)
    with pytest.raises(TileryError, match="b is on cpu, but another operand is on cuda:1"):
        tilery.matmul(a, b.cpu())
    with pytest.raises(TileryError, match="bias is a ndarray"):
        tilery.matmul(a, b, bias=B[0])
    with pytest.raises(TileryError, match=r"pass a\.cpu\(\)"):
        tilery.matmul(a, b, emulate="gfx942")
    gpu.capturing = True
    for right in (b, tilery.pack(B.astype(bfloat16))):
        with pytest.raises(TileryError, match="once before the capture"):
            tilery.matmul(a, right)


def test_every_error_of_hips_is_reported_and_cleared(gpu):
    for name in ("hipRuntimeGetVersion", "hipModuleLoadData", "hipModuleGetFunction", "hipModuleLaunchKernel"):
        gpu.failures = {name: LAUNCH_FAILED}
        with pytest.raises(TileryError, match=f"{name} failed with HIP error 719: launch failure"):
            tilery.matmul(on_gpu(A), on_gpu(B))
        assert gpu.last_error == 0


@on("sm_90")
def test_every_error_of_cudas_is_reported(gpu):
    a, b = on_gpu(A), on_gpu(B)
    names = "cuDriverGetVersion cuDeviceGet cuDevicePrimaryCtxRetain cuDeviceGetAttribute cuGetProcAddress"
    names += " cuCtxGetCurrent cuCtxPushCurrent cuModuleGetFunction cuFuncSetAttribute cuTensorMapEncodeTiled"
    for name in (*names.split(), "cuLaunchKernelEx", "cuCtxPopCurrent"):
        gpu.restart()  # or what has been loaded would not be loaded again
        gpu.failures = {name: LAUNCH_FAILED}
        with pytest.raises(TileryError, match=f"{name} failed with CUDA_ERROR_LAUNCH_FAILED"):
            tilery.matmul(a, b)
    gpu.restart()
    gpu.failures, gpu.chip = {}, "sm_100"
    with pytest.raises(TileryError, match="CUDA_ERROR_INVALID_PTX; ptxas fatal: not for this chip"):
        tilery.matmul(a, b)


@pytest.mark.parametrize(
    ("gpu", "words"), [("gfx1030", "cuda:1 is a gfx1030"), ("sm_70", "sm_75 or")], indirect=["gpu"]
)
def test_an_old_chip_is_refused(gpu, words):
    with pytest.raises(TileryError, match=words):
        tilery.matmul(on_gpu(A), on_gpu(B))


@pytest.mark.skipif(bool(torch.version.hip), reason="this PyTorch has HIP")
def test_missing_hip_is_named():
    with pytest.raises(TileryError, match=r"HIP's library was not found.*ROCm build"):
        hip.version()


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    cuda._driver.cache_clear()
    with pytest.raises(TileryError, match=r"cuda-bindings.*\[nvidia\]"):
        cuda.version()


def test_a_linker_with_nowhere_to_write_is_named(linker, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(TileryError, match=r"could not be run.*TMPDIR"):
        assert tilery.compile_matmul("gfx942", 1, 1, 1, a="f16").binary


@on("sm_90")
def test_the_hardware_check_notices_a_difference(gpu, monkeypatch):
    witness = Witness(device.device_of(on_gpu(A)))
    monkeypatch.setattr(emulator, "run", witness.run)
    record = instructions(witness.device.target)[0]
    for gpu.miscalculates in (False, True):
        assert witness.differences == []
        check_instruction(witness, record)
        for target in ("sm_80", "sm_90"):
            assert_product(tilery.matmul(A, B, emulate=target), A, B)
    assert witness.launches == 12
    assert {each.partition(":")[0] for each in witness.differences} == {record.name, "matmul"}
