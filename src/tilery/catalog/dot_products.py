"""The layouts that every CPU's dot-product instructions share."""

from tilery.catalog.operands import Fragment
from tilery.catalog.records import Instruction, Intrinsic
from tilery.formats import Format
from tilery.layout import Layout

_LLVM_FLOATS = {"f64": "double", "f32": "float", "bf16": "bfloat"}


def whole_vectors(name: str, order: str, vector_bytes: int, a: Format, b: Format, c: Format) -> Intrinsic:
    """An intrinsic that takes each fragment as one vector, in `order`."""
    types = {
        operand: f"<{vector_bytes // each.bytes} x {_LLVM_FLOATS.get(each.name, f'i{each.bits}')}>"
        for operand, each in {"a": a, "b": b, "c": c}.items()
    }
    return Intrinsic(name, tuple((operand, types[operand]) for operand in order), types["c"])


def dot_product(
    name: str,
    formats: tuple[Format, Format, Format],
    sums: int,
    depth: int,
    needs: tuple[str, ...],
    intrinsic: Intrinsic,
    arithmetic: str = "",
) -> list[Instruction]:
    """Both records of an instruction that adds `depth` products to each of `sums` vector elements."""
    k = sums * depth
    by_column = (
        Layout.of((1, depth), element=[(depth, 1, 1), (sums, 0, 0)]),
        Layout.of((depth, sums), element=[(depth, 0, 1), (sums, 1, 1)]),
        Layout.of((1, sums), element=[(sums, 1, 1)]),
    )
    along_k = (Layout.vectors((1, k), k), Layout.vectors((k, 1), k, axis=0), Layout.vectors((1, 1, sums), sums))
    fragments = (map(Fragment, formats, layouts, strict=True) for layouts in (by_column, along_k))
    return [Instruction(name, a, b, c, needs, intrinsic, arithmetic) for a, b, c in fragments]


def fused_multiply_add(name: str, each: Format, vector_bytes: int, needs: tuple[str, ...]) -> list[Instruction]:
    sums = vector_bytes // each.bytes
    intrinsic = whole_vectors(f"llvm.fma.v{sums}{each.name}", "abc", vector_bytes, each, each, each)
    return dot_product(name, (each, each, each), sums, 1, needs, intrinsic)
