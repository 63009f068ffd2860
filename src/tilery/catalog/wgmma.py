"""wgmma, the matrix instruction of four warps of NVIDIA's Hopper. These records keep A in registers."""

from collections.abc import Iterator
from itertools import product

from tilery.catalog import modifiers
from tilery.catalog.nvidia import CUTE, factor, metadata, piece, spelled, sums
from tilery.catalog.operands import Fragment
from tilery.catalog.records import Instruction, Intrinsic, Modifier
from tilery.formats import Format, bf16, e4m3, e5m2, f16, f32, i8, i32, tf32, u8
from tilery.layout import Layout

# The instruction is asynchronous. Waiting at once makes it an ordinary operation on values.
_BEFORE = "wgmma.fence.sync.aligned;"
_AFTER = "wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 0;"
_SIGNS = modifiers.negation(range(4))


def _family(a: Format, b: Format, c: Format, sparse: bool, saturating: bool = False) -> Iterator[Instruction]:
    k = 256 // a.bits * (1 + sparse)
    left = factor(a, 64, k, sparse)
    index, selector = metadata(left) if sparse else (None, None)
    fields: list[Modifier] = [selector] if selector else []
    fields += [
        _SIGNS if a.is_float else modifiers.clamp((int(saturating),)),
        *[modifiers.TRANSPOSED_B] * (a.bits == 16),
    ]
    names = ["index", "selector"] * sparse + ["1"] + ["a.sign", "b.sign"] * a.is_float + ["trans_b"] * (a.bits == 16)
    arguments = (("a", "i32"), ("b", "i64"), ("c", piece(c)), *((name, "i32") for name in names))
    operands = ", ".join(f"{{{name}}}" for name in ("d", "a", "b", *names))
    version = 84 if a.is_integer and a is not b else 82 if sparse else 80
    types = ".".join((*map(spelled, (c, a, b)), *["satfinite"] * saturating))
    for n in range(8, 257, 8) if a.is_float else (8, 16, 24, *range(32, 257, 16)):
        name = f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m64n{n}k{k}.{types}"
        yield Instruction(
            name,
            left,
            Fragment(b, Layout((k, n)), "descriptor"),
            sums(c, 64, n),
            ("sm_90a",),
            Intrinsic("", arguments, piece(c), f"{_BEFORE}\n\t{name} {operands};\n\t{_AFTER}", version),
            "keeps only 13 fraction bits of each sum" if a.is_float and a.bits == 8 else "",
            index=index,
            unit="warpgroup",
            modifiers=tuple(fields),
            evidence=CUTE,
        )


def _families(sparse: bool) -> Iterator[Instruction]:
    for each, c in ((f16, f32), (f16, f16), (bf16, f32), (tf32, f32)):
        yield from _family(each, each, c, sparse)
    for c, a, b in product((f32, f16), (e4m3, e5m2), (e4m3, e5m2)):
        yield from _family(a, b, c, sparse)
    for a, b, saturating in product((i8, u8), (i8, u8), (False, True)):
        yield from _family(a, b, i32, sparse, saturating)


INSTRUCTIONS = [*_families(sparse=False), *_families(sparse=True)]
