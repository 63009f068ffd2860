"""What NVIDIA's matrix instructions share: layouts built on groups of four lanes, and PTX's names for types."""

from functools import cache

from tilery.catalog import modifiers
from tilery.catalog.operands import Fragment, fragment
from tilery.catalog.records import Instruction, Intrinsic, Modifier
from tilery.formats import Format, u4
from tilery.layout import Layout

CUTE = "NVIDIA's CuTe headers"


@cache
def quads(rows: int, columns: int, run: int) -> Layout:
    """Four neighbouring lanes take turns at runs of a row. A warp covers 8 rows, or 16 in two goes."""
    return Layout.of(
        (rows, columns),
        lane=[(4, 1, run), (8, 0, 1), (rows // 16, 0, 16)],
        element=[(run, 1, 1), (min(rows, 16) // 8, 0, 8), (columns // (4 * run), 1, 4 * run)],
    )


def factor(each: Format, rows: int, k: int, sparse: bool = False, slot: int = 0) -> Fragment:
    """A, whose runs are one register long. A sparse one keeps two of four, but one of two tf32 or 4 of 8 fp4."""
    bits = slot or each.bits
    span = {32: 2, 4: 8}.get(bits, 4) if sparse else 1
    return fragment(each, quads(rows, k // 2 if sparse else k, max(1, 32 // bits)), span, slot)


def sums(each: Format, rows: int, columns: int) -> Fragment:
    return Fragment(each, quads(rows, columns, 2))


@cache
def metadata(a: Fragment) -> tuple[Fragment, Modifier]:
    """The index operand of a sparse A, and its selector. Two rows fill four lanes' registers, or only two."""
    rows, groups = a.layout.shape[0], 2 * a.layout.shape[1] // a.span
    rest = [(8, 0, 1), (rows // 16, 0, 16)]
    if groups == 16:
        layout = Layout.of((rows, 16), lane=[(2, 0, 8), (2, 1, 8), *rest], element=[(8, 1, 1)])
    else:
        layout = Layout.of((rows, 8), lane=[(2, 1, 4), (2, 0, 0), *rest], element=[(4, 1, 1), (2, 0, 8)])
    return Fragment(u4, layout, "words", a.span), modifiers.lane_selector("selector", "index", groups // 4)


@cache
def lane_products(each: Format) -> Instruction:
    """One plain fused multiply-add in every lane, seen as a 4x8 outer product: for what no tensor core does exactly.

    It is no matrix instruction, so the catalog does not list it.
    """
    a = Layout.of((4, 1), lane=[(8, 0, 0), (4, 0, 1)])
    b = Layout.of((1, 8), lane=[(8, 1, 1), (4, 1, 0)])
    c = Layout.of((4, 8), lane=[(8, 1, 1), (4, 0, 1)])
    intrinsic = Intrinsic(f"llvm.fma.{each}", tuple((name, piece(each)) for name in "abc"), piece(each))
    return Instruction(f"fma.rn.{each}", Fragment(each, a), Fragment(each, b), Fragment(each, c), ("sm_75",), intrinsic)


def spelled(format: Format) -> str:
    return f"s{format.bits}" if format.kind == "signed" else format.name


def piece(format: Format) -> str:
    """The LLVM type of one PTX register of an operand. tf32 travels as an integer."""
    return {"f64": "double", "f32": "float", "f16": "<2 x half>"}.get(format.name, "i32")
