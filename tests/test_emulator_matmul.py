"""`matmul(..., emulate=)`, and running the emulator as a user does."""

import os
import pty
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_product, bfloat16, random, run_python
from simulators import simulated

import tilery
from tilery import TileryError, emulator
from tilery import lang as tl
from tilery.catalog import named_target

CPUS = ["haswell", "znver5", "sapphirerapids", "neoverse-v2"]
BOTH_KINDS = ["gfx942", "neoverse-n1"]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *((each, np.float16) for each in ("gfx908", "gfx950", "gfx1100", "gfx1201:wave64", "sm_75")),
        *((each, np.int8) for each in ("gfx942", "gfx1100:wave64", "sm_120", *CPUS)),
        *((each, bfloat16) for each in ("h100", *CPUS[1:])),
        ("gfx90a", np.float64),
        ("gfx942", np.float32),
    ],
)
def test_a_ragged_product_is_right_with_no_finding(target, dtype):
    a, b = random((35, 70), dtype), random((70, 41), dtype)
    with emulator.counting() as runs:
        assert_product(tilery.matmul(a, b, emulate=target), a, b)
    assert sum(each.multiply_adds for each in runs) >= 35 * 70 * 41


@pytest.mark.parametrize(
    ("rows", "dtype", "prepared"),
    [
        (21, np.float32, lambda b: b),
        (3, np.float16, np.asfortranarray),
        (9, bfloat16, tilery.pack),
        (2, np.float32, lambda b: tilery.quantize(b, "mxfp4")),
    ],
)
def test_emulating_the_host_gives_the_hosts_own_bits(rows, dtype, prepared):
    a, b = random((rows, 96), dtype), prepared(random((96, 37), dtype))
    options = {"bias": random((37,), dtype), "activation": "gelu"}
    assert tilery.matmul(a, b, emulate="host", **options).tobytes() == tilery.matmul(a, b, **options).tobytes()


@pytest.mark.parametrize("target", CPUS[1:])
def test_emulating_another_cpu_gives_the_bits_of_its_machine_code(target):
    """Their bf16 instructions each round in a way of their own."""
    a, b = random((33, 96), bfloat16), random((96, 37), bfloat16)
    emulated = tilery.matmul(a, b, out_dtype="f32", emulate=target)
    with simulated(target):
        assert tilery.matmul(a, b, out_dtype="f32").tobytes() == emulated.tobytes()


def test_each_chip_rounds_in_its_own_way():
    a, b = random((32, 64), np.float16), random((64, 32), np.float16)
    chips = "gfx908", "gfx90a", "gfx942", "gfx1100", "sm_80", "sm_90"
    assert len({tilery.matmul(a, b, out_dtype="f32", emulate=each).tobytes() for each in chips}) == len(chips)


@pytest.mark.parametrize("target", [*CPUS[1:], "gfx942"])
def test_packed_operands_are_laid_out_again_for_the_target(target):
    a, b = random((2, 5, 70), bfloat16), random((2, 70, 37), bfloat16)
    assert_product(tilery.matmul(a, tilery.pack(b), emulate=target), a, b)


@pytest.mark.parametrize(("target", "format"), [*zip(CPUS, ("nvfp4", "mxfp4", "int8", "int4"), strict=True)])
def test_quantized_operands_are_too(target, format):
    a, b = random((3, 96), bfloat16), tilery.quantize(random((96, 37)), format)
    assert_product(tilery.matmul(a, b, emulate=target), a, b.dequantize())
    left = tilery.quantize(random((9, 96)), "mxfp8", axis=1)
    assert_product(tilery.matmul(left, b, emulate=target), left.dequantize(), b.dequantize())


@pytest.mark.parametrize("target", BOTH_KINDS)
def test_narrow_floats(target):
    a, b = random((5, 40), np.float16), random((40, 9), ml_dtypes.float8_e4m3fn)
    for each in (b, tilery.pack(b)):
        assert_product(tilery.matmul(a, each, emulate=target), a, b)


@pytest.mark.parametrize("target", BOTH_KINDS)
@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 1, 5, 9), (3, 9, 7)), ((9,), (2, 9, 7)), ((5, 9), (9,)), ((9,), (9,)), ((5, 0), (0, 7)), ((0, 9), (9, 7))],
)
def test_shapes_follow_numpy(target, left, right):
    a, b = random(left, np.float16), random(right, np.float16)
    bias = random((a @ b).shape[-1:], np.float16)
    assert_product(tilery.matmul(a, b, bias=bias, activation="silu", emulate=target), a, b, bias, "silu")


@pytest.mark.parametrize("target", BOTH_KINDS)
def test_any_strides_and_alignment(target):
    a, b = random((16, 72), np.float16)[::-1, 1:65], random((128, 17), np.float16)[::2]
    whole = np.full((16, 40), 7, np.float16)
    assert_product(tilery.matmul(a, b, out=whole[:, 1:35:2], emulate=target), a, b)
    assert (whole[:, ::2] == 7).all()
    odd_a, odd_out = (np.ndarray(x, np.float16, np.zeros(4000, np.uint8), 1) for x in ((16, 64), (16, 17)))
    odd_a[...] = a
    assert_product(tilery.matmul(odd_a, b, out=odd_out, emulate=target), a, b)


@pytest.mark.parametrize("target", BOTH_KINDS)
def test_offsets_past_32_bits(target):
    rows = np.ndarray((3, 32), np.int8, emulator.buffers.lazy_zeros((1 << 32) + 32), 0, (1 << 31, 1))
    rows[...] = [[1], [2], [3]]
    assert tilery.matmul(rows, np.ones((32, 1), np.int8), emulate=target).ravel().tolist() == [32, 64, 96]


@pytest.mark.parametrize("target", BOTH_KINDS)
def test_out_may_be_an_input(target):
    a = random((20, 20), np.float16)
    before = a.copy()
    assert tilery.matmul(a, a, out=a, activation=lambda x: tl.maximum(x, 0), emulate=target) is a
    assert_product(a, before, before, activation="relu")


@pytest.mark.parametrize("target", BOTH_KINDS)
def test_tensors(target):
    torch = pytest.importorskip("torch")
    a, b = torch.ones(5, 9, dtype=torch.bfloat16), torch.arange(63, dtype=torch.bfloat16).reshape(7, 9).T
    assert torch.equal(tilery.matmul(a, b, emulate=target), (a.float() @ b.float()).bfloat16())


def test_out_is_untouched_after_a_finding():
    def stray(x):
        tl.peek(tl.scratch(8) + 8)
        return x

    out = np.full((4, 4), 7, np.float16)
    with pytest.raises(tilery.Finding, match="out of bounds"):
        tilery.matmul(out, out, out=out, activation=stray, emulate="gfx942")
    assert (out == 7).all()


def test_what_is_too_large_or_no_target_is_refused():
    big = np.broadcast_to(np.float16(1), (8192, 8192))
    with pytest.raises(TileryError, match=r"up to 2\^36"):
        tilery.matmul(big, big, emulate="gfx942")
    with pytest.raises(TileryError, match="a target's name"):
        tilery.matmul(big[:2], big, emulate=True)


@pytest.mark.parametrize(
    ("arguments", "programs", "message"),
    [
        ([], 1, "takes a list or a dict of 3 arguments: x, y, count"),
        ([[1], None, 1], 1, "x must be a NumPy array"),
        ([None, None, 1.5], 1, "count must be a number of type i64"),
        ([(_whole := np.zeros(4))[1:], _whole, 1], 1, "x and y overlap"),
        ([None, None, 1], -1, "from 0 to"),
        ([None, None, 1], 1 << 40, "from 0 to"),
    ],
)
def test_bad_arguments_are_refused(arguments, programs, message):
    params = {"x": tl.pointer, "y": tl.pointer, "count": tl.i64}
    with pytest.raises(TileryError, match=message):
        emulator.run(tl.trace(lambda **_: None, named_target("gfx942"), params, "kernel"), arguments, programs)


def test_an_ordinary_product_does_not_load_the_emulator():
    code = "import sys; tilery.matmul(np.eye(2), np.eye(2)); print('tilery.emulator' in sys.modules)"
    assert run_python(code) == "False"


def test_a_long_run_shows_progress_and_stops_on_ctrl_c():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tilery", "run", "--target", "gfx942", "-m", "2048", "-n", "2048", "-k", "2048"]
    process = subprocess.Popen(
        command,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    os.close(theirs)
    try:
        shown = b""
        while b"%" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    finally:
        process.kill()
        os.close(ours)
    assert b"Emulating matmul on gfx942" in shown
