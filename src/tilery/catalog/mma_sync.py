"""mma.sync, the matrix instruction of one warp of an NVIDIA GPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tilery.catalog import modifiers
from tilery.catalog.nvidia import CUTE, factor, metadata, piece, spelled, sums
from tilery.catalog.operands import Fragment, b1, exchanged, ue4m3
from tilery.catalog.records import Instruction, Intrinsic
from tilery.formats import Format, bf16, e2m1, e2m3, e3m2, e4m3, e5m2, e8m0, f16, f32, f64, i4, i8, i32, tf32, u4, u8
from tilery.layout import Layout

FP8 = (e4m3, e5m2)
F8F6F4 = (*FP8, e3m2, e2m3, e2m1)
INFERRED = f"{CUTE}, for an instruction of the same shape and element width"
_CONTAINERS = "Each element has a byte: e2m1 sits in its bits 5:2, and a 6-bit type in bits 5:0."


def _dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part)


def _record(
    needs: str, m: int, k: int, a: Format, b: Format, c: Format, kind: str = "", sparse: bool = False, slot: int = 0
) -> Instruction:
    """`kind` is what the mnemonic has between its layouts and its types."""
    left, right = factor(a, m, k, sparse, slot), factor(b, 8, k, slot=slot)
    shape = f"m{m}n8k{k}.row.col"
    if a is f16:
        signature = _dotted(c, c)
    elif a.is_float and a.bits <= 8:
        signature = _dotted(c, a, b, c)
    else:
        signature = _dotted(spelled(a), a is not b and spelled(b))
    index, selector = metadata(left) if sparse else (None, None)
    arguments = (("a", piece(a)), ("b", piece(b)), ("c", piece(c)), *[("index", "i32"), ("selector", "i32")] * sparse)
    name = _dotted("llvm.nvvm.mma", sparse and "sp.ordered.metadata", shape, kind.replace("::", "."), signature)
    return Instruction(
        _dotted("mma", sparse and "sp::ordered_metadata", "sync.aligned", shape, kind, *map(spelled, (c, a, b, c))),
        left,
        right._replace(layout=exchanged(right.layout)),
        sums(c, m, 8),
        (needs,),
        Intrinsic(name, arguments, piece(c), ptx_version=87 if slot else 0),
        index=index,
        modifiers=(selector,) if selector else (),
        evidence=CUTE,
        notes=(_CONTAINERS,) * (min(a.bits, b.bits) < slot),
    )


def _inline(record: Instruction, llvm_name: str = "") -> Instruction:
    """The record for a form that LLVM has no intrinsic for, or will not select on this target."""
    ptx = record.name + " {d}, {a}, {b}, {c}" + (", {index}, {selector};" if record.sparse else ";")
    return replace(record, intrinsic=record.intrinsic._replace(name=llvm_name, ptx=ptx))


def _floats() -> Iterator[Instruction]:
    for (needs, k), c in product((("sm_75", 8), ("sm_80", 16)), (f32, f16)):
        yield _record(needs, 16, k, f16, f16, c)
    for each, k in ((bf16, 8), (bf16, 16), (tf32, 4), (tf32, 8)):
        yield _record("sm_80", 16, k, each, each, f32)
    for needs, m, k in (("sm_80", 8, 4), ("sm_90", 16, 4), ("sm_90", 16, 8), ("sm_90", 16, 16)):
        yield (plain := _record(needs, m, k, f64, f64, f64))
        for rounding in ("rn", "rz", "rm", "rp"):
            yield _inline(replace(plain, name=f"{plain.name}.{rounding}", rounding=rounding, evidence=INFERRED))
    for k, c, a, b in product((16, 32), (f32, f16), FP8, FP8):
        plain = _record("sm_89", 16, k, a, b, c)
        yield replace(
            plain,
            intrinsic=plain.intrinsic._replace(ptx_version=84 if (k, c) == (32, f32) else 87),
            arithmetic="keeps only 13 fraction bits of each sum on sm_89",
            evidence=CUTE if k == 32 else INFERRED,
            notes=("On sm_90 and sm_100, ptxas builds it from 16-bit instructions.",),
        )


def _integers() -> Iterator[Instruction]:
    # Each shape's K is a number of bits, whatever the type.
    for needs, m, bits in (("sm_75", 8, 128), ("sm_80", 16, 128), ("sm_80", 16, 256)):
        for signs, kind in product(((i8, u8), (i4, u4)), ("", "satfinite")):
            for a, b in product(signs, repeat=2):
                yield replace(
                    _record(needs, m, bits // a.bits, a, b, i32, kind),
                    modifiers=(modifiers.clamp((int(bool(kind)),)),),
                    evidence=INFERRED if (m, bits, a.bits) == (16, 128, 4) else CUTE,
                    notes=("From sm_90, ptxas builds it from 8-bit instructions.",) * (a.bits == 4),
                )
        for logic in ("xor", "and"):
            plain = _record(needs if logic == "xor" else "sm_80", m, bits, b1, b1, i32)
            name = plain.intrinsic.name.replace("mma", f"mma.{logic}.popc")
            record = replace(
                plain,
                name=f"{plain.name}.{logic}.popc",
                intrinsic=plain.intrinsic._replace(name=name, ptx_version=71 if logic == "and" else 70),
                product=logic,
                notes=(f"Each product is the {logic} of two bits.", "From sm_100, ptxas builds it from 8-bit ones."),
            )
            yield _inline(record, name) if record.needs == ("sm_75",) else record


def _volta(a_order: str, b_order: str, d: Format, c: Format) -> Instruction:
    """Four products at once. Each belongs to four neighbouring lanes and the four that are 16 further on."""

    def paired(columns: int, quad: list[tuple[int, int, int]], element: list[tuple[int, int, int]]) -> Layout:
        return Layout.of((8, columns, 4), lane=[*quad, (4, 2, 1), (2, 0, 4)], element=element)

    by_row, by_column = paired(4, [(4, 0, 1)], [(4, 1, 1)]), paired(4, [(4, 1, 1)], [(4, 0, 1)])
    totals = {
        f16: paired(8, [(4, 0, 1)], [(8, 1, 1)]),
        f32: paired(8, [(2, 0, 1), (2, 1, 2)], [(2, 1, 1), (2, 0, 2), (2, 1, 4)]),
    }
    shape, arguments = f"m8n8k4.{a_order}.{b_order}", (("a", piece(f16)), ("b", piece(f16)), ("c", piece(c)))
    return Instruction(
        f"mma.sync.aligned.{shape}.{d}.f16.f16.{c}",
        Fragment(f16, by_row if a_order == "row" else by_column),
        Fragment(f16, exchanged(by_row if b_order == "col" else by_column)),
        Fragment(c, totals[c]),
        ("sm_75",),
        Intrinsic(f"llvm.nvvm.mma.{shape}.{d}.{c}", arguments, piece(d)),
        d=None if d is c else Fragment(d, totals[d]),
        evidence=CUTE if d is c else INFERRED,
        notes=("From sm_80, ptxas builds it without the tensor cores.",),
    )


def _scaled(a: Format, b: Format, kind: str, count: int, scale: Format, sparse: bool, named: bool) -> Instruction:
    """`count` scales for each row of A and column of B. A mnemonic that is not `named` leaves the count implied."""
    k, slot = (32, 8) if count == 1 else (64, 0)
    k *= 1 + sparse
    qualifiers = _dotted(f"kind::{kind}.block_scale", named and f"scale_vec::{count}X")
    plain = _record("sm_120a", 16, k, a, b, f32, qualifiers, sparse, slot)
    rows = Layout.of((16, count), lane=[(2, 0, 8), (2, 0, 0), (8, 0, 1)], element=[(count, 1, 1)])
    columns = Layout.of((count, 8), lane=[(4, 0, 0), (8, 1, 1)], element=[(count, 0, 1)])
    arguments, selectors = plain.intrinsic.arguments, plain.modifiers
    for side, together in (("a", 2), ("b", 1)):
        byte, lane, operand = f"byte_id_{side}", f"thread_id_{side}", f"scale_{side.upper()}"
        arguments += ((f"scale_{side}", "i32"), (byte, "i16"), (lane, "i16"))
        selectors += (modifiers.byte_selector(byte, operand, count), modifiers.lane_selector(lane, operand, together))
    stem = _dotted("llvm.nvvm.mma", sparse and "sp.ordered.metadata", f"block.scale.m16n8k{k}.row.col", kind)
    name = _dotted(stem, named and f"scale.{count}x", f32, a, b, f32, _scale_name(scale))
    return replace(
        plain,
        name=f"{plain.name}.{_scale_name(scale)}",
        intrinsic=Intrinsic(name, arguments, "float", ptx_version=87),
        scale_a=Fragment(scale, rows, "words", k // count),
        scale_b=Fragment(scale, columns, "words", k // count),
        modifiers=selectors,
        evidence=INFERRED if kind == "mxf4" else CUTE,
    )


def _scale_name(scale: Format) -> str:
    return "ue8m0" if scale is e8m0 else scale.name


def _blackwell(sparse: bool) -> Iterator[Instruction]:
    k = 64 if sparse else 32
    for a, b in product(F8F6F4, repeat=2):
        for c in (f32, f16):
            yield (record := _record("sm_120a", 16, k, a, b, c, "kind::f8f6f4", sparse, 8))
            if a in FP8 and b in FP8 and (c is f32 or not sparse):
                yield _inline(replace(record, needs=("sm_100a",)), record.intrinsic.name)
        yield from (_scaled(a, b, "mxf8f6f4", 1, e8m0, sparse, named) for named in (True, False))
    yield _scaled(e2m1, e2m1, "mxf4", 2, e8m0, sparse, named=False)
    for kind, count, scale in (("mxf4", 2, e8m0), ("mxf4nvf4", 2, e8m0), ("mxf4nvf4", 4, ue4m3)):
        yield _scaled(e2m1, e2m1, kind, count, scale, sparse, named=True)


INSTRUCTIONS = [
    *_floats(),
    *_integers(),
    *(
        _volta(a_order, b_order, d, c)
        for a_order, b_order in product(("row", "col"), ("col", "row"))
        for d, c in ((f32, f32), (f32, f16), (f16, f16))
    ),
    *_blackwell(sparse=False),
    *_blackwell(sparse=True),
]
