"""What is compiled for AMD GPUs: the instruction, the schedule, the assembly and the code object."""

import io
import re
from math import prod

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import tilery
from tilery import GpuSchedule, TileryError, codegen, compile_matmul, emulator
from tilery import lang as tl
from tilery.api.report import main_loop
from tilery.api.stages import Stages
from tilery.catalog import named_target
from tilery.formats import bf16
from tilery.kernels import choice
from tilery.kernels.problem import Matrix, Problem

LAYERS = [
    # A diffusion model's convolutions as products, and its attention and feed-forward layers.
    (16384, 320, 4), (16384, 320, 36), (16384, 4, 2880), (4096, 640, 5760), (77, 1280, 2048), (1024, 10240, 1280),
    # A language model's, while it reads and while it writes.
    (2048, 6144, 4096), (2048, 4096, 14336), (1, 14336, 4096), (16, 128256, 4096),
]  # fmt: skip
CHOSEN = {
    "gfx908": {"f16": "f32_16x16x16f16", "bf16": "f32_16x16x8bf16", "i8": "i32_16x16x16i8", "f32": "f32_16x16x4f32"},
    "gfx90a": {"f16": "f32_16x16x16f16", "bf16": "f32_16x16x16bf16_1k", "f64": "f64_16x16x4f64"},
    "gfx942": {
        **{"f16": "f32_16x16x16_f16", "bf16": "f32_16x16x16_bf16", "i8": "i32_16x16x32_i8", "f32": "f32_16x16x4_f32"},
        **{"e4m3fnuz": "f32_16x16x32_fp8_fp8", "e4m3": "f32_16x16x16_bf16", "mxfp4": "f32_16x16x16_bf16"},
    },
    "gfx950": {
        **{"f16": "f32_16x16x32_f16", "bf16": "f32_16x16x32_bf16", "i8": "i32_16x16x64_i8", "f64": "f64_16x16x4_f64"},
        **{"e4m3": "f32_16x16x128_f8f6f4", "e4m3fnuz": "f32_16x16x32_bf16", "mxfp4": "scale_f32_16x16x128_f8f6f4"},
    },
    "gfx1100": {
        "f16": "f32_16x16x16_f16",
        "bf16": "f32_16x16x16_bf16",
        "u8": "i32_16x16x16_iu8",
        "i4": "i32_16x16x16_iu4",
    },
    "gfx1201": {"f16": "f32_16x16x16_f16", "e5m2": "f32_16x16x16_bf8_bf8", "i4": "i32_16x16x32_iu4"},
}


@pytest.mark.parametrize("target", CHOSEN)
def test_the_instruction_for_real_layers(target, monkeypatch):
    monkeypatch.setattr("tilery.kernels.gpu.matmul.trace", lambda plan: None)  # only the choice matters here
    for format, name in CHOSEN[target].items():
        found = {compile_matmul(target, *shape, a=format, b=format).engine.instruction.name for shape in LAYERS}
        assert found == {f"v_{'mfma' if target.startswith('gfx9') else 'wmma'}_{name}"}


# The limits are a little above what `benchmarks/gpu_compile.py` measures, and far below Triton's and IREE's figures.
@pytest.mark.parametrize(
    ("target", "format", "most"),
    [
        *[("gfx908", "f16", 80), ("gfx90a", "f16", 90), ("gfx942", "f16", 72), ("gfx950", "f16", 78)],
        *[("gfx950", "mxfp4", 20), ("gfx1100", "f16", 290), ("gfx1201", "f16", 230)],
    ],
)
def test_a_large_product_has_a_lean_loop_and_no_scratch(target, format, most):
    kernel = compile_matmul(target, a=format, b=format, out="f16", bias=True, activation="gelu")
    mix = dict(kernel.report.main_loop)
    megaflops = 2e-6 * mix.pop(kernel.report.instruction) * prod(kernel.report.shape)
    assert sum(mix.values()) / megaflops <= most
    assert re.search(r"\.private_segment_fixed_size: 0\n", kernel.asm)
    assert not [name for name in mix if re.match("flat_|global_|ds_(read|load|write|store)(?!_b128)", name)]


@pytest.mark.parametrize(
    ("target", "a", "b"),
    [("gfx1100", "bf16", "mxfp4"), ("gfx1201", "i8", "i8"), ("gfx908", "f16", "int4"), ("gfx942", "f64", "f64")],
)
def test_other_defaults_do_not_spill(target, a, b):
    assert "spills" not in " ".join(compile_matmul(target, 4001, 4040, 4104, a=a, b=b).report.notes)


def test_nor_does_a_block_that_few_waves_must_load():
    kernel = compile_matmul("gfx1100", 100, 14336, 4099, a="bf16", out="f32", bias=True, activation="gelu")
    assert "spills" not in " ".join(kernel.report.notes)


def test_nor_do_narrow_loads():
    a, b = Matrix(bf16, 2, 2 * 4097), Matrix(bf16, 260, 2)
    chosen = choice.plan(Problem(4097, 130, 130, a, b, b), named_target("gfx1102"))
    assert chosen.sources[0].is_slow
    assert ".private_segment_fixed_size: 0\n" in Stages(choice.trace(chosen)).asm


def test_gfx908_copies_sums_between_agprs_without_ending_the_process():
    assert "v_mfma" in compile_matmul("gfx908", 1, 14336, 4099, a="u8", b="e4m3", bias=True, activation="gelu").asm


@pytest.mark.parametrize("shape", ["16x16x128", "32x32x64"])
def test_scales_come_four_to_a_register_and_op_sel_picks_them(shape):
    name = f"v_mfma_scale_f32_{shape}_f8f6f4"
    schedule = GpuSchedule(name, waves_m=1, waves_n=2, tiles_m=4, tiles_n=4 if shape[0] == "1" else 2, stages=1)
    kernel = compile_matmul("gfx950", a="mxfp4", b="mxfp8", schedule=schedule)
    loop = main_loop(kernel.asm, name)
    picked = {
        tuple(int((re.search(rf"{field}:\[(\d)", line) or "00")[1]) for field in ("op_sel", "op_sel_hi"))
        for line in loop
        if line.startswith(name)
    }
    assert len(picked) == 4
    assert not [line for line in loop if re.match("v_(lshr|ashr|bfe|perm|alignb|bitop)|.*_sdwa", line)]


def under_a_lane_mask(assembly):
    """The matrix instructions between a change to the exec mask and its restoring."""
    masked, found = False, []
    for line in assembly.splitlines():
        if re.match(r"\s+(s_\w+_saveexec|v_cmpx|s_(and|andn2|and_not1|xor)_b\d+ exec)", line):
            masked = True
        elif re.match(r"\s+s_(or|mov)_b\d+ exec", line):
            masked = False
        elif masked and re.match(r"\s+v_(mfma|wmma)", line):
            found.append(line)
    return found


@pytest.mark.parametrize(
    ("target", "format"), [("gfx1100", "f16"), ("gfx1100:wave64", "i8"), ("gfx1201", "bf16"), ("gfx950", "mxfp4")]
)
@pytest.mark.parametrize("shape", [(5, 7, 9), (37, 70, 999)])
def test_ragged_kernels_multiply_with_every_lane(target, format, shape):
    kernel = compile_matmul(target, *shape, a=format, b=format)
    assert kernel.report.instruction in kernel.asm
    assert re.search("saveexec|v_cmpx", kernel.asm)
    assert under_a_lane_mask(kernel.asm) == []


def guarded_store(target, name, **types):
    """Two products, of which only a store under a lane mask uses the result."""
    target, record = named_target(target), tilery.instruction(name, target, **types)

    def kernel(data, count):
        def load(operand):
            layout, format = tl.operand_layout(record, operand), record.inputs[operand].carrier[0]
            return tl.load(tl.View(data, format, layout.shape, (64 * format.bytes, format.bytes)), layout)

        tiles = {operand: load(operand) for operand in record.inputs}
        tiles["c"] = tl.issue(record, **tiles)
        result = tl.issue(record, **tiles)
        with tl.when(tl.lane_id() < count):
            tl.store(tl.View(data, tl.f32, result.shape, (256, 4)), result)

    return codegen.to_assembly(
        codegen.to_llvm(tl.trace(kernel, target, {"data": tl.pointer, "count": tl.i64}, "k")), target
    )


@pytest.mark.parametrize(
    ("target", "name"), [("gfx1100", "v_wmma_f32_16x16x16_f16"), ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4")]
)
def test_llvm_would_sink_them_if_they_were_not_held(target, name, monkeypatch):
    assert under_a_lane_mask(guarded_store(target, name)) == []
    monkeypatch.setattr("tilery.codegen.amd.hold", lambda *_: None)
    assert under_a_lane_mask(guarded_store(target, name))


def test_byte_permutes_pick_what_the_ir_says():
    """The emulator does not see LLVM's input, so the selectors are checked by running them here."""
    rng, table = np.random.default_rng(0), [(37 * at + 5) % 251 for at in range(16)]
    data, picks = rng.integers(0, 256, 16, np.uint8), [3, 2, 1, 0, 4, 5, 6, 7, 1, 9, 1, 8, 15, 0, 6, 11]

    def kernel(memory):
        view = tl.View(memory, tl.u8, (16,), (1,))
        tl.store(view, tl.lookup(tl.take(tl.load(view, tl.Layout.vectors((16,), 16)), 0, picks), table))

    def permute(high, low, selectors):
        both = (high << 32 | low).to_bytes(8, "little")
        return int.from_bytes(bytes(both[at] for at in selectors.to_bytes(4, "little")), "little")

    cases = {"@llvm.amdgcn.perm": permute, "and": int.__and__, "or": int.__or__, "lshr": int.__rshift__}
    text, values, words = codegen.to_llvm(tl.trace(kernel, named_target("gfx942"), {"memory": tl.pointer}, "k")), {}, []
    for result, operation, rest in re.findall(r"(%v\d+) = (?:call i32 )?([@.\w]+)(.*)", text):
        operands = [
            values.get(each) if each[0] == "%" else int(each) for each in re.findall(r"%v\d+|(?<=[, 2] )\d+\b", rest)
        ]
        if operation in cases:
            values[result] = cases[operation](*operands)
        elif operation == "insertelement":
            words.append(operands[-2])
        elif operation == "extractelement":
            values[result] = words[operands[-1]] if words else int(data.view("<u4")[operands[-1]])
    assert np.array(words[-4:], "<u4").view(np.uint8).tolist() == [table[each % 16] for each in data[picks]]


def test_a_near_load_that_reaches_too_far_is_found():
    def kernel(data):
        tl.load_near(tl.View(data, tl.u8, (1,), (1,)), tl.scalar(1 << 30, tl.u32), tl.lane_id().to(tl.u32) << 25)

    function = tl.trace(kernel, named_target("gfx942"), {"data": tl.pointer}, "far")
    with pytest.raises(tilery.Finding, match=r"lane 32 gives load_near offsets whose sum is 2\^31"):
        emulator.run(function, [np.zeros(8, np.uint8)])


@pytest.mark.parametrize(
    ("target", "machine", "shape"),
    [
        *[("gfx908", 0x30, (64, 64, 64)), ("gfx90a", 0x3F, (64, 64, 64)), ("gfx942", 0x4C, (1, 64, 4096))],
        *[("gfx950", 0x4F, (300, 300, 300)), ("gfx1100:wave64", 0x41, (64, 64, 64)), ("gfx1201", 0x4E, (64, 64, 64))],
    ],
)
def test_the_code_object_is_what_hip_loads(target, machine, shape, linker):
    from mock_hip import metadata

    kernel = compile_matmul(target, *shape, a="f16", b="mxfp4", bias=True, activation="gelu")
    elf, note, chip = ELFFile(io.BytesIO(kernel.binary)), metadata(kernel.binary), named_target(target)
    assert (elf["e_type"], elf["e_machine"], elf["e_flags"] & 0xFF, elf["e_entry"]) == (
        "ET_DYN",
        "EM_AMDGPU",
        machine,
        0,
    )
    assert tuple(kernel.binary[7:9]) == (64, 3)  # the HSA ABI, and version 5 of its code objects
    assert elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"] == len(kernel.binary)
    starts = [each["p_vaddr"] for each in elf.iter_segments("PT_LOAD")]
    assert starts == sorted(starts)
    assert list(elf.iter_segments("PT_NOTE"))
    assert not list(elf.iter_sections("SHT_RELA"))
    for table in (".dynsym", ".symtab"):
        symbols = {each.name: each for each in elf.get_section_by_name(table).iter_symbols() if each.name}
        assert all(each["st_shndx"] != "SHN_UNDEF" for each in symbols.values())
        entry, start = symbols["matmul"]["st_value"], symbols["matmul.kd"]["st_value"]
    (offset,) = elf.address_offsets(start)
    descriptor = np.frombuffer(kernel.binary, "<i4", 16, offset)
    assert (start % 64, entry % 256, start + int(descriptor[4])) == (0, 0, entry)
    assert tuple(descriptor[:2]) == (kernel.report.shared_memory, 0)
    assert bool(descriptor[14] >> 10 & 1) == (chip.wave == 32)
    assert (note[".symbol"], note["target"]) == ("matmul.kd", f"amdgcn-amd-amdhsa--{chip.processor}")
    assert (note[".wavefront_size"], note[".max_flat_workgroup_size"]) == (chip.wave, kernel.function.threads)
    kinds = ["global_buffer"] * 4 + ["global_buffer", "by_value"] * (kernel.schedule["split_k"] > 1)
    assert [each[".value_kind"] for each in note[".args"]] == kinds


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"waves_m": 2, "waves_n": 4, "tiles_m": 4, "tiles_n": 4, "tiles_k": 4, "stages": 2}, "98304 bytes .* 65536"),
        ({"waves_m": 4, "waves_n": 4, "tiles_m": 8, "tiles_n": 4}, r"registers \(128 for sums.* it has 128"),
        ({"waves_m": 8, "waves_n": 4}, "32 waves, and a workgroup has at most 16"),
        ({"tiles_m": 32}, "no side may pass 256"),
        ({"tiles_m": 3}, "power of two: 2 or 4, not 3"),
        ({"stages": 0}, "positive integer"),
        ({"stages": 99}, "at most 8"),
        ({"waves_m": "2"}, "positive integer"),
        ({"instruction": 5}, "mnemonic"),
        ({"instruction": "v_mfma_i32_16x16x32_i8"}, "these can: .*v_mfma_f32_32x32x8_f16"),
        ({"tile_m": 2}, "Did you mean 'tiles_m'"),
        ({"tiles_m": 2, "block_k": 64}, "unknown schedule field 'block_k'"),
        ({"block_k": 64}, "another kind of chip; one for gfx942 has any of instruction, waves_m"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_with_the_numbers(schedule, message):
    with pytest.raises(TileryError, match=message):
        compile_matmul("gfx942", a="f16", schedule=schedule)


def test_other_refusals():
    with pytest.raises(TileryError, match="workgroups, and one launch on gfx942 has at most"):
        compile_matmul("gfx942", 1 << 30, 1 << 30, 1, a="i8")
    with pytest.raises(TileryError, match="tiles_k must be at least 2"):
        compile_matmul("gfx942", a="f16", b="int4", schedule={"tiles_k": 1})
    with pytest.raises(TileryError, match="another kind of chip"):
        tilery.matmul(np.eye(2), np.eye(2), schedule=GpuSchedule(stages=2))
    with pytest.raises(TileryError, match="give one"):
        compile_matmul(
            "gfx942", instruction="v_mfma_f32_16x16x4_f32", schedule={"instruction": "v_mfma_f32_32x32x2_f32"}
        )
    with pytest.raises(TileryError, match="cannot multiply e4m3 by e4m3"):
        compile_matmul("gfx942", a="e4m3", instruction="v_mfma_f32_16x16x32_fp8_fp8")


def test_the_report_says_what_is_converted_or_slow():
    def report(target, *shape, **options):
        return str(compile_matmul(target, *shape or (64, 64, 64), **options).report)

    assert "B is widened from e4m3 to f16: exact" in report("gfx942", a="f16", b="e4m3")
    assert "B's block scales are applied to the sums of each 16 of K" in report("gfx1100", b="nvfp4")
    assert "A is rounded from f32 to tf32" in report("gfx942", precision="tf32")
    assert "B is read in pieces of less than 4 bytes" in report("gfx942", 64, 63, 64, a="f16")
    assert "has not run on a GPU" in report("gfx90a")
    crowded = {"tiles_m": 8, "tiles_n": 4, "tiles_k": 4, "waves_m": 2, "waves_n": 4}
    assert "Each lane spills" in report("gfx942", 256, 256, 256, a="nvfp4", b="nvfp4", schedule=crowded)
