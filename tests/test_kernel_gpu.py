"""Users' kernels and tuning on a GPU, against a stand-in for one."""

import json

import numpy as np
import pytest
from helpers import assert_product, example, random

import tilery
from tilery import TileryError
from tilery.api import call, on_gpu
from tilery.api.tuning import matmul, search
from tilery.cli import searches

torch = pytest.importorskip("torch")
from mock_gpu import OnGpu  # noqa: E402
from mock_gpu import on_gpu as moved  # noqa: E402

ARRAYS = [random(shape, np.float16) for shape in ((3, 40), (50, 40), (50, 40))]


def test_a_kernel_runs_on_the_current_stream_after_a_known_answer(gpu):
    mlp, tensors = example("gated_mlp"), [moved(each / 4) for each in ARRAYS]
    for gpu.stream in (0, 0x7F00_1234_5678):
        result = mlp.gated_mlp(*tensors)
        assert type(result) is OnGpu
        np.testing.assert_allclose(result.cpu(), mlp.reference(*(each / 4 for each in ARRAYS)), atol=2e-3)
    assert (gpu.launches, len(gpu.modules)) == ([0, 0, 0x7F00_1234_5678], 2)
    with pytest.raises(TileryError, match="up is a ndarray, but another operand is on cuda:1"):
        mlp.gated_mlp(*tensors[:2], ARRAYS[2])


def test_a_gpu_that_gets_the_known_answer_wrong_is_not_used(gpu):
    gpu.miscalculates = True
    with pytest.raises(TileryError, match="known product wrong"):
        example("gated_mlp").gated_mlp(*map(moved, ARRAYS))


def test_a_gpu_that_is_here_is_timed_and_its_winner_used(gpu, shell, monkeypatch):
    waits, schedules, plan, turn, to = [], [], on_gpu.plan, search._turn, torch.Tensor.to
    monkeypatch.setattr(searches, "GPU_DRIVERS", ["/"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *to_: x.as_subclass(OnGpu) if "cuda" in str(to_) else to(x, *to_))
    monkeypatch.setattr(on_gpu, "plan", lambda *given: schedules.append(given[-1]) or plan(*given))
    monkeypatch.setattr(matmul, "_GPU_FIELDS", ())
    monkeypatch.setattr(search, "_TURN_SECONDS", 0)
    monkeypatch.setattr(search, "ROUNDS", 1)
    monkeypatch.setattr(search, "_turn", lambda run: turn(run) and 1 - 0.5 * (run.keywords["schedule"].stages == 3))
    code, out, _ = shell("tune --target gfx942 -m 16 -n 16 -k 64 --a f16 --json")
    found = json.loads(out)
    assert (code, found["ranked_by"], found["winner"]) == (0, "hardware", {"stages": 3})
    assert set(waits) == {OnGpu.device}
    a, b = random((16, 64), np.float16), random((64, 16), np.float16)
    assert_product(tilery.matmul(moved(a), moved(b)).cpu().numpy(), a, b)
    assert schedules[-1] == tilery.GpuSchedule(stages=3)
    call.prepare.cache_clear()
