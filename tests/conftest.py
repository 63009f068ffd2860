import os
import shlex
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tilery
from tilery import cli, emulator
from tilery.api import call
from tilery.kernels.cpu import schedule

# Seeded, so that a failure repeats. No deadline, because an example may have to compile its kernel.
settings.register_profile("tilery", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("tilery")


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="also launch emulated kernels on this machine's NVIDIA GPU")


@pytest.fixture(autouse=True)
def witness(request, monkeypatch):
    """With --on-gpu, a test fails if the chip and the emulator differ in any bit of its kernels' results."""
    if not request.config.getoption("--on-gpu") or request.node.get_closest_marker("emulator_only"):
        yield None
        return
    from witness import Witness

    from tilery.runtime.device import device_at

    made = Witness(device_at(0))
    monkeypatch.setattr(emulator, "run", made.run)
    yield made
    assert made.differences == []


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """A fresh cache, which parallel test processes and their children share."""
    folder = tmp_path_factory.getbasetemp()
    os.environ["TILERY_CACHE_DIR"] = str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "kernels")


@pytest.fixture(autouse=True)
def usual_threads():
    before = tilery.get_num_threads()
    yield
    tilery.set_num_threads(before)


@pytest.fixture(scope="session")
def reference():
    """The folder of vendors' data that the catalog is checked against."""
    folder = Path(os.environ.get("TILERY_REFERENCE") or Path(__file__).parents[2] / "shared" / "reference")
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("TILERY_REQUIRE_REFERENCE") else pytest.skip
        give_up(f"the reference data is not in {folder}; set TILERY_REFERENCE")
    return folder


@pytest.fixture
def plans(monkeypatch):
    """The CPU plans that the test's products were given."""
    made, plan = [], schedule.plan
    monkeypatch.setattr(schedule, "plan", lambda *arguments: made.append(plan(*arguments)) or made[-1])
    call.prepare.cache_clear()
    yield made
    call.prepare.cache_clear()


@pytest.fixture(scope="session")
def linker():
    """For tests of AMD code objects. The `test` extra brings a linker, so CI fails without one."""
    try:
        assert tilery.compile_matmul("gfx942", 1, 1, 1, a="f16").binary
    except tilery.TileryError as error:
        if "was not found" not in str(error) or os.environ.get("TILERY_REQUIRE_REFERENCE"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def gpu(request, monkeypatch, tmp_path, tmp_path_factory, linker):
    """A stand-in for a GPU under PyTorch: a gfx942, unless the test names another chip."""
    pytest.importorskip("torch")
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    if (chip := getattr(request, "param", "gfx942")).startswith("gfx"):
        from mock_hip import MockHip

        mock = MockHip(monkeypatch, chip)
    else:
        pytest.importorskip("cuda.bindings")
        from mock_cuda import MockCuda, has_real_driver

        if has_real_driver():
            pytest.skip(
                "a stand-in cannot share a process with NVIDIA's driver; `make check-nvidia` tests the real one"
            )
        mock = MockCuda(monkeypatch, int(chip[3:]), tmp_path_factory.getbasetemp())
    yield mock
    mock.restart()
    assert mock.errors == []


@pytest.fixture
def shell(monkeypatch, capsys):
    """Run a `tilery` command line, for its exit status, its output and its errors."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tilery", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
