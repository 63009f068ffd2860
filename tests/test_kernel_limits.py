"""Kernels past the stated limits are refused, even with little memory, and Ctrl-C stops long work."""

import numpy as np
import pytest
from fuzzing import KINDS, campaign
from helpers import example, random, run_python, seeds

import tilery
from tilery import TileryError
from tilery import lang as tl
from tilery.emulator import control
from tilery.runtime import interrupts


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_fuzzing_gives_only_refusals_and_machine_code(kind):
    outcomes, failed = campaign(kind, seeds({"damaged_ir": 250}.get(kind, 50)))
    assert not failed
    assert {f"compiled for {each}" for each in ("x86", "arm", "amd", "nvidia")} <= set(outcomes)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_cases_that_llvm_cannot_take_as_they_are():
    """Offsets from a null pointer on Arm, and True in a table."""
    assert campaign("damaged_ir", [507650, 527420, 539479])[1] == []


def test_what_is_too_large_is_refused_under_a_memory_cap():
    code = """
        import contextlib, itertools, resource
        from tilery import emulator, lang as tl
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

        def say(work):
            try:
                work()
                print("done")
            except tilery.TileryError as error:
                print(str(error).splitlines()[0])

        def kernel(body, chip="haswell", size=4):
            x = np.broadcast_to(np.float32(1), (size, size))
            say(lambda: tilery.kernel("m n -> m n")(lambda x, out: body(x, out) and None)(x, emulate=chip))

        def nested(x, out):
            with contextlib.ExitStack() as stack:
                while True:
                    stack.enter_context(tl.when(x.shape[0] > 1))

        def idle(x, out):
            for _ in tl.range(tl.load(x[0, 0]).to(tl.i64) << 40):
                pass

        def deep(x, out):
            tl.grid(4096)
            tl.store(tl.buffer(tl.f32, 1 << 21)[0], tl.scalar(1.0))
            with tl.when(tl.program_id() == 0):
                tl.copy(out, x)

        kernel(lambda x, out: [x.shape[0] + 0 for _ in itertools.count()])
        kernel(nested)
        kernel(lambda x, out: tl.load(x, tl.spread(1 << 20, 1 << 20)))
        kernel(lambda x, out: tl.store(out, tl.load(out, tl.Layout.vectors((1, 2048), 2048))))
        kernel(lambda x, out: tl.store(out, tl.load(out, tl.Layout.vectors((8, 512), 512))), "gfx942")
        kernel(lambda x, out: tl.scalar(1) << 2**62)
        kernel(lambda x, out: tl.grid(2**32, 2**32))
        kernel(lambda x, out: tl.grid(x.shape[0] * 2**40, x.shape[0] * 2**40))
        kernel(lambda x, out: tl.grid(2**28))
        kernel(lambda x, out: [*tl.range(2**29)])
        kernel(idle)
        kernel(lambda x, out: tl.copy(out, x), size=6000)
        kernel(deep)
        say(lambda: emulator.Buffer(np.lib.stride_tricks.as_strided(np.ones(1 << 21), (1 << 20,) * 2, (8, 8))))
        a = np.broadcast_to(np.float32(1), (1 << 30, 16, 16))
        say(lambda: tilery.mma("v_mfma_f32_16x16x16_f16", a, a, target="gfx942"))
    """
    expected = [
        *("up to 65536 operations", "nest up to 64 deep", "tile is too large", "1 to 1024 elements"),
        *("registers in each lane", "shifts by 0 to 63", "2^63 programs", "too many programs", "from 0 to 134217728"),
        *("2^28 in each program", "tl.range for up to", "cannot map", "done", "2^31 bytes", "cannot be allocated"),
    ]
    for words, line in zip(expected, run_python(code, OPENBLAS_NUM_THREADS="1").splitlines(), strict=True):
        assert words in line


@tilery.kernel("n -> n")
def count(x, out):
    """It never ends if x[0] is odd."""
    rest, rounds = tl.Variable(tl.load(x[0])), tl.Variable(0)
    for _ in tl.while_(lambda: rest.value != 0):
        rest.value -= 2
        rounds.value += 1
    tl.store(out[0], rounds.value)


def test_the_emulator_gives_up_on_a_loop_that_keeps_changing(monkeypatch):
    monkeypatch.setattr(control, "MOST_WHILE_ROUNDS", 100)
    assert count(np.array([200]), emulate="gfx942") == 100
    with pytest.raises(TileryError, match=r"up to 100 rounds.*\n.*tl.while_"):
        count(np.array([201]), emulate="gfx942")


def test_a_long_chain_of_operations_needs_no_deep_stack():
    @tilery.kernel("M k, k N -> M N")
    def chained(a, b, c):
        depth = a.shape[1]
        for step in range(1200):
            depth += (-1) ** step
        tl.grid(depth // depth)
        total, instruction = tl.scalar(0.0), tilery.engine(tl.f32).instruction
        for _ in range(1200):
            total += depth.to(tl.f32)
        total = total.relayout(tl.accumulator(instruction, 1, 16).layout)
        left, right = tl.load(a.view, tl.spread(1, 1)), tl.load(b.view, tl.spread(1, 16))
        tl.store(c, tl.mma(left, right, total, instruction))

    assert (chained(np.ones((1, 2), np.float32), np.ones((2, 16), np.float32)) == 2401).all()


def test_ctrl_c_stops_each_kind_of_long_work():
    code = """
        import signal, threading
        from tilery import lang as tl
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        tilery.set_num_threads(2)

        @tilery.kernel("-> n")
        def endless(out, rounds, stuck):
            (me,) = tl.grid(out.shape[0])
            for _ in tl.range(rounds):
                for _ in tl.while_(lambda: me == stuck):
                    pass
                tl.store(out[me], tl.scalar(3.0, tl.f64))

        a = np.broadcast_to(np.float64(1), (1 << 20, 16, 128))
        scales = {"scale_a": np.ones((16, 4)), "scale_b": np.ones((4, 16)), "cbsz": 0, "blgp": 0}
        scaled = "v_mfma_scale_f32_16x16x128_f8f6f4"
        works = [
            lambda long: endless(np.zeros(1), 1 + (long << 60), -1),
            lambda long: endless(np.zeros(64), 1 << 20, 63 if long else -1),
            lambda long: endless(np.zeros(1), 1 + (long << 24), -1, emulate="gfx942"),
            lambda long: tilery.mma(scaled, a[: 1 + (long << 20)], a[0].T, target="gfx950", **scales),
        ]
        for work in works:
            work(False)
            threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            try:
                work(True)
            except KeyboardInterrupt:
                print(endless(np.zeros(2), 3, -1))
    """
    assert run_python(code).splitlines() == ["[3. 3.]"] * 4


def test_a_kernel_is_not_cut_short_unless_ctrl_c_raises():
    code = """
        import signal, threading
        from tilery import lang as tl

        @tilery.kernel("-> n")
        def wait(out):
            tl.atomic("swap", out.pointer, 1)
            for _ in tl.while_(lambda: tl.atomic("load", out.pointer) != 2):
                pass
            tl.store(out[0], tl.scalar(3))

        def interrupt():
            while out[0] != 1:
                pass
            signal.raise_signal(signal.SIGINT)
            threading.Timer(0.05, out.fill, (2,)).start()

        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        out = np.zeros(1, np.int64)
        threading.Thread(target=interrupt).start()
        print(wait(out))
    """
    assert run_python(code).split() == ["handled", "[3]"]


def test_only_a_launch_that_may_last_watches_for_ctrl_c(monkeypatch):
    watched, interruptible = [], interrupts.interruptible
    monkeypatch.setattr(interrupts, "interruptible", lambda enter: watched.append(1) or interruptible(enter))
    tilery.kernel("m k, k n -> m n")(example("matmul").matmul.body)(random((9, 70)), random((70, 50)))
    assert not watched
    assert count(np.array([6, 0]))[0] == 3 and watched
