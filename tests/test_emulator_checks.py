"""Each of the emulator's checks can fail: working kernels are broken, one way at a time."""

import linecache
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_product, random

import tilery
from tilery import emulator
from tilery import lang as tl
from tilery.catalog import named_target
from tilery.emulator import Buffer, Finding

INSTRUCTIONS = {
    "gfx942": "v_mfma_f32_16x16x16_f16",
    "gfx1100": "v_wmma_f32_16x16x16_f16",
    "sm_80": "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
}
M, N, K = 60, 64, 48


def staged_matmul(target, fault=None):
    """Two waves share each step's A through scratch. A workgroup computes 32 rows, and each wave 32 columns."""
    chip, instruction = named_target(target), tilery.instruction(INSTRUCTIONS[target], target)
    each = 32 * 16 // (2 * chip.wave)
    copying = tl.Layout.of((32, 16), lane=[(16 // each, 1, each), (32, 0, 1)], element=[(each, 1, 1)])

    def matmul(a, b, out):
        top, left = tl.program_id() * (28 if fault == "tiles overlap" else 32), tl.wave_id() * 32
        rows = M + (fault == "load mask")
        a = tl.View(a + 2 * (fault == "pointer"), tl.f16, (rows, K), (2 * K, 2), alignment=8)[top:]
        b = tl.View(b, tl.f16, (K, N), (2 * N, 2))[:, left:]
        shared = tl.View(tl.scratch(1024 - 8 * (fault == "small scratch")), tl.f16, (32, 16), (32, 2), alignment=8)
        total = tl.Variable(tl.accumulator(instruction, 32, 32))
        for k in tl.range(0, K, 16):
            with tl.when(tl.lane_id() != 5 if fault == "skipped copy" else True):
                tl.store(shared, tl.load(a[:, k:], copying, masked=True))  # copy
            if fault != "first barrier":
                tl.barrier("wave" if fault == "wave barrier" else "workgroup")
            x = tl.load(shared, instruction.a.layout.tiled((32, 16)))  # read
            y = tl.load(b[k:], instruction.b.layout.tiled((16, 32)))
            if fault == "swapped lanes":
                lane = tl.lane_id()
                x = tl.exchange(x, tl.where(lane // 2 == 9, lane ^ 1, lane))
            with tl.when(tl.lane_id() != 7 if fault == "masked mma" else True):
                total.value = tl.mma(x, y, total.value, instruction)  # multiply
            skips = {"second barrier": False, "lane skips": tl.lane_id() != 3, "wave skips": (left == 0) | (k < 32)}
            with tl.when(skips.get(fault, True)):
                tl.barrier(memory="scratch")  # done
        rows = M + {"long store mask": 1, "short store mask": -1}.get(fault, 0)
        tl.store(tl.View(out, tl.f32, (rows, N), (4 * N, 4))[top:, left:], total.value, masked=True)  # result

    return tl.trace(matmul, chip, dict.fromkeys(("a", "b", "out"), tl.pointer), "staged", waves=2)


def multiply(target, fault=None, out=None):
    a, b = random((M, K), np.float16), random((K, N), np.float16)
    out = np.empty((M, N), np.float32) if out is None else out
    buffers = [Buffer(a, "input"), Buffer(b, "input"), Buffer(out, "output")]
    statistics = emulator.run(staged_matmul(target, fault), buffers, 2)
    assert_product(out, a, b)
    return statistics


def caught(function, *arguments):
    with pytest.raises(Finding) as raised:
        function(*arguments)
    return raised.value


def label(finding):
    """The comment on the line that a finding names."""
    return finding.line and linecache.getline(*finding.line).rpartition("# ")[2].strip()


def run(body, arrays=(), target="gfx942", waves=2, programs=1):
    def kernel(**given):
        body(*given.values())

    params = {f"p{at}": tl.pointer for at in range(len(arrays))}
    function = tl.trace(kernel, named_target(target), params, "test", waves=waves)
    return emulator.run(function, list(arrays), programs)


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_the_unbroken_kernel_is_right_and_has_no_finding(target):
    statistics = multiply(target)
    assert (statistics.programs, statistics.barriers, statistics.multiply_adds) == (2, 12, 64 * N * K)


@pytest.mark.parametrize("target", INSTRUCTIONS)
@pytest.mark.parametrize(
    ("fault", "kind", "line", "words"),
    [
        ("first barrier", "race", "read", "which wrote it"),
        ("wave barrier", "race", "read", "wave 1"),
        ("second barrier", "race", "copy", "which read it"),
        ("tiles overlap", "race", "result", "workgroup 1"),
        ("load mask", "out of bounds", "copy", f"reads a+{2 * M * K}"),
        ("long store mask", "out of bounds", "result", f"writes out+{4 * M * N}"),
        ("short store mask", "uninitialised", None, f"no lane writes out[{M - 1}, 0]"),
        ("small scratch", "out of bounds", "copy", "this allocation is bytes 0 to 1015"),
        ("pointer", "misaligned", "copy", "reads a+2"),
        ("skipped copy", "uninitialised", "result", "read scratch+"),
        ("masked mma", "divergence", "multiply", "lane 7 skips a matrix instruction"),
        ("lane skips", "divergence", "done", "lane 3 skips a barrier"),
        ("wave skips", "divergence", "done", "wave 1 has ended"),
    ],
)
def test_each_break_is_caught_and_leaves_the_result_alone(target, fault, kind, line, words):
    out = np.full((M, N), 7, np.float32)
    finding = caught(multiply, target, fault, out)
    assert (finding.kind, label(finding)) == (kind, line)
    assert words in str(finding)
    assert (out == 7).all()


def test_half_waves_that_disagree_are_caught_on_gfx11():
    finding = caught(multiply, "gfx1100", "swapped lanes")
    assert (finding.kind, label(finding), finding.thread) == ("disagreement", "multiply", (0, 0, 18))
    assert "A[2][0] than lane 2" in str(finding)


def test_swapped_lanes_give_a_wrong_product_where_nothing_is_held_twice():
    with pytest.raises(AssertionError, match="are wrong"):
        multiply("gfx942", "swapped lanes")


def test_a_report_names_both_lines_the_threads_and_the_address():
    finding = caught(multiply, "gfx942", "first barrier")
    assert (finding.thread, finding.address) == ((0, 0, 1), "scratch+32")
    first, here, other, there = str(finding).splitlines()
    assert first == "race in staged on gfx942: workgroup 0, wave 0, lane 1 reads scratch+32"
    assert other == "and no barrier orders that after workgroup 0, wave 0, lane 4, which wrote it"
    assert here.startswith(f"  {__file__}:") and here.endswith("# read") and there.endswith("# copy")


def words(count):
    return np.zeros(count, np.int64)


def test_a_barrier_for_scratch_does_not_order_global_memory():
    def reverse(memory):
        def body(x, out):
            tl.poke(x + 8 * tl.lane_id(), tl.lane_id())
            tl.barrier(memory=memory)
            tl.poke(out + 8 * tl.lane_id(), tl.peek(x + 8 * (127 - tl.lane_id())))

        return body

    run(reverse("all"), [words(128), out := words(128)])
    assert out.tolist() == list(range(127, -1, -1))
    assert caught(run, reverse("scratch"), [words(128), words(128)]).kind == "race"


def test_an_earlier_reader_is_not_forgotten_when_the_writer_reads_too():
    def body(x):
        for wave in (0, 1, 1):
            with tl.when(tl.wave_id() == wave):
                tl.peek(x)
            tl.barrier("wave")
        with tl.when(tl.lane_id() == 64):
            tl.poke(x, 1)

    assert "wave 0" in str(caught(run, body, [words(1)])).splitlines()[2]


def test_lanes_may_store_one_value_to_one_place_but_not_two():
    run(lambda x: tl.poke(x, 5), [out := words(1)])
    assert out[0] == 5
    assert caught(run, lambda x: tl.poke(x, tl.wave_id()), [out]).kind == "race"
    assert caught(run, lambda x: tl.poke(x, 5), [out], "gfx942", 1, 2).kind == "race"


def test_neighbouring_bytes_do_not_race():
    run(lambda x: tl.poke(x + tl.lane_id(), tl.lane_id().to(tl.u8)), [out := np.zeros(128, np.uint8)])
    assert out.tolist() == list(range(128))


@pytest.mark.parametrize("programs", [2, 300])
def test_races_between_cpu_tasks_are_found_however_far_apart(programs):
    def body(x):
        with tl.when(tl.program_id() % (programs - 1) == 0):
            tl.poke(x, tl.peek(x) + 1)

    finding = caught(run, body, [words(1)], "haswell", 1, programs)
    assert finding.kind == "race" and f"workgroup {programs - 1}" in str(finding)


def relay(programs, signals=True, waits=True):
    """Each workgroup waits for the next, then adds to what that one stored."""

    def body(values, flags):
        me = tl.program_id()
        with tl.when(tl.lane_id() == 0):
            with tl.when((me + 1 < programs) & waits):
                for _ in tl.while_(lambda: tl.atomic("load", flags + 8 * me + 8) == 0):  # spin
                    pass
        tl.barrier()
        with tl.when(tl.lane_id() == 100):
            tl.poke(values + 8 * me, tl.peek(values + 8 * me + 8) + 1)
        tl.barrier()
        with tl.when((tl.lane_id() == 0) & signals):
            tl.atomic("swap", flags + 8 * me, 1)

    run(body, [values := words(programs + 1), words(programs)], programs=programs)
    return values


def test_atomics_and_barriers_order_workgroups_even_across_cohorts():
    assert relay(40).tolist() == list(range(40, -1, -1))
    assert caught(relay, 3, True, False).kind == "race"


def test_waiting_for_what_never_comes_is_a_deadlock():
    finding = caught(relay, 3, False)
    assert finding.kind == "deadlock"
    assert "spins in a loop that nothing can end" in str(finding) and "waits at a barrier" in str(finding)


def test_a_spin_that_counts_its_rounds_gives_way():
    def body(flag):
        rounds = tl.Variable(0)
        with tl.when(tl.program_id() == 0):
            for _ in tl.while_(lambda: (tl.atomic("load", flag) == 0) & (rounds.value < 1 << 40)):
                rounds.value += 1
        with tl.when(tl.program_id() == 299):
            tl.atomic("add", flag, 1)

    assert run(body, [words(1)], "haswell", 1, 300).programs == 300


def test_loops_that_cannot_end_are_deadlocks():
    def idle(x):
        rounds = tl.Variable(0)
        for _ in tl.while_(lambda: tl.peek(x) == 0):
            rounds.value += 1
            tl.barrier()

    def no_step(x):
        for _ in tl.range(0, 4, tl.peek(x)):
            pass

    assert [caught(run, body, [words(1)]).kind for body in (idle, no_step)] == ["deadlock"] * 2


def test_a_loop_that_depends_on_its_count_through_another_variable_is_no_deadlock():
    def body(x):
        count, done = tl.Variable(0), tl.Variable(False)
        for _ in tl.while_(lambda: ~done.value):
            done.value, count.value = count.value == 5, count.value + 1
        tl.poke(x, count.value)

    run(body, [out := words(1)])
    assert out[0] == 6


def test_an_exchange_needs_the_whole_wave():
    def body():
        with tl.when(tl.lane_id() < 100):
            tl.exchange(tl.lane_id(), 0)

    finding = caught(run, body)
    assert (finding.kind, finding.thread) == ("divergence", (0, 1, 36))


def test_waves_with_their_own_roles_meet_at_different_barriers():
    def body(out):
        shared, lane = tl.scratch(512), tl.lane_id() % 64
        with tl.when(tl.wave_id() == 0):
            total = tl.Variable(0)
            for _ in tl.range(tl.program_id() + 2):
                tl.barrier()
                total.value += tl.peek(shared + 8 * (63 - lane))
                tl.barrier()
            tl.poke(out + 8 * (64 * tl.program_id() + lane), total.value)
        with tl.when(tl.wave_id() == 1):
            for step in tl.range(tl.program_id() + 2):
                tl.poke(shared + 8 * lane, lane * step)
                tl.barrier()
                tl.barrier()

    run(body, [out := words((3, 64))], programs=3)
    np.testing.assert_array_equal(out, np.outer([1, 3, 6], np.arange(63, -1, -1)))


def garbage(format=tl.i64):
    return tl.peek(tl.scratch(8), format)  # source


def _branch(x):
    with tl.when(garbage() > 0):
        tl.poke(x, 1)


def _loop(x):
    for _ in tl.range(garbage()):
        tl.poke(x, 1)


def _carried(x):
    kept, moved = tl.Variable(0), tl.scratch(8)
    for at in tl.range(3):
        with tl.when(at == 1):
            kept.value = garbage()
    tl.poke(moved, kept.value)
    tl.poke(x, tl.peek(moved))


@pytest.mark.parametrize(
    ("body", "use"),
    [
        (_branch, "a condition"),
        (_loop, "a loop's bound"),
        (_carried, "writes garbage"),
        (lambda x: tl.peek(x + garbage()), "an address"),
        (lambda x: tl.poke(x, garbage(tl.f64) * 0), "writes garbage"),
        (lambda x: tl.poke(x, garbage() & 0x100), "writes garbage"),
        (lambda x: tl.poke(x, garbage() >> 63), "writes garbage"),
        (lambda x: tl.poke(x, tl.where(garbage() > 0, 1, 2)), "writes garbage"),
        (lambda x: tl.atomic("add", x, garbage()), "an atomic's operand"),
    ],
)
def test_garbage_is_reported_where_it_matters_with_its_source(body, use):
    finding = caught(run, body, [words(1)], "haswell", 1)
    assert finding.kind == "uninitialised" and use in str(finding)
    assert "read scratch+" in str(finding) and str(finding).endswith("# source")


@pytest.mark.parametrize(
    ("harmless", "result"),
    [
        (lambda half, zero: half & 0xFFFFFFFF, 9),
        (lambda half, zero: half << 32 >> 32, 9),
        (lambda half, zero: half.to(tl.i32).to(tl.i64), 9),
        (lambda half, zero: half | ~zero, -1),
        (lambda half, zero: half * zero, 0),
        (lambda half, zero: tl.where(zero == 0, 3, half), 3),
        (lambda half, zero: ((half > 0) & (zero > 0)).to(tl.i64), 0),
        (lambda half, zero: ((half > 0) | (zero == 0)).to(tl.i64), 1),
    ],
)
def test_garbage_that_reaches_nothing_is_no_finding(harmless, result):
    def body(x):
        tl.poke(shared := tl.scratch(8), tl.scalar(9, tl.i32))
        tl.poke(x, harmless(tl.peek(shared), tl.peek(x)))

    run(body, [out := words(1)], "haswell", 1)
    assert out[0] == result


def test_a_shift_past_the_width_is_garbage():
    finding = caught(run, lambda x: tl.poke(x, 1 << tl.peek(x)), [words(1) + 64], "haswell", 1)
    assert finding.kind == "uninitialised" and "a shift by" in str(finding)


def test_old_output_and_an_unwritten_workspace_are_garbage():
    def copy(source, to):
        tl.poke(to, tl.peek(source))

    out, workspace = Buffer(result := words(1), "output"), Buffer(words(1), "workspace")
    assert caught(run, copy, [out, out], "haswell", 1).address == "p0+0"
    assert "read p0+0" in str(caught(run, copy, [workspace, Buffer(result, "output")], "haswell", 1))
    run(copy, [words(1) + 4, workspace], "haswell", 1)
    run(copy, [workspace, Buffer(result, "output")], "haswell", 1)
    assert result[0] == 4


@pytest.mark.parametrize(
    ("array", "offset", "words_said"),
    [
        (np.zeros((4, 4))[:, :3], 24, "gap between"),
        (np.zeros(4), -8, "bytes 0 to 31"),
        (np.zeros(4)[::-1], 8, "bytes -24 to 7"),
        (np.zeros(4), 1 << 60, "in no argument"),
        (np.zeros(0), 0, "reads p0+0"),
        (None, 0, "in no argument"),
    ],
)
def test_only_an_arrays_own_elements_are_in_bounds(array, offset, words_said):
    finding = caught(run, lambda x: tl.peek(x + offset), [array], "haswell", 1)
    assert finding.kind == "out of bounds" and words_said in str(finding)


def test_an_input_cannot_be_written():
    assert "only an input" in str(caught(run, lambda x: tl.poke(x, 1), [Buffer(words(1), "input")], "haswell", 1))


def test_a_gpu_needs_aligned_elements_and_a_cpu_does_not():
    run(lambda x: tl.peek(x + 4), [words(2)], "haswell", 1)
    assert caught(run, lambda x: tl.peek(x + 4), [words(2)]).kind == "misaligned"


def strided_reads(target, stride, elements=1):
    """Each lane of one wave reads `elements` words, `stride` words after its neighbour, from both memories."""

    def body(x):
        view = tl.View(x + 4 * stride * tl.lane_id(), tl.u32, (elements,), (4,), alignment=4 * elements)
        layout = tl.Layout.vectors((elements,), elements)
        tl.load(view, layout)
        tl.load(replace(view, pointer=tl.scratch(16384) + 4 * stride * tl.lane_id()), layout)

    return run(body, [np.zeros(4096, np.uint32)], target, 1, 3)


@pytest.mark.parametrize(
    ("target", "stride", "elements", "conflicts", "transactions"),
    [
        ("sm_80", 0, 1, 0, 1),
        ("sm_80", 1, 1, 0, 4),
        ("sm_80", 2, 1, 1, 8),
        ("sm_80", 32, 1, 31, 32),
        ("sm_80", 33, 1, 0, 32),
        ("sm_80", 4, 4, 0, 16),
        ("sm_80", 32, 4, 28, 32),
        ("gfx942", 32, 1, 62, 64),
        ("gfx942", 4, 4, 0, 8),
        ("gfx950", 32, 1, 31, 64),
        ("gfx950", 4, 4, 0, 8),
        ("gfx90a", 2, 2, 0, 8),
    ],
)
def test_bank_conflicts_and_transactions_are_counted(target, stride, elements, conflicts, transactions):
    statistics = strided_reads(target, stride, elements)
    assert (statistics.bank_conflicts, statistics.global_transactions) == (3 * conflicts, 3 * transactions)
    assert statistics.global_bytes == statistics.scratch_bytes == 3 * 4 * elements * named_target(target).wave
    assert [each.bank_conflicts for each in statistics.by_line.values()] == [0, 3 * conflicts]


def test_the_manuals_kernel_runs_and_without_its_barrier_gives_the_manuals_report(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "emulator.md").read_text()
    code = manual.partition("## Your own kernels")[2].split("```")[1].removeprefix("python\n")
    monkeypatch.chdir(tmp_path)
    Path("reverse.py").write_text(code)
    assert runpy.run_path("reverse.py")["out"].tolist() == list(range(127, -1, -1))
    Path("reverse.py").write_text(code.replace("    tl.barrier()\n", ""))
    assert str(caught(runpy.run_path, "reverse.py")) in manual


@pytest.mark.parametrize("silent", [None, 0, 1, 2, 3, 4, 5, 6])
def test_a_store_must_wait_for_every_one_of_many_readers(silent):
    def body(done):
        tile, lane = tl.scratch(512), tl.lane_id() % 64
        with tl.when(tl.wave_id() == 7):
            tl.poke(tile + 8 * lane, 1)
        tl.barrier()
        with tl.when(tl.wave_id() < 7):
            tl.peek(tile + 8 * lane)
            tl.barrier("wave")
            with tl.when((lane == 0) & (tl.wave_id() != (-1 if silent is None else silent))):
                tl.atomic("add", done, 1)
        with tl.when(tl.wave_id() == 7):
            for _ in tl.while_(lambda: tl.atomic("load", done) < 6 + (silent is None)):
                pass
            tl.poke(tile + 8 * lane, 2)

    if silent is None:
        assert run(body, [words(1)], waves=8).barriers == 1
    else:
        assert f"after workgroup 0, wave {silent}," in str(caught(run, body, [words(1)], "gfx942", 8))
