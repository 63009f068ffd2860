"""The assembler and disassembler, against llvm-mc's recorded answers and on input as people really give it."""

import json
import re
import subprocess
import sys

import pytest

from tilery import TileryError, assemble, disassemble

MFMA = "v_mfma_f32_32x32x8_f16 v[0:15], v[40:41], v[56:57], v[72:87]"
MFMA_BYTES = bytes.fromhex("0000ccd328712205")
SCALED = "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[8:11], v[16:23], 0, v4, v5 op_sel_hi:[1,0,0] cbsz:4"
LACKED = ("tcmm", "tdpbf8", "tdpbhf8", "tdphbf8", "tdphf8", "tmmul", "tileloaddrs", "tilemovrow", "tcvt")

# What the message must say, for each fault that the reference's lines were built to contain.
CAUSES = {
    "wrong_register_count": "wrong register count",
    "wrong_register_count_for_format": "wrong register count.* for the format",
    "wrong_wave_size": r"in wave\d\d \(this count is for",
    "sgpr_operand": "not an SGPR",
    "constant_operand": "not an inline constant",
    "literal_operand": "literal",
    "partial_overlap": "partly overlaps",
    "dest_overlaps_input": "D overlaps A",
    "register_file": "not an? [AV]GPR|same register file|must be a tile register",
    "modifier_range": "is out of range",
    "modifier_not_supported": "does not support the modifier|neg_lo is out of range",
    "modifier_order": "out of order",
    "register_out_of_range": "register out of range",
    "misaligned_tuple": "misaligned",
    "wrong_target": "does not have|wrong register count",  # one old name means another instruction on gfx942
    "scale_not_vgpr": "scale_[AB] must be a VGPR",
    "constant_bus": "constant bus|scale_A must be a VGPR",
    "operand_count": "wrong operand count",
    "tiles_not_distinct": "distinct",
    "addressing": "address",
}


def rows(reference, name):
    for row in map(json.loads, (reference / "encodings" / f"{name}.jsonl").read_text().splitlines()):
        yield row, "graniterapids" if row["target"] == "x86_64" else f"{row['target']}:wave{row['wave']}"


@pytest.mark.parametrize("name", ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200", "amx"])
def test_accepted_lines_assemble_and_round_trip(reference, name):
    for row, target in rows(reference, name):
        data = bytes.fromhex(row["bytes"])
        if row["asm"].startswith(LACKED):
            with pytest.raises(TileryError, match="which graniterapids lacks"):
                assemble(row["asm"], target)
            with pytest.raises(TileryError, match="not one of"):
                disassemble(data, target)
            continue
        assert assemble(row["asm"], target) == data, row
        text = disassemble(data, target)
        assert assemble(text, target) == data, row
        assert row.get("disasm", row["asm"]) in (text, None)  # None where LLVM cannot read its own bytes


@pytest.mark.parametrize("name", ["rejected", "unchecked"])
def test_faulty_lines_are_refused_with_their_cause(reference, name):
    for row, target in rows(reference, name):
        with pytest.raises(TileryError, match=CAUSES[row["reason"]]) as caught:
            assemble(row["asm"], target)
        assert "^" in str(caught.value).splitlines()[-1]
        if "bytes" in row:
            with pytest.raises(TileryError, match=CAUSES[row["reason"]] + "|bits are set"):
                disassemble(bytes.fromhex(row["bytes"]), target)


@pytest.mark.parametrize(
    ("line", "target", "culprit"),
    [
        (MFMA.replace("56:57", "57:58"), "gfx942", "v[57:58]"),
        (MFMA + " blgp:1", "gfx942", "blgp:1"),
        (SCALED.replace("v5", "s5"), "gfx950", "s5"),
        (SCALED.replace("cbsz:4", "cbsz:2"), "gfx950", "v[8:11]"),
        ("v_mfma_ld_scale_b32 s1, s2", "gfx950", "s2"),
        ("v_mfma_f32_4x4x1f32 a[0:3], v0, v1, a[0:3] cbsz:1 abid:3", "gfx908", "abid:3"),
        ("tdpbssd tmm1, tmm2, tmm9", "sapphirerapids", "tmm9"),
        ("tdpfp16ps tmm1, tmm2, tmm3", "sapphirerapids", "tdpfp16ps"),
    ],
)
def test_an_error_points_at_its_operand(line, target, culprit):
    with pytest.raises(TileryError) as caught:
        assemble(line, target)
    *_, shown, carets = str(caught.value).splitlines()
    assert shown[carets.index("^") : len(carets)] == culprit


@pytest.mark.parametrize(
    "text",
    [
        MFMA.upper(),
        f"\ufeff\r\n\t.text\r\n; a comment\r\nloop: {MFMA} // é\r\n\r\n",
        MFMA.replace(", ", " ,\t").replace(":", " : "),
        f"\t{MFMA} ; encoding: [0x00,0x00,0xcc,0xd3,0x28,0x71,0x22,0x05]",
        MFMA.replace("8_f16", "8f16") + " cbsz:0",
        MFMA.replace("40:41", "050:0x29"),
        f'\t.amdgcn_target "amdgcn-amd-amdhsa--gfx942"\n.file "/*"\n.globl k\n.p2align 8\nk: 1:{MFMA}\n.size k, 8',
        f"/* one\n   two; */ {MFMA.replace(',', ' /* é */,')} ; not /* another",
        f"k.o:\tfile format elf64-amdgpu\n\n0000000000000000 <k>:\n\t{MFMA}// 000000000000: D3CC0000 05227128",
    ],
)
def test_other_spellings_give_the_same_bytes(text):
    assert assemble(text, "MI300X") == MFMA_BYTES


@pytest.mark.parametrize(("text", "same"), [("0x3f800000", "1.0"), ("0.0", "0"), ("0xffffffff", "-1"), ("5e-1", "0.5")])
def test_a_constant_is_inline_by_its_bits(text, same):
    line = MFMA.removesuffix("v[72:87]")
    assert disassemble(assemble(line + text, "gfx942"), "gfx942") == line + same


@pytest.mark.parametrize(
    ("att", "intel"),
    [
        ("tdpbf16ps %tmm2, %tmm1, %tmm0", "tdpbf16ps tmm0, tmm1, tmm2"),
        ("tilestored %tmm3, -8(%r9,%rcx,4)", "tilestored [r9 + 4*rcx - 8], tmm3"),
        ("tileloadd 64(,%r12,2), %tmm1", "tileloadd tmm1, [2*r12 + 64]"),
        ("ldtilecfg (%eax)", "ldtilecfg [eax]"),
        ("tileloadd 0x40,%tmm1", "tileloadd tmm1, [64]"),
        ("ldtilecfg ds:0x1000", "ldtilecfg [4096]"),
        ("tileloadd (%rax,%riz,1),%tmm1", "tileloadd tmm1, [rax]"),
        ("sttilecfg [rip+0xfffffffffffffff8] ; the tiles' shapes", "sttilecfg [rip - 8]"),
        ("LDTILECFG ZMMWORD PTR [RCX*8+RSP+0x10]", "ldtilecfg [rsp + 8*rcx + 16]"),
    ],
)
def test_amx_in_other_syntaxes(att, intel):
    assert disassemble(assemble(att, "graniterapids"), "graniterapids") == intel


@pytest.mark.parametrize(
    "text",
    [
        "0000ccd328712205",
        "00 00 CC D3\r\n28 71 22 05\r\n",
        "\ufeff# bytes\n[0x0,0x00,0xcc,0xd3,0x28,0x71,0x22,0x05]",
        f"\t.text\n\t{MFMA} ; encoding: [0x00,0x00,0xcc,0xd3,0x28,0x71,0x22,0x05]",
        "D3CC0000 05227128",
        "00: 00 00 cc d3  28 71 22 05\n; v_accvgpr_mov_b32 a1, a2 ; encoding: [0x02,0xa5,0x02,0x7e]",
        "k.o:\tfile format elf64-amdgpu\n\nDisassembly of section .text:\n\n0000000000000000 <k>:\n"
        f"\t{MFMA}// 000000000000: D3CC0000 05227128\n",
    ],
)
def test_hexadecimal_as_tools_print_it(text):
    assert disassemble(text, "gfx942") == MFMA


@pytest.mark.parametrize(
    "dump",
    [
        "   0:\tc4 a2 7b 4b a4 91 60 \ttileloadd -0x186a0(%rcx,%r10,4),%tmm4\n   7:\t79 fe ff \n",
        "       0: c4 a2 7b 4b a4 91 60 79 fe ff\ttileloadd\ttmm4, [rcx + 4*r10 - 100000]",
        "<k>:\n\tc4 a2 7b 4b a4 91 60 79 fe ff \ttileloadd tmm4,[rcx+r10*4-0x186a0]        # <k+0x58>",
    ],
)
def test_an_x86_dump_serves_both_ways(dump):
    dump = f"\nk.o:     file format elf64-x86-64\n\nDisassembly of section .text:\n\n{dump}"
    assert disassemble(dump, "graniterapids") == "tileloadd tmm4, [rcx + 4*r10 - 100000]"
    assert assemble(dump, "graniterapids").hex() == "c4a27b4ba4916079feff"


@pytest.mark.parametrize(
    ("call", "given", "target", "message"),
    [
        (assemble, "; nothing", "gfx942", "no instruction"),
        (assemble, MFMA.encode(), "gfx942", "takes a string"),
        (assemble, f"{MFMA}\ns_nop 0", "gfx942", "line 2: unknown instruction 's_nop'"),
        (assemble, MFMA.replace(" ", "\xa0"), "gfx942", r"U\+00A0"),
        (assemble, MFMA + " " * 500 + "x", "gfx942", "at most 400"),
        (assemble, MFMA.replace("],", "]", 1), "gfx942", "separated by commas"),
        pytest.param(assemble, "\n" * 5_000_000, "gfx942", "4 MiB", id="huge"),
        (assemble, f"/*\n*/\n.rept 2\n{MFMA}", "gfx942", "line 3: .*directive '.rept 2'"),
        (assemble, f"{MFMA}\n/* open\n{MFMA}", "gfx942", r"line 2: .* has no \*/"),
        (assemble, MFMA.replace("40:", "4 0:"), "gfx942", "must be a register"),
        (assemble, "tilezero %tmm0; tilezero %tmm1", "graniterapids", "line of its own"),
        (assemble, ".intel_syntax noprefix; tilezero tmm0\ntilerelease", "graniterapids", "line of its own"),
        (assemble, ".intel_syntax\ntdpbssd %tmm0, %tmm1, %tmm2", "graniterapids", "line 2: a % means"),
        (assemble, "tdpbssd tmm0, tmm1, %tmm2", "graniterapids", "before every register"),
        (assemble, ".att_syntax noprefix\ntdpbssd tmm0, tmm1, tmm2", "graniterapids", "directive"),
        (assemble, MFMA, "sm_90", "NVIDIA does not publish"),
        (assemble, "tilerelease", "znver5", "lacks AMX"),
        (disassemble, 7, "gfx942", "takes bytes"),
        (disassemble, b"", "gfx942", "no bytes"),
        (disassemble, MFMA_BYTES + MFMA_BYTES[:6], "gfx942", "at byte 8.*cut short"),
        (disassemble, MFMA_BYTES, "gfx1100", "not one of gfx1100's"),
        (disassemble, "00 0g", "gfx942", "line 1: '0g' is not bytes"),
        (disassemble, bytes.fromhex("c4e27b4b00"), "graniterapids", "not its form"),
    ],
)
def test_bad_input_is_refused(call, given, target, message):
    with pytest.raises(TileryError, match=message):
        call(given, target)


def command(*arguments, given=b""):
    done = subprocess.run([sys.executable, "-m", "tilery", *map(str, arguments)], input=given, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_the_commands_pipe_into_each_other(tmp_path):
    source = f"{MFMA}\n{SCALED}\nv_accvgpr_mov_b32 a1, a2\n"
    (tmp_path / "k.s").write_text(source, encoding="utf-8-sig", newline="\r\n")
    _, printed, _ = command("asm", "--target", "gfx950", tmp_path / "k.s")
    assert printed.splitlines()[0] == MFMA_BYTES.hex(" ")
    assert command("disasm", "--target", "gfx950", given=printed.encode()) == (0, source, "")
    command("asm", "--target", "gfx950", "-o", tmp_path / "k.bin", given=source.encode())
    assert command("disasm", "--target", "gfx950", "--binary", tmp_path / "k.bin") == (0, source, "")


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        (["asm"], MFMA.encode("utf-16"), "save it as UTF-8"),
        (["asm"], b"v_mfma\x1b[2J", r"U\+001B"),
        (["asm", "absent.s"], b"", "cannot read 'absent.s'"),
        (["disasm"], MFMA_BYTES, "pass --binary"),
    ],
)
def test_a_refusal_exits_2(arguments, given, message):
    status, printed, error = command(*arguments, "--target", "gfx942", given=given)
    assert (status, printed) == (2, "")
    assert re.match(f"tilery: .*{message}", error)
    assert "\x1b" not in error
