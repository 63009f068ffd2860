"""The catalog against vendors' own tables, which it was not generated from."""

import gzip
import json

import pytest

import tilery
from tilery import TileryError

FILES = {
    "amd-cdna1": "gfx908",
    "amd-cdna2": "gfx90a",
    "amd-cdna3": "gfx942",
    "amd-cdna4": "gfx950",
    "amd-rdna3": "gfx1100",
    "amd-rdna4": "gfx1200",
    "nvidia-sm70": "sm_75",
    "nvidia-sm75": "sm_75",
    "nvidia-sm80": "sm_80",
    "nvidia-sm89": "sm_89",
    "nvidia-sm90": "sm_90",
    "nvidia-sm120": "sm_120",
    "intel-amx": "graniterapids",
}
TYPES = {"xf32": "tf32", "iu8": "u8", "iu4": "u4", "idx2": "u4", "ue8m0": "e8m0", "s32": "i32", "s8": "i8", "s4": "i4"}
ODDITIES = ("m8n8k4.row.col.f32.bf16", "m16n8k16.row.col.kind::f8f6f4")


def load(reference, file):
    return json.loads(gzip.decompress((reference / "layouts" / f"{file}.json.gz").read_bytes()))


@pytest.mark.parametrize("file", FILES)
def test_every_layout_and_variant_matches_cell_for_cell(reference, file):
    data = load(reference, file)
    compared = set()

    def compare(record, operand, layout, registers):
        # Most records share their layouts, and wgmma's are large.
        key = (record.operands[operand][1:], record.operands[operand].format.bits, repr(record.settings), layout)
        if key not in compared:
            compared.add(key)
            table = data["layouts"][layout]
            assert record.operands[operand].span == max(table["span"])
            assert record.cells(operand) == sorted(tuple(cell) for cell in table["cells"] if cell[1] < registers)

    for entry in data["instructions"]:
        target = FILES[file] + (f":wave{entry['lanes']}" if "rdna" in file else "")
        fixed = entry.get("modifiers", {})
        record = tilery.instruction(entry["name"], target, **fixed)
        for fact in ("name", "m", "n", "k", "blocks", "lanes", "sparse"):
            assert getattr(record, fact) == entry[fact], (entry["name"], fact)
        if file.startswith("amd"):
            assert (record.encoding.opcode, record.cycles) == (entry["opcode"], entry["cycles"]), entry["name"]
        assert set(record.operands) == {"C", *entry["operands"]}
        for operand, facts in entry["operands"].items():
            own = record.operands[operand]
            assert (own.format.name, own.registers) == (TYPES.get(facts["type"], facts["type"]), facts["regs"])
            if facts["layout"]:
                compare(record, operand, facts["layout"], facts["regs"])
        for variant in entry.get("variants", ()):
            modified = tilery.instruction(entry["name"], target, **fixed, **variant["modifiers"])
            compare(modified, variant["operand"], variant["layout"], entry["operands"][variant["operand"]]["regs"])
    assert {key[-1] for key in compared} == set(data["layouts"])


@pytest.mark.parametrize("file", [name for name in FILES if name.startswith("amd")])
def test_amd_targets_have_nothing_more(reference, file):
    names = {entry["name"] for entry in load(reference, file)["instructions"]}
    assert sorted(each.name for each in tilery.instructions(FILES[file])) == sorted(names)


@pytest.mark.parametrize("column", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120a"])
def test_nvidia_targets_take_what_ptxas_takes(reference, column):
    rows = list(map(json.loads, (reference / "ptx-mma.jsonl").read_text().splitlines()))
    tried = {row["ptx"] for row in rows}
    expected = {
        row["ptx"]: row
        for row in rows
        if column in row["accepted"]
        and (not row["sparse"] or "kind::" in row["ptx"])
        and not any(oddity in row["ptx"] for oddity in ODDITIES)
    }
    records = {each.name: each for each in tilery.instructions(column) if each.name in tried}
    assert set(records) == set(expected)
    for name, record in records.items():
        counts = {side: record.operands[side.upper()].registers for side in "dabc"}
        assert counts == {side: expected[name]["regs"][side] * (1 + ("f64" in name)) for side in "dabc"}


def test_what_ptxas_rejects_is_refused_with_an_alternative(reference):
    rows = map(json.loads, (reference / "ptx-mma.jsonl").read_text().splitlines())
    for row in rows:
        for column in {"sm_80", "sm_120a"} - set(row["accepted"]):
            with pytest.raises(TileryError, match=r"nearest on sm_\d+ is mma\."):
                tilery.instruction(row["ptx"], column)
