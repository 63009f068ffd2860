"""Dot-product instructions of AVX2 and AVX-512."""

from dataclasses import replace

from tilery.catalog.dot_products import dot_product, fused_multiply_add, whole_vectors
from tilery.catalog.operands import Fragment
from tilery.catalog.records import Instruction
from tilery.formats import Format, bf16, f32, f64, i8, i16, i32, u8
from tilery.layout import Layout

FLUSHES = "reads subnormal inputs as zero and flushes results below 2^-126"
SATURATES = "saturates each pair of products at 16 bits, so it is used only for formats that stay within them"


def _dot(
    name: str,
    formats: tuple[Format, Format, Format],
    vector_bytes: int,
    feature: str,
    intrinsic: str,
    order: str,
    arithmetic: str = "",
) -> list[Instruction]:
    call = whole_vectors(f"llvm.x86.{intrinsic}", order, vector_bytes, *formats)
    return dot_product(name, formats, vector_bytes // 4, 4 // formats[0].bytes, (feature,), call, arithmetic)


def _byte_pairs(vector_bytes: int, feature: str, intrinsic: str) -> Instruction:
    """vpmaddubsw, read as a dot product of four bytes that keeps two 16-bit sums for each column."""
    columns = vector_bytes // 4
    call = whole_vectors(f"llvm.x86.{intrinsic}", "ba", vector_bytes, i8, u8, i16)
    shaped = dot_product("vpmaddubsw", (i8, u8, i16), columns, 4, (feature,), call, SATURATES)[0]
    return replace(shaped, c=Fragment(i16, Layout.of((1, columns, 2), element=[(2, 2, 1), (columns, 1, 1)])))


INSTRUCTIONS = [
    *fused_multiply_add("vfmadd231ps", f32, 32, ("fma",)),
    *fused_multiply_add("vfmadd231pd", f64, 32, ("fma",)),
    *fused_multiply_add("vfmadd231ps", f32, 64, ("avx512f",)),
    *fused_multiply_add("vfmadd231pd", f64, 64, ("avx512f",)),
    # Without VNNI, bytes are widened first: vpmaddubsw would saturate its 16-bit sums.
    *_dot("vpmaddwd", (i16, i16, i32), 32, "avx2", "avx2.pmadd.wd", "ab"),
    *_dot("vpmaddwd", (i16, i16, i32), 64, "avx512bw", "avx512.pmaddw.d.512", "ab"),
    _byte_pairs(32, "avx2", "avx2.pmadd.ub.sw"),
    _byte_pairs(64, "avx512bw", "avx512.pmaddubs.w.512"),
    *(
        record
        for size, feature in ((32, "avxvnni"), (64, "avx512vnni"))
        for a, b, order in ((u8, i8, "cab"), (i8, u8, "cba"))
        for record in _dot("vpdpbusd", (a, b, i32), size, feature, f"avx512.vpdpbusd.{size * 8}", order)
    ),
    *_dot("vdpbf16ps", (bf16, bf16, f32), 64, "avx512bf16", "avx512bf16.dpbf16ps.512", "cab", FLUSHES),
]
