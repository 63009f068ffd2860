"""Dot-product and matrix instructions of AArch64's Advanced SIMD."""

from tilery.catalog.dot_products import dot_product, fused_multiply_add, whole_vectors
from tilery.catalog.operands import Fragment
from tilery.catalog.records import Instruction, Intrinsic
from tilery.formats import Format, bf16, f32, f64, i8, i16, i32, u8
from tilery.layout import Layout

ROUNDS_TO_ODD = "rounds sums to odd, reads subnormal inputs as zero and flushes results below 2^-126"


def _dot(
    name: str, formats: tuple[Format, Format, Format], feature: str, suffix: str, order: str, arithmetic: str = ""
) -> list[Instruction]:
    # Only the last operand can be picked from a register's elements, and it is A that gains from that.
    order = "cba" if formats[0] is formats[1] else order
    call = whole_vectors(f"llvm.aarch64.neon.{name}{suffix}", order, 16, *formats)
    return dot_product(name, formats, 4, 4 // formats[0].bytes, (feature,), call, arithmetic)


def _two_by_two(
    name: str, formats: tuple[Format, Format, Format], feature: str, suffix: str, order: str, arithmetic: str = ""
) -> Instruction:
    k = 8 // formats[0].bytes
    rows = Layout.of((2, k), element=[(k, 1, 1), (2, 0, 1)])
    sums = Layout.of((2, 2), element=[(2, 1, 1), (2, 0, 1)])
    # With its operands exchanged, the instruction computes the transpose.
    a, b, c = map(
        Fragment, formats, (rows, rows.transposed(), sums if order == "cab" else sums.transposed()), strict=True
    )
    call = whole_vectors(f"llvm.aarch64.neon.{name}{suffix}", order, 16, *formats)
    return Instruction(name, a, b, c, (feature,), call, arithmetic)


_BYTES = ".v4i32.v16i8"
_SIGNS = (("s", i8, i8, "cab"), ("u", u8, u8, "cab"), ("us", u8, i8, "cab"), ("us", i8, u8, "cba"))
_WIDENING = Intrinsic("llvm.aarch64.neon.smull.v4i32", (("a", "<4 x i16>"), ("b", "<4 x i16>")), "<4 x i32>")

INSTRUCTIONS = [
    *fused_multiply_add("fmla", f32, 16, ("neon",)),
    *fused_multiply_add("fmla", f64, 16, ("neon",)),
    *dot_product("smlal", (i16, i16, i32), 4, 1, ("neon",), _WIDENING),
    *(
        record
        for signs, a, b, order in _SIGNS
        for record in _dot(f"{signs}dot", (a, b, i32), "dotprod" if a is b else "i8mm", _BYTES, order)
    ),
    *(_two_by_two(f"{signs}mmla", (a, b, i32), "i8mm", _BYTES, order) for signs, a, b, order in _SIGNS),
    *_dot("bfdot", (bf16, bf16, f32), "bf16", ".v4f32.v8bf16", "cab", ROUNDS_TO_ODD),
    _two_by_two("bfmmla", (bf16, bf16, f32), "bf16", "", "cab", ROUNDS_TO_ODD),
]
