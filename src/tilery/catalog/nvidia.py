"""Matrix instructions of NVIDIA's GPUs."""

from tilery.catalog.records import Fragment, Instruction, Intrinsic
from tilery.formats import Format, bf16, f16, f32, i8, i32
from tilery.layout import Layout


def _mma_16x8(each: Format, total: Format, spelling: str, suffix: str, operand: str) -> Instruction:
    # Four neighbouring lanes share a row, and each register holds 32 bits of consecutive K.
    run = 32 // each.bits
    k = 8 * run
    a = Layout.of((16, k), lane=[(4, 1, run), (8, 0, 1)], element=[(run, 1, 1), (2, 0, 8), (2, 1, k // 2)])
    b = Layout.of((k, 8), lane=[(4, 0, run), (8, 1, 1)], element=[(run, 0, 1), (2, 0, k // 2)])
    c = Layout.of((16, 8), lane=[(4, 1, 2), (8, 0, 1)], element=[(2, 1, 1), (2, 0, 8)])
    sums, ptx_sums = ("float", "f32") if total is f32 else ("i32", "s32")
    arguments = (("a", operand), ("b", operand), ("c", sums))
    return Instruction(
        f"mma.sync.aligned.m16n8k{k}.row.col.{ptx_sums}.{spelling}.{spelling}.{ptx_sums}",
        Fragment(each, a),
        Fragment(each, b),
        Fragment(total, c),
        ("sm_80",),
        Intrinsic(f"llvm.nvvm.mma.m16n8k{k}.row.col.{suffix}", arguments, sums),
    )


INSTRUCTIONS = [
    _mma_16x8(f16, f32, "f16", "f32.f32", "<2 x half>"),
    _mma_16x8(bf16, f32, "bf16", "bf16", "i32"),
    _mma_16x8(i8, i32, "s8", "s8", "i32"),
]
