"""What AMD's matrix instructions share: the layout of a factor, and LLVM's types for registers."""

from functools import cache

from tilery.catalog.operands import Fragment
from tilery.formats import Format, u4
from tilery.layout import Layout

CALCULATOR = "AMD's matrix instruction calculator"


@cache
def factor(rows: int, k: int, groups: int, run: int, blocks: int = 1) -> Layout:
    """A's layout. A lane holds one row of one block, and `groups` of lanes take turns at runs of K."""
    return Layout.of(
        (rows, k, blocks) if blocks > 1 else (rows, k),
        lane=[(rows, 0, 1), (blocks, 2, 1), (groups, 1, run)],
        element=[(run, 1, 1), (k // (run * groups), 1, run * groups)],
    )


def indices(stored: Layout) -> Fragment:
    """The index operand of a sparse A: four bits beside each pair of stored values, in the same lane."""
    halved = [
        dim._replace(size=dim.size // 2) if dim.stride == 1 else dim._replace(stride=dim.stride // 2)
        for dim in stored.dims
        if dim.axis == 1
    ]
    dims = (*(dim for dim in stored.dims if dim.axis == 0), *halved)
    return Fragment(u4, Layout((stored.shape[0], stored.shape[1] // 2), dims), "words", 4)


def spelled(format: Format) -> str:
    """A format as AMD's mnemonics spell it."""
    return {"e4m3": "fp8", "e5m2": "bf8", "tf32": "xf32"}.get(format.name.removesuffix("fnuz"), format.name)


def llvm_type(operand: Fragment, bf16_as: str = "i16") -> str:
    """The type in which intrinsics take an operand whole."""
    scalars = {"f64": "double", "f32": "float", "tf32": "float", "f16": "half", "bf16": bf16_as}
    scalar = scalars.get(operand.format.name, "i32")
    count = operand.registers * 32 // max(operand.format.bits, 16 if scalar != "i32" else 32)
    return scalar if count == 1 else f"<{count} x {scalar}>"
