"""MFMA and SMFMAC, the matrix instructions of AMD's CDNA GPUs."""

from collections.abc import Iterator
from functools import cache
from itertools import product

from tilery.catalog import modifiers
from tilery.catalog.amd import CALCULATOR, factor, indices, llvm_type, spelled
from tilery.catalog.operands import Fragment, exchanged, fragment
from tilery.catalog.records import Encoding, Instruction, Intrinsic, Modifier, Support
from tilery.formats import (
    Format,
    bf16,
    e2m1,
    e2m3,
    e3m2,
    e4m3,
    e4m3fnuz,
    e5m2,
    e5m2fnuz,
    e8m0,
    f16,
    f32,
    f64,
    i8,
    i32,
    tf32,
)
from tilery.layout import Layout

GUIDE = "AMD's CDNA4 instruction set guide"
F8F6F4 = (e4m3, e5m2, e2m3, e3m2, e2m1)  # by the code that cbsz gives for A, and blgp for B

# M (which is also N) and the number of blocks, in the order of the opcodes below.
SHAPES = ((32, 2), (16, 4), (4, 16), (32, 1), (16, 1))

# Generations; type; how much of K one lane holds; the opcode for each shape, or 0.
DENSE = (
    ("1234", f32, 1, (64, 65, 66, 68, 69)),
    ("1234", f16, 4, (72, 73, 74, 76, 77)),
    ("1234", i8, 4, (80, 81, 82, 0, 0)),
    ("12", i8, 4, (0, 0, 0, 84, 85)),
    ("12", bf16, 2, (104, 105, 107, 108, 109)),
    ("2", bf16, 4, (99, 100, 101, 102, 103)),
    ("34", bf16, 4, (93, 94, 95, 96, 97)),
    ("34", i8, 8, (0, 0, 0, 86, 87)),
    ("3", tf32, 2, (0, 0, 0, 63, 62)),
    ("4", f16, 8, (0, 0, 0, 85, 84)),
    ("4", bf16, 8, (0, 0, 0, 55, 53)),
    ("4", i8, 16, (0, 0, 0, 56, 54)),
)

# Generations; type; how much of K one lane holds of B; the opcodes for 32x32 and 16x16.
SPARSE = (
    ("34", f16, 8, (100, 98)),
    ("34", bf16, 8, (104, 102)),
    ("34", i8, 16, (108, 106)),
    ("4", f16, 16, (91, 90)),
    ("4", bf16, 16, (70, 57)),
    ("4", i8, 32, (71, 58)),
)


def _factor(each: Format, m: int, k: int, blocks: int = 1) -> Layout:
    groups = 64 // (m * blocks)
    held = k // groups
    # Eight registers are filled as two operands of four would be, one for each half of K.
    return factor(m, k, groups, held // 2 if held * each.bits == 256 else held, blocks)


@cache
def _sums(a: Format, m: int, blocks: int = 1) -> Fragment:
    """A lane holds a column, in runs of four rows (of one in f64). Blocks go across lanes if the rows run out."""
    run = 1 if a is f64 else 4
    groups = min(64 // m, m // run)
    across = 64 // (m * groups)
    layout = Layout.of(
        (m, m, blocks) if blocks > 1 else (m, m),
        lane=[(m, 1, 1), (across, 2, 1), (groups, 0, run)],
        element=[(run, 0, 1), (m // (run * groups), 0, run * groups), (blocks // across, 2, 1)],
    )
    return Fragment(f64 if a is f64 else f32 if a.is_float else i32, layout)


def _types(a: Format, b: Format) -> str:
    return f"{spelled(a)}_{spelled(b)}" if a.is_float and a.bits == 8 else spelled(a)


def _dense_modifiers(generation: int, a: Format, blocks: int) -> tuple[Modifier, ...]:
    cbsz, abid, blgp = map(modifiers.absent, ("cbsz", "abid", "blgp"))
    if a is f64:
        return cbsz, abid, modifiers.negation(range(8)) if generation >= 3 else blgp
    patterned = generation < 3 or blocks > 1 or a is f32
    return *(modifiers.broadcast(blocks) if blocks > 1 else (cbsz, abid)), modifiers.LANE_PATTERN if patterned else blgp


def _dense(generation: int, a: Format, b: Format, m: int, blocks: int, held: int, opcode: int) -> Instruction:
    k = held * 64 // (m * blocks)
    left, right = Fragment(a, _factor(a, m, k, blocks)), Fragment(b, exchanged(_factor(b, m, k, blocks)))
    sums = _sums(a, m, blocks)
    stem, types = f"mfma_{sums.format}_{m}x{m}x{k}", _types(a, b)
    is_old = held * a.bits <= 32 or (a in (f16, bf16) and held == 4) or a is f64  # CDNA2 had it, under another name
    old = f"{stem}{types}{'_1k' * (a is bf16 and held == 4)}"
    new = f"{stem}{f'_{blocks}b' * (blocks > 1)}_{types}"
    aliases = dict.fromkeys((f"v_{old}", f"v_{stem}{types}") if "_" not in types else ())
    piece = "i64" if a.bits == 8 and held == 8 else llvm_type(left, "i16" if is_old else "bfloat")
    fields = _dense_modifiers(generation, a, blocks)
    arguments = (("a", piece), ("b", piece), ("c", llvm_type(sums)), *((each.name, "i32") for each in fields))
    if a is f64:
        cycles = (32 if m == 16 else 16) * (2 if generation == 4 else 1)
    else:
        cycles = 2 * m if generation < 3 or blocks > 1 or a is f32 else m
    busy = cycles if a is f64 or (a is f32 and generation >= 3) else 8 if generation == 1 else 4
    return Instruction(
        f"v_{new if generation >= 3 else old}",
        left,
        right,
        sums,
        (f"cdna{generation}",),
        Intrinsic(f"llvm.amdgcn.{old if is_old else new}".replace("_", "."), arguments, llvm_type(sums)),
        "flushes subnormal inputs and results to zero" if generation == 2 and a.bits == 16 else "",
        modifiers=fields,
        encoding=Encoding("VOP3P-MAI", opcode),
        cycles=cycles,
        free_cycles=cycles - busy if generation < 4 else None,
        aliases=tuple(aliases) if generation >= 3 else (),
        evidence=GUIDE if generation == 4 else CALCULATOR,
        notes=_disputes(a, blocks) if generation == 4 else (),
    )


def _disputes(a: Format, blocks: int) -> tuple[str, ...]:
    if a is f64 and blocks > 1:
        return (f"C and D follow {CALCULATOR} for CDNA3. The guide's formula exchanges rows and blocks.",)
    if blocks > 2:
        return (f"cbsz follows {CALCULATOR} for CDNA3. The guide's formula differs unless all blocks share one.",)
    return ()


def _sparse(generation: int, a: Format, b: Format, m: int, held: int, opcode: int) -> Instruction:
    k = held * 64 // m
    left, right = Fragment(a, _factor(a, m, k // 2), span=4), Fragment(b, exchanged(_factor(b, m, k)))
    sums, is_wide = _sums(a, m), right.registers == 8
    name = f"smfmac_{sums.format}_{m}x{m}x{k}_{_types(a, b)}"
    pieces = [llvm_type(each, "bfloat" if is_wide else "i16") for each in (left, right, sums)]
    arguments = (*zip("abc", pieces, strict=True), ("index", "i32"), ("cbsz", "i32"), ("abid", "i32"))
    return Instruction(
        f"v_{name}",
        left,
        right,
        sums,
        (f"cdna{generation}",),
        Intrinsic(f"llvm.amdgcn.{name}".replace("_", "."), arguments, pieces[2]),
        index=indices(left.layout),
        modifiers=(modifiers.FIRST_INDEX_SET, modifiers.index_set("abid", a.bits // 4)),
        encoding=Encoding("VOP3P-MAI", opcode),
        cycles=m,
        free_cycles=m - 8 if generation < 4 else None,
        aliases=(f"v_{name.replace(f'_{a}', a.name)}",) if a in (f16, bf16, i8) else (),
        evidence=GUIDE if generation == 4 else CALCULATOR,
        notes=("A's order along K, and the index set that abid picks, are inferred from the narrower forms.",)
        * is_wide,
    )


def _f8f6f4(a: Format, b: Format, m: int, opcode: int, scaled: bool) -> Instruction:
    k = 2048 // m
    left, right = fragment(a, _factor(a, m, k)), fragment(b, exchanged(_factor(b, m, k)))
    sums, scales = _sums(a, m), factor(m, k // 32, k // 32, 1)
    # One intrinsic serves both mnemonics: LLVM picks the unscaled one when both scales are the constant 0.
    scaling = ("scale_a.byte", "scale_a", "scale_b.byte", "scale_b") if scaled else "0000"
    pieces = [llvm_type(each) for each in (left, right, sums)]
    arguments = (*zip("abc", pieces, strict=True), *((name, "i32") for name in ("cbsz", "blgp", *scaling)))
    types = modifiers.element_type("cbsz", "A", F8F6F4.index(a)), modifiers.element_type("blgp", "B", F8F6F4.index(b))
    widths = f".v{left.registers}i32.v{right.registers}i32"
    note = "8-bit data has K in two halves, so a lane's scale does not apply to that lane's own elements."
    return Instruction(
        f"v_mfma{'_scale' * scaled}_f32_{m}x{m}x{k}_f8f6f4",
        left,
        right,
        sums,
        ("cdna4",),
        Intrinsic(f"llvm.amdgcn.mfma.scale.f32.{m}x{m}x{k}.f8f6f4", arguments, pieces[2], sinks=True, overload=widths),
        scale_a=Fragment(e8m0, scales, "words", 32) if scaled else None,
        scale_b=Fragment(e8m0, exchanged(scales), "words", 32) if scaled else None,
        modifiers=(*modifiers.SCALE_BYTE, *types) if scaled else types,
        encoding=Encoding("VOP3PX" if scaled else "VOP3P-MAI", opcode),
        cycles=m * (2 if 8 in (a.bits, b.bits) else 1),
        evidence=f"{GUIDE}, Composable Kernel and rocjitsu",
        notes=(note,) * (scaled and 8 in (a.bits, b.bits)),
    )


def _generation(generation: int) -> Iterator[Instruction]:
    for generations, each, held, opcodes in DENSE:
        for (m, blocks), opcode in zip(SHAPES, opcodes, strict=True):
            if opcode and str(generation) in generations:
                yield _dense(generation, each, each, m, blocks, held, opcode)
    if generation >= 2:
        yield _dense(generation, f64, f64, 16, 1, 1, 110)
        yield _dense(generation, f64, f64, 4, 4, 1, 111)
    if generation < 3:
        return
    pairs = list(product((e5m2fnuz, e4m3fnuz) if generation == 3 else (e5m2, e4m3), repeat=2))
    for m, first in ((32, 116), (16, 112)):
        yield from (_dense(generation, a, b, m, 1, 8, first + at) for at, (a, b) in enumerate(pairs))
    for generations, each, held, both in SPARSE:
        if str(generation) in generations:
            yield from (_sparse(generation, each, each, m, held, at) for m, at in zip((32, 16), both, strict=True))
    for m, first in ((32, 124), (16, 120)):
        yield from (_sparse(generation, a, b, m, 16, first + at) for at, (a, b) in enumerate(pairs))
    if generation == 4:
        for m, four in ((32, (75, 78, 79, 83)), (16, (59, 60, 61, 67))):
            yield from (_sparse(4, a, b, m, 32, opcode) for opcode, (a, b) in zip(four, pairs, strict=True))
        for scaled, (m, opcode), a, b in product((False, True), ((32, 46), (16, 45)), F8F6F4, F8F6F4):
            yield _f8f6f4(a, b, m, opcode, scaled)


INSTRUCTIONS = [record for generation in (1, 2, 3, 4) for record in _generation(generation)]

LOAD_SCALE = Support(
    "v_mfma_ld_scale_b32",
    ("cdna4",),
    Encoding("VOP3P", 44),
    ("vgpr sgpr constant",) * 2,
    "loads the scales of A and B for the MFMA that follows it",
    (modifiers.SCALE_BYTE[0], modifiers.SCALE_BYTE[1]._replace(values=(3, 0, 1, 2))),
)


def _moves(feature: str) -> Iterator[Support]:
    needs, source = (feature,), "vgpr constant" if feature == "cdna1" else "vgpr sgpr constant"
    for name, opcode, operands in (("read", 88, ("vgpr", "agpr")), ("write", 89, ("agpr", source))):
        stem = f"v_accvgpr_{name}"
        yield Support(f"{stem}_b32", needs, Encoding("VOP3P", opcode), operands, f"{name}s an AGPR", aliases=(stem,))
    if feature != "cdna1":
        yield Support("v_accvgpr_mov_b32", needs, Encoding("VOP1", 82), ("agpr", "agpr"), "copies an AGPR to another")


SUPPORT = [LOAD_SCALE, *(record for generation in (1, 2, 3, 4) for record in _moves(f"cdna{generation}"))]
