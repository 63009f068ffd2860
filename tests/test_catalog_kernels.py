"""Every record compiles inside a kernel, and every illegal use is refused before LLVM sees it."""

import re
from dataclasses import replace
from itertools import product

import pytest

import tilery
from tilery import TileryError, catalog, codegen
from tilery import lang as tl
from tilery.catalog import TARGETS, named_target
from tilery.catalog.operands import tile_format
from tilery.codegen.tools import _ptxas
from tilery.lang.context import builder

RDNA_WAVE64 = ["gfx1100:wave64", "gfx1200:wave64", "gfx1201:wave64"]
GPUS = [name for name, target in TARGETS.items() if not target.is_cpu] + RDNA_WAVE64
WGMMA_WIDTHS = {8, 24, 256}


def view(pointer, format, shape):
    strides = [format.bytes]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * extent)
    return tl.View(pointer, format, shape, tuple(strides))


def by_lane(lanes, width):
    return tl.Layout.of((lanes, width), lane=[(lanes, 0, 1)], element=[(width, 1, 1)])


def recast(tile, format, layout):
    return tl.Tile(layout, [builder().value("bitcast", *tile.values, detail=format)])


def operand(record, name, pointer):
    fragment, layout = record.inputs[name], tl.operand_layout(record, name)
    if fragment.passing == "tile":
        return tl.tile_load(view(pointer, fragment.format, (16, 64 // fragment.format.bytes)))
    if fragment.passing == "descriptor":
        return tl.peek(pointer, tl.u64)
    # Whole registers are moved, which keeps these many kernels quick to compile.
    own = by_lane(record.lanes, fragment.registers)
    return recast(tl.load(view(pointer, tl.u32, own.shape), own), fragment.carrier[0], layout)


def keep(record, result, pointer):
    if record.unit == "tiles":
        return tl.tile_store(view(pointer, record.result.format, (16, 16)), result)
    own = by_lane(record.lanes, record.result.registers)
    return tl.store(view(pointer, tl.u32, own.shape), recast(result, tl.u32, own))


def run(record, data, **given):
    operands = {
        name: operand(record, name, data + 1024 * at) for at, name in enumerate(record.inputs) if name not in given
    }
    return tl.issue(record, **operands | given)


def trace(target, body, waves=1):
    return tl.trace(body, named_target(target), {"data": tl.pointer}, "kernel", waves=waves)


def kernel(target, *records):
    """Each instruction in turn, on operands that the one before has overwritten."""

    def body(data):
        for record in records:
            keep(record, run(record, data), data)

    return trace(target, body, 4 if records[0].unit == "warpgroup" else 1)


def assembly(function):
    return codegen.to_assembly(codegen.to_llvm(function), function.target)


def matrix_lines(text):
    return re.findall(r"^\s*((?:v_s?w?mfma|v_s?wmma|mma\.|wgmma\.mma|tdp).*)", text, re.MULTILINE)


def sample(target):
    """All records but wgmma's, of which every form comes at one of a few widths."""
    records = catalog.instructions(named_target(target))
    wide = [each for each in records if each.unit == "warpgroup" and each.n in WGMMA_WIDTHS]
    wide = [each for at, each in enumerate(wide) if each.n == 8 or at % 13 == 0]
    return [each for each in records if each.unit == "wave"], wide


@pytest.mark.parametrize("target", [name for name in GPUS if name.startswith("gfx")])
def test_each_amd_instruction_compiles_and_assembles_as_llvm_does(target):
    records = sample(target)[0]
    function = kernel(target, *records)
    lines = matrix_lines(assembly(function))
    assert [line.split()[0] for line in lines] == [each.name for each in records]
    code = codegen.to_object(codegen.to_llvm(function), function.target)
    for line, record in zip(lines, records, strict=True):
        data = tilery.assemble(line, target)
        assert data in code
        assert tilery.disassemble(data, target) == line
        used = tilery.explain(line, target).record
        assert (used.a.format, used.b.format) == (record.a.format, record.b.format)


@pytest.mark.parametrize("target", [name for name in GPUS if name.startswith("sm")])
def test_each_nvidia_instruction_compiles_through_ptxas(target):
    functions = []
    for records in filter(None, sample(target)):
        functions.append(kernel(target, *records))
        assert [line.split()[0] for line in matrix_lines(assembly(functions[-1]))] == [each.name for each in records]
    require_ptxas()
    for function in functions:
        assert codegen.to_binary(codegen.to_llvm(function), function.target).startswith(b"\x7fELF")


def require_ptxas():
    try:
        _ptxas()
    except TileryError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
def test_the_ptx_version_that_a_record_asks_for_is_enough(target):
    require_ptxas()
    groups = {}
    for record in (each for records in sample(target) for each in records if each.n == 8):
        groups.setdefault((record.intrinsic.ptx_version, record.unit), []).append(record)
    for records in groups.values():
        # One of each shape and pair of widths is enough: the walk above has the rest.
        kinds = {(x.m, x.k, x.a.format.bits, x.c.format, x.product, x.rounding, x.sparse): x for x in records}
        function = kernel(target, *kinds.values())
        assert codegen.to_binary(codegen.to_llvm(function), function.target).startswith(b"\x7fELF")


@pytest.mark.parametrize("target", ["sm_75", "sm_100"])
def test_llvm_knows_each_intrinsic_that_is_named_but_not_called(target):
    from llvmlite import binding

    names = {x.intrinsic.name for x in catalog.instructions(named_target(target)) if x.intrinsic.ptx} - {""}
    assert names
    for name in names:
        # LLVM objects to a wrong signature only if it knows the right one.
        module = f"declare void @{name}()\ndefine void @f() {{ call void @{name}() ret void }}"
        with pytest.raises(RuntimeError, match="incorrect return type"):
            binding.parse_assembly(module).verify()


def test_ptx_is_no_newer_than_its_instructions_need():
    assert ".version 8.0" in tilery.compile_matmul("sm_90", 64, 64, 64, a="f16").asm


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.is_cpu])
def test_each_cpu_instruction_compiles(target):
    for record in catalog.instructions(named_target(target)):
        # LLVM picks an FMA's operand order, and fuses vpmaddwd with its addition where it can.
        mnemonic = record.name.replace("231", r"\d+").replace("vpmaddwd", "(vpmaddwd|vpdpwssd)")
        assert re.search(mnemonic, assembly(kernel(target, record))), record


def test_amx_tiles_live_across_loops_and_branches_without_spilling():
    record = tilery.instruction("tdpbf16ps", "sapphirerapids")

    def body(data):
        total = tl.Variable(tl.tile_zero(tl.f32))
        for at in tl.range(tl.peek(data)):
            with tl.when(at != 3):
                total.value = run(record, data + at * 4096, c=total.value)
        keep(record, total.value, data)

    text = assembly(trace("sapphirerapids", body))
    lines = re.findall(r"^\s*((?:tdp|tile|ldtile).*)", text, re.MULTILINE)
    assert sorted(line.split()[0] for line in lines) == [
        "ldtilecfg", "tdpbf16ps", "tileloadd", "tileloadd", "tilerelease", "tilestored", "tilezero",
    ]  # fmt: skip
    code = codegen.to_object(codegen.to_llvm(trace("sapphirerapids", body)), named_target("sapphirerapids"))
    assert all(tilery.assemble(line, "sapphirerapids") in code for line in lines)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda tile, _: tile + tile,
        lambda tile, _: tile.to(tl.f32),
        lambda tile, data: tl.where(tl.peek(data) > 0, tile, tl.tile_zero(tl.f32)),
        lambda tile, _: tile.relayout(tl.Layout.vectors((4,), 4)),
        lambda tile, data: tl.poke(data, tile),
        lambda tile, data: tl.tile_store(view(data, tl.i32, (16, 16)), tile),
        lambda tile, data: tl.tile_store(view(data, tl.f32, (8, 16)), tile),
        lambda tile, data: tl.tile_store(view(data, tl.f32, (16, 16)).T, tile),
        lambda _, data: tl.tile_store(view(data, tl.f32, (16, 16)), tl.scalar(0, tile_format(tl.f32, (16, 16)))),
        lambda *_: tl.tile_zero(tl.f64),
    ],
)
def test_only_engine_operations_take_a_tile_register(misuse):
    with pytest.raises(TileryError):
        codegen.to_llvm(trace("graniterapids", lambda data: (misuse(tl.tile_zero(tl.f32), data), None)[1]))


def test_tile_registers_need_amx():
    with pytest.raises(TileryError, match="needs AMX"):
        codegen.to_llvm(trace("znver5", lambda data: tl.tile_store(view(data, tl.f32, (16, 16)), tl.tile_zero(tl.f32))))


@pytest.mark.parametrize(
    ("name", "target", "modifiers", "printed"),
    [
        ("v_mfma_f32_4x4x4_16b_f16", "gfx942", {"cbsz": 2, "abid": 3, "blgp": 5}, "cbsz:2 abid:3 blgp:5"),
        ("v_mfma_f64_16x16x4_f64", "gfx942", {"neg": [1, 0, 1]}, "neg:[1,0,1]"),
        ("v_smfmac_f32_16x16x32_f16", "gfx950", {"abid": 2}, "abid:2"),
        (
            "v_mfma_scale_f32_32x32x64_f8f6f4",
            "gfx950",
            {"op_sel": [0, 1], "op_sel_hi": [1, 1], "a": "e2m1", "b": "e3m2"},
            "op_sel:[0,1,0] op_sel_hi:[1,1,0] cbsz:4 blgp:3",
        ),
        ("v_wmma_f16_16x16x16_f16", "gfx1100", {"op_sel": 4}, "op_sel:[0,0,1]"),
        ("v_wmma_i32_16x16x16_iu8", "gfx1100", {"b": "i8", "clamp": 1}, "neg_lo:[0,1,0] clamp"),
        ("v_swmmac_f32_16x16x32_f16", "gfx1200:wave64", {"index_key": 3}, "index_key:3"),
        ("v_wmma_f32_16x16x16_f16", "gfx1200", {"neg_lo": 1}, "0x8000,"),
        ("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16", "sm_90", {"neg": 2, "trans_b": 1}, "1, 1, -1, 1;"),
    ],
)
def test_modifiers_reach_the_code(name, target, modifiers, printed):
    assert printed in assembly(kernel(target, tilery.instruction(name, target, **modifiers)))


@pytest.mark.parametrize(
    ("name", "target"), [("v_wmma_f32_16x16x16_f16", "gfx1100"), ("v_mfma_scale_f32_16x16x128_f8f6f4", "gfx950")]
)
def test_an_instruction_is_not_sunk_under_a_lane_mask(name, target):
    record = tilery.instruction(name, target)

    def body(data):
        result = run(record, data)
        with tl.when(tl.lane_id() < 5):
            keep(record, result, data)

    text = assembly(trace(target, body))
    assert text.index(name) < re.search(r"saveexec|v_cmpx", text).start()


def test_constant_zero_scales_still_scale():
    record = tilery.instruction("v_mfma_scale_f32_16x16x128_f8f6f4", "gfx950")

    def body(data):
        zero = tl.full(tl.operand_layout(record, "scale_a"), 0, tl.u32)
        keep(record, run(record, data, scale_a=zero, scale_b=zero), data)

    (line,) = matrix_lines(assembly(trace("gfx950", body)))
    assert tilery.explain(line, "gfx950").record.name == record.name


def test_f32_factors_mean_tf32_on_nvidia():
    record = tilery.instruction("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "sm_80", a="f32", b="f32")

    def body(data):
        a, b = (tl.load(view(data, tl.f32, each.layout.shape), each.layout) for each in (record.a, record.b))
        tl.store(view(data, tl.f32, (16, 8)), tl.mma(a, b, tl.accumulator(record, 16, 8), record))

    call = "declare {float, float, float, float} @llvm.nvvm.mma.m16n8k8.row.col.tf32(" + "i32, " * 6 + "float"
    assert call in codegen.to_llvm(trace("sm_80", body))
    assert record.name in assembly(trace("sm_80", body))


def test_every_record_is_refused_where_it_does_not_run():
    names = [*GPUS, "haswell", "sapphirerapids", "graniterapids", "neoverse-v2"]
    kinds = {(x.needs, x.lanes): (name, x) for name in names for x in catalog.instructions(named_target(name))}
    refused = 0
    for (home, record), name in product(kinds.values(), names):
        if record not in catalog.instructions(named_target(name)):
            with pytest.raises(TileryError, match=r"nearest on|look the instruction up|needs AMX"):
                codegen.to_llvm(replace(kernel(home, record), target=named_target(name), waves=1))
            refused += 1
    assert refused > 400


def zeros(format, width, lanes):
    return tl.full(by_lane(lanes, width), 0, format)


@pytest.mark.parametrize(
    ("target", "given", "message"),
    [
        ("gfx1100:wave64", {"c": (tl.f32, 8)}, "wrong fragment width for C .* f32x4, not f32x8"),
        ("gfx1100", {"c": (tl.f32, 4)}, "wrong fragment width for C .* f32x8, not f32x4"),
        ("gfx1200", {"c": (tl.f16, 8)}, "wrong accumulator type .* v_wmma_f16_16x16x16_f16"),
        ("gfx1200", {"a": (tl.bf16, 8), "b": (tl.bf16, 8)}, "wrong type for A .* v_wmma_f32_16x16x16_bf16"),
        ("gfx1200", {"a": (tl.f64, 8)}, "no instruction of gfx1200 takes these types"),
        ("gfx1200", {"index": (tl.u32, 1)}, "takes a tile for each of a, b, c"),
    ],
)
def test_wrong_operands_are_refused_with_what_would_work(target, given, message):
    record = tilery.instruction("v_wmma_f32_16x16x16_f16", target)
    with pytest.raises(TileryError, match=message):
        trace(target, lambda data: run(record, data, **{x: zeros(*type, record.lanes) for x, type in given.items()}))


def test_wave_size_modifiers_threads_and_shape_are_verified():
    narrow = tilery.instruction("v_wmma_f32_16x16x16_f16", "gfx1100")
    with pytest.raises(TileryError, match="laid out for wave32, but gfx1100:wave64 runs wave64"):
        codegen.to_llvm(replace(kernel("gfx1100", narrow), target=named_target("gfx1100:wave64")))
    with pytest.raises(TileryError, match="does not support the modifier 'clamp'"):
        kernel("gfx1100", replace(narrow, settings={"clamp": 1}))
    wide = kernel("sm_90", tilery.instruction("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16", "sm_90"))
    with pytest.raises(TileryError, match="waves=4"):
        codegen.to_llvm(replace(wide, waves=2))
    with pytest.raises(TileryError, match="from 1 to 32 waves"):
        codegen.to_llvm(replace(wide, waves=36))
    with pytest.raises(TileryError, match=r"\(32, 32, 16\) would work"):
        trace(
            "gfx1100", lambda data: tl.mma(zeros(tl.f16, 8, 32), zeros(tl.f16, 8, 32).T, zeros(tl.f32, 32, 32), narrow)
        )


@pytest.mark.parametrize("target", GPUS)
def test_a_matmul_of_any_types_compiles_or_is_refused(target):
    compiled = set()
    for a, b in (
        *((each, each) for each in ("f64", "f32", "bf16", "f16", "i8", "e4m3")),
        ("f16", "bf16"),
        ("u8", "i8"),
    ):
        try:
            matmul = tilery.compile_matmul(target, 64, 64, 64, a=a, b=b)
        except TileryError:
            continue
        assert matmul.engine.instruction.is_plain or matmul.engine.instruction.unit == "warpgroup"
        assert matmul.engine.instruction.name in matmul.asm
        compiled.add(a)
    assert compiled >= {"f16", "i8"}
