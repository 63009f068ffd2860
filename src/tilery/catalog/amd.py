"""Matrix instructions of AMD's GPUs."""

from tilery.catalog.records import Fragment, Instruction, Intrinsic
from tilery.formats import Format, bf16, f16, f32, i8, i32
from tilery.layout import Layout


def _mfma_16x16(each: Format, total: Format, k: int, suffix: str, operand: str) -> Instruction:
    # Lane l holds row l % 16 of A, and the (l // 16)th quarter of K.
    a = Layout.of((16, k), lane=[(16, 0, 1), (4, 1, k // 4)], element=[(k // 4, 1, 1)])
    c = Layout.of((16, 16), lane=[(16, 1, 1), (4, 0, 4)], element=[(4, 0, 1)])
    sums = "<4 x float>" if total is f32 else "<4 x i32>"
    arguments = (("a", operand), ("b", operand), ("c", sums), *[("0", "i32")] * 3)
    return Instruction(
        f"v_mfma_{total}_16x16x{k}_{each}",
        Fragment(each, a),
        Fragment(each, a.transposed()),
        Fragment(total, c),
        ("cdna3",),
        Intrinsic(f"llvm.amdgcn.mfma.{total}.16x16x{k}{suffix}", arguments, sums),
    )


INSTRUCTIONS = [
    _mfma_16x16(f32, f32, 4, "f32", "float"),
    _mfma_16x16(f16, f32, 16, "f16", "<4 x half>"),
    _mfma_16x16(bf16, f32, 16, "bf16.1k", "<4 x i16>"),
    _mfma_16x16(i8, i32, 32, ".i8", "i64"),
]
