"""The commands `run` and `compile`, and what all commands share."""

import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import EXAMPLES

from tilery import cli, emulator
from tilery.catalog import TARGETS
from tilery.cli import operands, trial


@pytest.fixture
def tilery(shell):
    return shell


def test_run_with_no_options(tilery):
    code, out, _ = tilery("run")
    assert code == 0
    assert out.count(" ok ") == len(cli.run.SHOWCASE)
    assert "hardware" in out


@pytest.mark.parametrize(
    "options", ["--a bf16 --bias --activation gelu", "--a u8 --b i8", "--b f64", "--a i8 --out f16"]
)
def test_run_as_json(tilery, options):
    code, out, _ = tilery(f"run -m 5 -n 33 -k 70 {options} --json")
    (outcome,) = json.loads(out)
    assert (code, outcome["passed"], outcome["ran_on"]) == (0, True, "hardware")
    assert outcome["product"].startswith("5x33x70")


def test_a_wrong_result_exits_1(tilery, monkeypatch):
    right = trial.matmul
    monkeypatch.setattr(trial, "matmul", lambda *operands, **options: right(*operands, **options) * 1.001)
    code, out, _ = tilery("run -m 9 -n 9 -k 9")
    assert code == 1
    assert "FAILED" in out


def test_json_has_no_nan(tilery, monkeypatch):
    monkeypatch.setattr(trial, "matmul", lambda *_, **__: np.full((9, 9), np.nan, np.float32))
    code, out, _ = tilery("run -m 9 -n 9 -k 9 --json")
    assert (code, json.loads(out)[0]["error"]) == (1, None)


def test_long_integer_sums_do_not_wrap(tilery):
    assert tilery("run -m 2 -n 2 -k 300000 --a u8")[0] == 0


def test_a_sum_that_cancels_is_judged_by_its_terms():
    check = operands._checker(np.array([[1.0, 1]]), np.array([[1], [2**-30 - 1]]), None, None, 1e-6)
    assert check(np.zeros((1, 1), np.float32))[1]
    assert not check(np.full((1, 1), 1e-4, np.float32))[1]


def test_what_a_kernels_file_prints_is_not_output(tilery, tmp_path):
    (tmp_path / "k.py").write_text((EXAMPLES / "gated_mlp.py").read_text() + "print('hello')")
    code, out, errors = tilery(f"tune {tmp_path}/k.py --target gfx942 --seconds 1e-9 --json")
    assert (code, json.loads(out)["stored"], "hello" in errors) == (0, False, True)
    assert "hello" not in tilery(f"compile {tmp_path}/k.py --emit ir")[1]


def test_a_narrow_terminal_loses_nothing(tilery, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    piped = tilery("targets")[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("LINES", "24")
    shown = tilery("targets")[1]
    assert max(map(len, shown.splitlines()[:-1])) <= 50
    assert sorted("".join(shown.split())) == sorted("".join(piped.split()))


def started(line, before=None, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-m", "tilery", *line.split()], preexec_fn=before, **options)


def test_too_little_memory_is_a_refusal():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    cap = resource.RLIMIT_AS, (2 << 30, 2 << 30)
    process = started("run -m 16384 -n 16384 -k 4096", lambda: resource.setrlimit(*cap), env=environment)
    assert "cannot be allocated" in process.communicate()[1]
    assert process.returncode == 2


def test_a_full_disk_is_a_refusal():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = started("targets", stdout=full)
    assert process.communicate()[1] == "tilery: input or output failed: [Errno 28] No space left on device\n"
    assert process.returncode == 2


@pytest.mark.parametrize("place", ["tilery.cli.import_module", "tilery.cli.trial.matmul"])
def test_ctrl_c(tilery, monkeypatch, place):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(place, interrupt)
    code, out, errors = tilery("run -m 1")
    assert (code, out, errors.strip()) == (128 + signal.SIGINT, "", "")


def test_help_loads_neither_numpy_nor_llvm():
    code = "import sys, tilery.cli; tilery.cli.application(); print({'numpy', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_chip_that_is_not_here_is_emulated(tilery):
    code, out, _ = tilery("run --target mi300x -m 40 --bias --activation gelu")
    assert code == 0
    assert all(words in out for words in ("gfx942", "emulator", "40x128x128 f16+bias+gelu", " ok ", "No finding"))


def test_hoppers_short_fp8_sums_pass_under_the_instructions_own_name(tilery):
    code, out, _ = tilery("run --target h100 --a e4m3 --json")
    (outcome,) = json.loads(out)
    assert (code, outcome["instruction"][:5]) == (0, "wgmma")
    assert 1e-5 < outcome["error"] < 1e-3


def test_run_on_all_targets_leaves_out_those_that_refuse(tilery, monkeypatch):
    chips = {name: TARGETS[name] for name in ("haswell", "cortex-a72", "gfx90a", "gfx1100")}
    monkeypatch.setattr("tilery.cli.run.TARGETS", chips)
    code, out, errors = tilery("run --target all --a f64 -m 5 -n 9 -k 7 --json")
    outcomes = {each["target"]: each for each in json.loads(out)}
    assert code == 0 and list(outcomes)[1:] == list(chips)[:3]
    assert {outcomes[name]["ran_on"] for name in ("haswell", "cortex-a72")} == {"hardware", "emulator"}
    assert outcomes["gfx90a"]["counts"]["matrix_instructions"] > 0
    assert "Left out gfx1100" in errors


def test_a_finding_exits_1(tilery, monkeypatch):
    run = emulator.run
    monkeypatch.setattr(emulator, "run", lambda kernel, given, programs, **_: run(kernel, given, programs - 1))
    code, out, _ = tilery("run --target gfx942")
    assert code == 1
    assert "FAILED" in out and "no lane writes out[" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --a f17", "unknown element type"),
        ("run -m 0", "m must be"),
        ("run -m 99999999 -n 99999999", "take matrices"),
        ("run --target gfx942 -m 8192 -n 8192 -k 8192", "the emulator takes"),
        ("run --target gfx1100 --a f64", "no instruction"),
        ("run --activation tanh", "unknown activation"),
        ("compile --target nope", "unknown target"),
        ("compile -m 8 --emit asm -o /proc/none/x", "cannot write"),
        ("compile /dev/zero", "over 16 MiB"),
        (f"compile {EXAMPLES}/gated_mlp.py -m 2 --set M=3", "give one"),
        ("compile --emit pdf", "pdf"),
        ("compile --target gfx942 --schedule tiles_m", "each field once"),
        ("compile --target gfx942 --schedule waves_m=8,waves_n=4", "32 waves"),
    ],
)
def test_a_refusal_exits_2(tilery, line, message):
    code, out, errors = tilery(line)
    assert (code, out) == (2, "")
    assert message in errors


@pytest.mark.parametrize(
    ("emit", "text"),
    [("ir", "mma[sdot"), ("llvm", "@llvm.aarch64.neon.sdot"), ("asm", "\tsdot\t"), ("report", "spills")],
)
def test_compile(tilery, emit, text):
    code, out, _ = tilery(f"compile --target graviton2 --a i8 -m 12 --emit {emit}")
    assert code == 0
    assert text in out


def test_compile_to_a_file(tilery, tmp_path):
    assert tilery(f"compile -m 1 --emit object -o {tmp_path}/k.o")[0] == 0
    assert (tmp_path / "k.o").read_bytes().startswith(b"\x7fELF")


def test_compile_takes_a_schedule(tilery):
    code, out, _ = tilery("compile --target gfx942 -m 64 -n 64 --schedule tiles_n=2,instruction=v_mfma_f32_32x32x2_f32")
    assert code == 0
    assert "tiles_n 2" in out
    assert "v_mfma_f32_32x32x2_f32 was asked for" in out
