"""AMX: tile registers, the matmul's machine code, and what guards it.

The machine code runs natively on a host with AMX, and otherwise in Bochs 3.
"""

import errno
import re

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_product, at_page_edge, bfloat16, random, run_python
from simulators import simulated
from test_narrow_matmul import any_operand

import tilery
from tilery import TileryError, codegen, emulator
from tilery import lang as tl
from tilery.api import amx as guard
from tilery.api.report import main_loop
from tilery.catalog import named_target
from tilery.runtime import amx, host, jit, threads

SPR = named_target("sapphirerapids")
TYPES = {"bf16": bfloat16, "f16": np.float16, "f32": np.float32, "i8": np.int8, "u8": np.uint8}
TYPES["e4m3"] = ml_dtypes.float8_e4m3fn
needs_hardware = pytest.mark.skipif(not host.can_run(SPR), reason="this CPU has no AMX")


@pytest.fixture
def machine():
    with simulated("sapphirerapids"):
        if host.can_run(SPR) and amx.refusal():
            pytest.skip(amx.refusal())
        yield


def operands(a_type, b_type, layout, m, n, k):
    """A, B, and the values that they stand for. Each array ends where memory does."""
    a, b = random((m, k), TYPES.get(a_type, "f")), random((k, n), TYPES.get(b_type, "f"))
    a = at_page_edge(a) if a_type in TYPES else tilery.quantize(a, a_type, axis=1)
    b = at_page_edge(np.asfortranarray(b) if layout == "nk" else b)
    b = tilery.quantize(b, b_type) if b_type not in TYPES else tilery.pack(b) if layout == "packed" else b
    return a, b, *(each if isinstance(each, np.ndarray) else each.dequantize() for each in (a, b))


# "a b layout m n k", and the path. The sizes leave parts of tiles and of blocks over.
PRODUCTS = {
    "bf16 bf16 kn 47 83 551": "staged",
    "bf16 bf16 nk 33 45 70": "staged",
    "bf16 bf16 packed 70 150 1100": "packed",
    "bf16 bf16 packed 5 150 600": "packed",
    "u8 u8 packed 40 77 1100": "packed",
    "u8 u8 nk 17 50 131": "staged",
    "bf16 i8 packed 35 70 100": "staged",
    "e4m3 e4m3 kn 20 40 50": "staged",
    "bf16 mxfp4 kn 40 77 608": "staged",
    "bf16 nvfp4 kn 12 100 96": "staged",
    "bf16 int4 kn 33 40 96": "staged",
    "bf16 int8 kn 33 40 70": "staged",
    "mxfp8 fp8 kn 70 40 550": "staged",
}


def check_product(case, plans, **options):
    a_type, b_type, layout, *sizes = case.split()
    a, b, left, right = operands(a_type, b_type, layout, *map(int, sizes))
    is_integer = a_type in ("i8", "u8")
    out = at_page_edge(np.full((len(left), right.shape[1]), 77, np.int32 if is_integer else np.float32))
    tilery.matmul(a, b, out=out, out_dtype=out.dtype, **options)
    assert plans[-1].recipe.uses_amx
    assert_product(out, left, right)
    return plans[-1].recipe


@pytest.mark.parametrize("case", PRODUCTS)
def test_the_machine_code_multiplies(case, machine, plans):
    assert check_product(case, plans).path == PRODUCTS[case]


EMULATED = [
    "f16 f16 packed 47 83 551",
    "f16 i8 nk 33 45 70",
    "i8 i8 packed 40 77 1100",
    "i8 u8 kn 33 40 70",
    "u8 i8 nk 17 50 131",
    "bf16 bf16 kn 400 530 520",
    "bf16 mxfp6_e3m2 kn 9 130 550",
    "bf16 mxfp8_e5m2 kn 40 77 64",
    "bf16 int8 kn 33 140 550",
    "bf16 nvfp4 kn 40 300 96",
    "mxfp4 mxfp4 kn 70 40 550",
    "mxfp4 bf16 kn 20 40 1100",
]


@pytest.mark.parametrize("case", EMULATED)
def test_the_emulator_finds_no_fault(case, plans):
    """It runs what Bochs cannot, f16 and signed bytes, and on any host."""
    check_product(case, plans, emulate="graniterapids")


def test_a_tail_of_k_reads_no_other_panel_of_wider_weights(plans):
    a, b = np.ones((20, 33), bfloat16), np.ones((33, 128), "f")
    b[:, 64:] = np.nan
    result = tilery.matmul(a, tilery.pack(b), precision="bf16", emulate="sapphirerapids")
    assert plans[-1].recipe.uses_amx
    assert (result[:, :64] == 33).all()


def test_weights_packed_for_narrower_vectors_are_left_to_avx512(plans, machine):
    a, b = random((20, 70), np.uint8), random((70, 40), np.uint8)
    packed = tilery.pack(b).on(named_target("alderlake"))
    assert_product(tilery.matmul(a, packed), a, b)
    assert not plans[-1].recipe.uses_amx


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "fp8_block128", "nvfp4_divided"])
def test_checkpoints_formats(name, plans):
    a, b = random((30, 512), bfloat16), any_operand(name, 512, 40)
    assert_product(tilery.matmul(a, b, out_dtype="f32", emulate="sapphirerapids"), a, b.dequantize())
    assert plans[-1].recipe.uses_amx


def test_pieces_lose_no_bit_of_a_weight(plans):
    for name in ("int4", "int8"):
        b = tilery.quantize(random((64, 64)), name)
        result = tilery.matmul(np.eye(64, dtype=bfloat16), b, out_dtype="f32", emulate="sapphirerapids")
        assert plans[-1].recipe.uses_amx
        np.testing.assert_array_equal(result, b.dequantize())


def test_the_emulator_gives_the_machine_codes_bits(machine):
    a, b = random((33, 600), bfloat16), random((600, 40), bfloat16)
    ran, emulated = (tilery.matmul(a, b, out_dtype="f32", emulate=each) for each in (None, "sapphirerapids"))
    np.testing.assert_array_equal(ran, emulated)


def test_the_epilogue_batches_and_odd_strides(machine, plans):
    a, b = random((2, 70, 90), bfloat16)[:, ::-1, ::2], random((45, 50), bfloat16)
    bias = random((50,))
    result = tilery.matmul(a, b, bias=bias, activation="silu", schedule={"block_k": 20, "block_n": 32})
    assert plans[-1].recipe.uses_amx
    assert_product(result, a, b, bias, "silu")


def test_a_tail_of_k_reads_no_neighbour(machine, plans):
    a = np.ones((32, 33), bfloat16)
    a[1] = np.nan
    result = tilery.matmul(a, np.ones((33, 32), bfloat16))
    assert plans[-1].recipe.uses_amx
    assert (result[0] == 33).all()
    assert np.isnan(result[1]).all()


def test_an_infinite_activation_stays_infinite_though_weights_come_in_pieces(machine, plans):
    a = np.ones((33, 96), bfloat16)
    a[0, 0] = np.inf
    result = tilery.matmul(a, tilery.quantize(np.full((96, 40), -8, "f"), "int4"), out_dtype="f32")
    assert plans[-1].recipe.pieces == 2
    assert result[:2, 0].tolist() == [-np.inf, -768]


def test_scales_too_small_for_bf16_are_applied_to_the_sums(machine, plans):
    weights = tilery.quantize(np.full((32, 32), 2.0**-127, "f"), "mxfp4")
    result = tilery.matmul(np.full((32, 32), 2.0**120, bfloat16), weights)
    assert not plans[-1].recipe.uses_amx
    assert (result == 0.25).all()
    assert not tilery.quantize(np.zeros((32, 32), "f"), "mxfp4").operand[0].coding.tiny


@pytest.mark.parametrize("each", [bfloat16, np.uint8])
def test_the_same_packed_weights_serve_avx512(each, machine, plans, monkeypatch):
    a, b = random((40, 600), each), random((600, 70), each)
    packed = tilery.pack(b)
    assert_product(tilery.matmul(a[:2], packed), a[:2], b)
    assert not plans[-1].recipe.uses_amx
    monkeypatch.setattr(guard, "_refusal", lambda _: "refused")
    with pytest.warns(RuntimeWarning, match="refused"):
        assert_product(tilery.matmul(a, packed), a, b)
    assert not plans[-1].recipe.uses_amx


@pytest.mark.parametrize(("m", "a_type", "path"), [(1, "f16", "packed"), (3, "f16", "packed"), (20, "f32", "staged")])
def test_f16_that_is_paired_for_amx_serves_avx512(m, a_type, path, plans):
    a, b, left, right = operands(a_type, "f16", "packed", m, 150, 551)
    assert_product(tilery.matmul(a, b, emulate="graniterapids"), left, right)
    assert (plans[-1].recipe.uses_amx, plans[-1].recipe.b.panels.group, plans[-1].recipe.path) == (False, 2, path)


def test_a_refusal_is_in_the_report(monkeypatch):
    monkeypatch.setattr(amx, "_request", lambda: errno.ENOSPC)
    monkeypatch.setattr(amx, "refusal", amx.refusal.__wrapped__)
    monkeypatch.setattr(host, "can_run", lambda _: True)
    with host.standing_in_for(SPR):
        report = tilery.compile_matmul("host", 64, 64, 64, a="bf16").report
    assert report.instruction == "vdpbf16ps"
    assert "alternate signal stack is too small for the tiles), so AVX-512 answers" in str(report)


@pytest.mark.skipif(host.real_host().architecture != "x86", reason="the request is x86's")
def test_permission_is_given_only_where_there_is_amx():
    granted = run_python("from tilery.runtime import amx; print(amx.refusal() is None)") == "True"
    assert not granted or "amx-tile" in host.real_host().features


def test_a_wrong_known_answer_is_an_error(machine, plans, monkeypatch):
    bits = guard._bits
    monkeypatch.setattr(guard, "wrong_answer", guard.wrong_answer.__wrapped__)
    monkeypatch.setattr(guard, "_bits", lambda values, format: bits(values[::-1], format))
    with pytest.raises(TileryError, match=r"tdpbf16ps got \d+ of 1024 known sums wrong.*TILERY_TARGET"):
        tilery.matmul(*[np.ones((32, 32), bfloat16)] * 2)


@pytest.mark.parametrize(("a", "b"), [("i8", "i8"), ("i8", "u8"), ("u8", "i8")])
def test_signed_bytes_are_right_or_refused(a, b, machine, plans, monkeypatch):
    """Bochs 3.0 reads every byte as unsigned: a faulty AMX, which the known answer must catch."""
    record = tilery.instruction(f"tdpb{a[0]}{b[0]}d".replace("i", "s"), "sapphirerapids")
    left, right = random((33, 70), TYPES[a]), random((70, 40), TYPES[b])
    if not host.can_run(SPR) and guard.wrong_answer(SPR, record):
        with pytest.raises(TileryError, match="known sums wrong"):
            tilery.matmul(left, right)
        monkeypatch.setattr(guard, "wrong_answer", lambda *_: None)
        left, right = left & np.iinfo(left.dtype).max, right & np.iinfo(right.dtype).max
    assert_product(tilery.matmul(left, right), left, right)
    assert plans[-1].recipe.engine.instruction is record


@needs_hardware
def test_fresh_processes_forks_and_threads_may_use_the_tiles():
    code = """
        import os, ml_dtypes
        ones = np.ones((512, 32), ml_dtypes.bfloat16)
        tilery.set_num_threads(4)
        right = lambda: (tilery.matmul(ones, ones.T) == 32).all()
        assert right()
        if not os.fork():
            os._exit(not right())
        print(os.wait()[1], right())
    """
    assert run_python(code) == "0 True"


@needs_hardware
def test_a_small_signal_stack_leaves_avx512_to_answer():
    code = """
        import ctypes, ml_dtypes
        memory = ctypes.create_string_buffer(6144)
        if ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, 6144), None):
            raise SystemExit(print("no stack"))
        ones = np.ones((64, 32), ml_dtypes.bfloat16)
        print((tilery.matmul(ones, ones.T) == 32).all(), tilery.compile_matmul(a="bf16").report.instruction)
    """
    said = run_python(code)
    if said in ("True tdpbf16ps", "no stack"):
        pytest.skip("this kernel or sandbox does not refuse AMX for a small signal stack")
    assert said == "True vdpbf16ps"


@pytest.mark.parametrize(
    ("a", "b", "layout", "instruction", "count"),
    [
        ("bf16", "bf16", "kn", "tdpbf16ps", 4),
        ("f16", "f16", "packed", "tdpfp16ps", 4),
        ("i8", "i8", "packed", "tdpbssd", 4),
        ("i8", "u8", "kn", "tdpbsud", 4),
        ("u8", "i8", "nk", "tdpbusd", 4),
        ("u8", "u8", "packed", "tdpbuud", 4),
        ("bf16", "mxfp4", "kn", "tdpbf16ps", 4),
        ("bf16", "int4", "kn", "tdpbf16ps", 8),
    ],
)
def test_no_tile_is_spilled_and_tiles_are_configured_once(a, b, layout, instruction, count):
    kernel = tilery.compile_matmul("graniterapids", 1000, 1001, 2049, a=a, b=b, b_layout=layout, bias=True)
    mix = kernel.report.main_loop
    assert (kernel.report.instruction, mix[instruction], mix["tileloadd"]) == (instruction, count, 2)
    assert (mix["tileloaddt1"], kernel.report.registers, kernel.report.spills) == (count // 2, 8, 0)
    assert not re.search(r"tmm.*(%rsp|Spill|Reload)|%rsp.*tmm", kernel.asm)
    # Before any loop, so each call sets the tiles up anew, whatever another library has done with them.
    assert kernel.asm.count("ldtilecfg") == 1
    assert kernel.asm.index("ldtilecfg") < kernel.asm.index("Loop Header")
    assert "tilerelease" not in "".join(main_loop(kernel.asm, instruction))


@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ({"a": "bf16"}, "tdpbf16ps"),
        ({"a": "f16"}, "vfmadd231ps"),
        ({"a": "f32"}, "vfmadd231ps"),
        ({"a": "f32", "precision": "bf16"}, "tdpbf16ps"),
        ({"a": "f32", "b": "mxfp4"}, "vfmadd231ps"),
        ({"a": "bf16", "m": 1, "b_layout": "packed"}, "vdpbf16ps"),
        ({"a": "bf16", "m": 1, "instruction": "tdpbf16ps"}, "tdpbf16ps"),
        ({"a": "bf16", "instruction": "vdpbf16ps"}, "vdpbf16ps"),
        ({"a": "bf16", "schedule": {"rows": 6}}, "vdpbf16ps"),
    ],
)
def test_the_choice_on_sapphirerapids(options, instruction):
    assert tilery.compile_matmul("sapphirerapids", **options).engine.instruction.name == instruction


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"a": "f32", "instruction": "tdpbf16ps"}, "cannot multiply these operands exactly"),
        ({"a": "i8", "instruction": "tdpbuud"}, "tdpbssd can"),
        ({"a": "bf16", "schedule": {"rows": 32, "columns": 64}}, "eight registers"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(TileryError, match=words):
        tilery.compile_matmul("sapphirerapids", **options)


def _small_product(m, n, k, b_rows=None):
    """One product of small tiles, twice in a loop. A's stride is given at run time."""
    record = tilery.instruction("tdpbf16ps", "sapphirerapids")

    def small(a, b, c, stride):
        left, right = tl.View(a, tl.bf16, (m, k), (stride, 2)), tl.View(b, tl.bf16, (16, 2 * n), (4 * n, 2))
        total = tl.Variable(tl.tile_zero(tl.f32, (m, n)))
        for _ in tl.range(2):
            factors = tl.tile_load(left, (m, k)), tl.tile_load(right, (b_rows or k // 2, 2 * n), streaming=True)
            total.value = tl.issue(record, *factors, total.value)
        tl.tile_store(tl.View(c, tl.f32, (m, n), (4 * n, 4)), total.value)

    return tl.trace(small, SPR, {**dict.fromkeys("abc", tl.pointer), "stride": tl.i64}, "small")


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 2), (5, 7, 6), (16, 3, 32)])
def test_tiles_of_any_shape_touch_only_their_own_bytes(m, n, k, machine):
    a, b = at_page_edge(random((m, k + 3), bfloat16))[:, 3:], random((k, n), bfloat16)
    pairs, c = at_page_edge(b.reshape(-1, 2, n).swapaxes(1, 2).copy()), at_page_edge(np.zeros((m, n), "f"))
    threads.launcher(jit.compiled("small", _small_product, m, n, k), 1, 1, 1, range(3), [a.strides[0]])(a, pairs, c)
    assert_product(c / 2, a, b)


def test_the_emulator_takes_small_tiles():
    a, b, c = random((5, 6), bfloat16), random((6, 7), bfloat16), np.zeros((5, 7), "f")
    inputs = (emulator.Buffer(each, "input") for each in (a, b.reshape(-1, 2, 7).swapaxes(1, 2).copy()))
    emulator.run(_small_product(5, 7, 6), [*inputs, emulator.Buffer(c, "output"), 12], 1)
    assert_product(c / 2, a, b)


def _many_shapes(count):
    def many(data):
        for rows in range(1, count + 1):
            tl.tile_store(tl.View(data, tl.f32, (16, 16), (64, 4)), tl.tile_zero(tl.f32, (rows, 16)))

    return tl.trace(many, SPR, {"data": tl.pointer}, "many")


@pytest.mark.parametrize(
    ("trace", "words"),
    [
        (lambda: _small_product(17, 4, 4), "1 to 16 rows"),
        (lambda: _small_product(4, 17, 4), "to 64 bytes, not 4 of 68"),
        (lambda: _small_product(4, 4, 3), "not 4 of 6"),
        (lambda: _small_product(4, 4, 8, b_rows=3), r"B of tdpbf16ps.*tile<4x8 bf16>.*not tile<3x8 bf16>"),
        (lambda: _many_shapes(9), "only 8 tiles in all, not 9"),
    ],
)
def test_the_verifier_checks_shapes(trace, words):
    with pytest.raises(TileryError, match=words):
        codegen.to_llvm(trace())


def _misused(fault):
    record = tilery.instruction("tdpbf16ps", "sapphirerapids")

    def misused(data):
        factors, sums = tl.View(data, tl.bf16, (16, 32), (64, 2)), tl.View(data, tl.f32, (16, 16), (64, 4))
        first, a = tl.tile_zero(tl.f32), tl.Variable(tl.tile_load(factors))
        total = tl.Variable(first)
        other = tl.Variable(first if fault == "shared" else tl.tile_zero(tl.f32))
        for _ in tl.range(tl.peek(data)):
            old = total.value
            b = a.value if fault == "twice" else tl.tile_load(factors)
            total.value = tl.issue(record, a.value, b, first if fault == "each round" else old)
            if fault == "swapped":
                total.value, other.value = other.value, total.value
            tl.tile_store(sums, old if fault == "stale" else other.value)
        tl.tile_store(sums, total.value)

    return codegen.to_llvm(tl.trace(misused, SPR, {"data": tl.pointer}, "misused"))


@pytest.mark.parametrize("fault", ["stale", "shared", "swapped", "each round", "twice"])
def test_what_would_need_a_copy_of_a_tile_is_refused(fault):
    assert "tdpbf16ps" in codegen.to_assembly(_misused(None), SPR)
    with pytest.raises(TileryError, match="three different" if fault == "twice" else "cannot copy"):
        _misused(fault)


def test_eight_shapes_fit():
    assert len(set(re.findall(r"%tmm\d", codegen.to_assembly(codegen.to_llvm(_many_shapes(8)), SPR)))) == 8
