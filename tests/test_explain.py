"""Looking instructions up, and what `explain` says and draws."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import tilery
from tilery import TileryError, cli, explain
from tilery.catalog import TARGETS, named_target
from tilery.catalog import instructions as records
from tilery.catalog.formulas import axis_names, formulas

F8F6F4 = "v_mfma_scale_f32_16x16x128_f8f6f4"
SCALED = f"{F8F6F4} v[0:3], v[8:11], v[16:23], 0, v4, v5 op_sel_hi:[1,0,0] cbsz:4"
NVFP4 = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
SVG = "{http://www.w3.org/2000/svg}"


@pytest.mark.parametrize(
    ("name", "target", "mnemonic", "a"),
    [
        ("MFMA_F32_16x16x4_F32", "gfx942", "v_mfma_f32_16x16x4_f32", "f32"),
        ("MFMA_F32_16x16x4_F32", "gfx908", "v_mfma_f32_16x16x4f32", "f32"),
        ("MFMA_F32_32x32x4_BF16", "gfx90a", "v_mfma_f32_32x32x4bf16", "bf16"),
        ("MFMA_F32_16x16x32_F8E5M2FNUZ_F8E4M3FNUZ", "gfx942", "v_mfma_f32_16x16x32_bf8_fp8", "e5m2fnuz"),
        ("WMMAR3_I32_16x16x16_I8", "gfx1100", "v_wmma_i32_16x16x16_iu8", "i8"),
        ("WMMAR4_F32_16x16x16_F8E4M3FN", "gfx1201", "v_wmma_f32_16x16x16_fp8_fp8", "e4m3"),
        ("llvm.amdgcn.mfma.f32.32x32x8bf16.1k", "mi300x", "v_mfma_f32_32x32x8_bf16", "bf16"),
        ("@llvm.amdgcn.mfma.scale.f32.16x16x128.f8f6f4.v8i32.v8i32", "gfx950", F8F6F4, "e4m3"),
        ("llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v16f16", "gfx1101", "v_wmma_f32_16x16x16_f16", "f16"),
        ("llvm.nvvm.mma.m16n8k4.row.col.tf32", "a100", "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32", "tf32"),
        ("llvm.x86.tdpbusd", "sapphirerapids", "tdpbusd", "u8"),
        (NVFP4.upper(), "SM_120A", NVFP4, "e2m1"),
    ],
)
def test_other_names_find_an_instruction(name, target, mnemonic, a):
    record = tilery.instruction(name, target)
    assert (record.name, record.a.format.name) == (mnemonic, a)


def test_types_and_their_modifiers_pick_the_same_record():
    by_code = tilery.instruction(F8F6F4, "gfx950", cbsz=np.int64(4), blgp=2)
    by_type = tilery.instruction(F8F6F4, "gfx950", a="float4_e2m1fn", b="e2m3")
    assert (by_code.a, by_code.b) == (by_type.a, by_type.b)
    assert (by_type.setting("cbsz"), by_type.setting("blgp")) == (4, 2)
    assert tilery.instruction("v_wmma_i32_16x16x16_iu8", "gfx1200", a=np.int8).setting("neg_lo") == 1


@pytest.mark.parametrize(
    ("name", "target", "options", "message"),
    [
        (
            "v_mfma_f32_16x16x16_f16",
            "gfx1100",
            {},
            "on gfx942, gfx950; the nearest on gfx1100 is v_wmma_f32_16x16x16_f16",
        ),
        ("v_mfma_f32_16x16x16_f16", "gfx90a", {}, "nearest on gfx90a is v_mfma_f32_16x16x16f16"),
        ("v_mfma_f32_16x16x16_f61", "gfx942", {}, "nearest on gfx942 is v_mfma_f32_16x16x16_f16"),
        ("tdpfp16ps", "sapphirerapids", {}, "on graniterapids; the nearest on sapphirerapids is tdpbf16ps"),
        ("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "sm_75", {}, "which is on sm_80"),
        ("mma.sync.aligned.m16n8k8.row.col.f32.f32.f32.f32", "sm_80", {}, "means tf32"),
        ("v_mfma_f32_16x16x32_fp8_fp8", "gfx942", {"a": "e4m3"}, "multiplies e4m3fnuz by e4m3fnuz"),
        ("v_mfma_f32_16x16x16_f16", "gfx942", {"a": "bf16", "b": "bf16"}, "v_mfma_f32_16x16x16_bf16 does"),
        ("v_mfma_f32_16x16x16_f16", "gfx942", {"cbsz": 1}, "does not support the modifier 'cbsz'"),
        ("v_mfma_f32_4x4x1f32", "gfx908", {"abid": 2}, "needs cbsz:2"),
        (F8F6F4, "gfx950", {"cbsz": 5}, "takes 0 to 4"),
        (F8F6F4, "gfx950", {"cbsz": 0, "a": "e2m1"}, "takes 4"),
        (F8F6F4, "gfx950", {"cbsz": "4"}, "small integer"),
        (F8F6F4, "gfx950", {"op_sel": [2]}, "three bits"),
        ("tileloadd", "graniterapids", {}, "only moves data"),
        (None, "gfx950", {}, "is a string"),
        ("x" * 201, "gfx950", {}, "at most 200"),
    ],
)
def test_a_refusal_says_what_would_work(name, target, options, message):
    with pytest.raises(TileryError, match=message):
        tilery.instruction(name, target, **options)


@pytest.mark.parametrize(
    ("text", "target", "words"),
    [
        (SCALED, "gfx950", "A is e2m1 (fp4); its scale is byte 2 of v4"),
        (SCALED, "gfx950", "B is e4m3 (fp8); its scale is byte 0 of v5"),
        (SCALED, "gfx950", "8192 operations per CU per cycle"),
        ("v_mfma_ld_scale_b32 s1, v2 op_sel:[0,1]", "gfx950", "B's scale is byte 3 of v2"),
        ("v_mfma_f32_4x4x1f32 cbsz:2 abid:3", "gfx90a", "each group of 4 blocks takes A from its block 3"),
        ("v_mfma_f32_16x16x4_f32 blgp=5", "gfx942", "every 16 lanes take B from lanes 16-31"),
        ("v_mfma_f64_16x16x4_f64 neg:[0, 1, 0]", "gfx942", "B is negated"),
        ("v_smfmac_f32_16x16x32_f16 v[0:3], v[4:5], v[8:11], v7 abid:2", "gfx942", "bits 23:16 of v7"),
        ("v_smfmac_f32_16x16x32_f16 cbsz:1 abid:2", "gfx942", "bits 7:0 of index"),
        (
            "v_wmma_i32_16x16x16_iu8 neg_lo:[0,1,0] clamp",
            "gfx1100",
            "B is i8, signed\n- a sum that overflows saturates",
        ),
        ("v_wmma_f16_16x16x16_f16 op_sel:[0,0,1]", "gfx1100", "D is in the high half"),
        (NVFP4 + " {%f1, %f2}, {%r1};", "sm_120", "its scale is bytes 0 to 3 of scale_A"),
        ("tileloadd (%rax,%rcx,4), %tmm2", "graniterapids", "rows: [rax + 4*rcx]"),
    ],
)
def test_modifiers_are_put_in_words(text, target, words):
    assert words in str(explain(text, target))


def listed(places):
    return [repr(place) for place in places]


def test_elements_and_registers_both_ways():
    scaled = explain(SCALED, "gfx950")
    assert listed(scaled.where("A", 3, 41)) == ["A[3][41] = v9{19}.[7:4]"]
    assert listed(scaled.where("scale_a", 3, 41)) == ["scale_A[3][32..63] = v4{19}.[23:16]"]
    assert listed(scaled.held("D", 17, 2)) == ["D[6][1] = v2{17}"]
    six_bits = explain(F8F6F4, "gfx950", a="e2m3")
    assert listed(six_bits.where("A", 0, 5)) == ["A[0][5] = r[0:1]{0}.[35:30]"]
    assert six_bits.where("A", 0, 5)[0] in six_bits.held("A", 0, 1)
    with pytest.raises(TileryError, match="nothing at row 16; choose 0 to 15"):
        scaled.where("A", 16, 0)


def test_signs_follow_the_halves_of_registers():
    signed = explain("v_wmma_f32_16x16x16_f16 neg_lo:[1,0,1] neg_hi:[0,1,1]", "gfx1200")
    elements = [place.element for name in "ABC" for place in signed.held(name, 0, 0)]
    assert elements == ["-A[0][0]", "A[0][1]", "B[0][0]", "-B[1][0]", "-|C[0][0]|"]


def test_the_inputs_of_one_output_follow_a_broadcast():
    inputs = explain("v_mfma_f32_4x4x1f32", "gfx90a", cbsz=2, abid=1, blgp=3).inputs(2, 3, 7)
    assert {name: places[0].location for name, places in inputs.items()} == {
        "D": "r2{31}", "A": "r0{22}", "B": "r0{47}", "C": "r2{31}",
    }  # fmt: skip
    assert [len(places) for places in explain(SCALED, "gfx950").inputs(0, 0).values()] == [1, 128, 128, 1, 4, 4]


def test_a_selector_narrows_the_lanes_that_supply_a_scale():
    assert [place.cell.lane for place in explain(NVFP4, "sm_120").where("scale_A", 9, 0)] == [5, 7]
    assert [place.cell.lane for place in explain(NVFP4, "sm_120", thread_id_a=1).where("scale_A", 9, 0)] == [7]


def test_each_formula_agrees_with_its_layout():
    targets = [*TARGETS.values(), named_target("gfx1100:wave64"), named_target("gfx1200:wave64")]
    examples = {
        (fragment.layout, fragment.pitch, name): record
        for target in targets
        for record in records(target)
        for name, fragment in record.operands.items()
        if fragment.registers and name != "C" and record.n <= 32
    }
    for (layout, pitch, name), record in examples.items():
        points = np.array(layout.offsets("lane"))[:, None] + np.array(layout.offsets("element"))
        lane, element = np.indices(points.shape[:2])
        place = {"lane": lane, "bit": element * pitch}
        coordinates = dict(zip(axis_names(record, name), np.moveaxis(points, 2, 0), strict=True))
        there, back = formulas(record, name)
        assert all(np.all(eval(text, dict(place)) == coordinates[axis]) for axis, text in back.items()), record
        found = {axis: eval(text, {**coordinates, "copy": 0}) for axis, text in there.items()}
        assert np.all(points[found["lane"], found["bit"] // pitch] == points), record


@pytest.mark.parametrize(
    ("name", "target", "boxes", "label"),
    [
        ("v_mfma_f32_16x16x4_f32", "gfx942", 64 + 64 + 256, "63:3"),
        (f"{F8F6F4} cbsz:2", "gfx950", 16 * 8 + 32 * 16 + 64 + 64 + 256, "63:3-5"),
        ("v_wmma_f32_16x16x16_f16", "gfx1100", 128 + 128 + 256, "15+:7"),
        ("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16", "sm_90", 64 * 8 + 64 * 32, "127:15"),
        ("tdpbssd", "graniterapids", 3 * 256, "15:15"),
    ],
)
def test_the_lane_map_has_a_box_for_each_register(name, target, boxes, label):
    picture = ElementTree.fromstring(explain(name, target).record._repr_svg_())
    assert len(list(picture.iter(f"{SVG}rect"))) == 1 + boxes
    assert label in [text.text for text in picture.iter(f"{SVG}text")]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilery", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("target", ["host", "neoverse-v2", "graniterapids", "gfx950", "gfx1200:wave64", "sm_120"])
def test_every_listed_instruction_can_be_explained(command, target):
    rows = json.loads(command("instructions", "--target", target, "--json")[1])
    table = command("instructions", "--target", target)[1]
    for row in rows:
        assert row["name"] in table
        assert f"M={row['m']} N={row['n']} K={row['k']}" in str(explain(row["name"], target))


def test_targets_list_their_limits(command):
    assert "waves of 32 or 64" in command("instructions", "--target", "gfx1100")[1]
    hopper = next(row for row in json.loads(command("targets", "--json")[1]) if row["name"] == "sm_90")
    assert (hopper["shared_memory_bytes"], hopper["workgroup_threads"]) == (227 * 1024, 1024)


def test_the_command_prints_json_tables_and_a_picture(command, tmp_path):
    _, printed, _ = command("explain", SCALED, "--target", "gfx950", "--json", "--svg", tmp_path / "map.svg")
    facts = json.loads(printed)
    assert (facts["opcode"], facts["operands"]["A"]["registers"], facts["cycles"]) == (45, 4, 32)
    assert facts["operands"]["scale_A"]["cells"][17] == [17, 0, 16, 8, 1, 32, 0]
    assert ElementTree.parse(tmp_path / "map.svg").getroot().tag == f"{SVG}svg"

    def rows(*options):
        printed = command("explain", "v_mfma_f32_16x16x4_f32", "--target", "gfx942", *options)[1]
        return [line.split() for line in printed.splitlines()]

    assert rows("--matrix", "A")[2] == ["1", "r0{1}", "r0{17}", "r0{33}", "r0{49}"]
    assert rows("--registers", "D")[18] == ["17", "D[4][1]", "D[5][1]", "D[6][1]", "D[7][1]"]
    assert rows("--element", "B,1,2", "--lane", "B,18") == [["B[1][2]", "=", "r0{18}"], [], ["B[1][2]", "=", "r0{18}"]]
    assert len(rows("--inputs", "3,5")) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["\x1b[2J<b>"], r"'\x1b[2j<b>'"),
        ([F8F6F4, "--element", "A,1"], "--element takes"),
        ([F8F6F4, "--matrix", "E"], "Choose from: A, B, C"),
        ([F8F6F4, "--svg", "/"], "cannot write"),
        ([SCALED, "--a", "e2m1"], "no further types"),
        (["v_accvgpr_read_b32", "--matrix", "A"], "no layout"),
        ([""], "one name or one line"),
    ],
)
def test_the_command_refuses_with_status_2(command, arguments, message):
    status, printed, error = command("explain", *arguments, "--target", "gfx950")
    assert (status, printed) == (2, "")
    assert message in error


def test_the_catalog_is_loaded_only_when_used_and_loads_nothing_heavy():
    program = """
import sys, tilery
assert not any(name.startswith("tilery.catalog") for name in sys.modules)
from tilery import cli
sys.argv = ["tilery", "explain", "v_mfma_f32_16x16x4_f32", "--target", "gfx942"]
try:
    cli.main()
finally:
    assert not {"numpy", "llvmlite", "typer", "tilery.catalog.wgmma"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("written", ["cbsz:2 abid:1", "CBSZ : 0x2, abid=1", "abid:1 cbsz:2 /* why */"])
def test_modifiers_after_a_name(written):
    assert tilery.explain(f"v_mfma_f32_4x4x4f16 {written}", "gfx942").record.settings == {"cbsz": 2, "abid": 1}
    with pytest.raises(TileryError, match="cbsz is given twice"):
        tilery.explain(f"v_mfma_f32_4x4x4f16 cbsz:1 {written}", "gfx942")


def test_ptx_as_llvm_prints_it():
    name = "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64"
    found = tilery.explain(f"\t{name}\n\t\t{{%rd1, %rd2}},\n\t\t{{%rd3}},\n\t\t{{%rd4}},\n\t\t{{%rd1, %rd2}};", "sm_80")
    assert [place.element for place in found.held("A", np.int64(5))] == ["A[1][1]"]
