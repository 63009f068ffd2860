"""WMMA and SWMMAC, the matrix instructions of AMD's RDNA GPUs."""

from collections.abc import Iterator
from itertools import product

from tilery.catalog import modifiers
from tilery.catalog.amd import CALCULATOR, factor, indices, llvm_type, spelled
from tilery.catalog.operands import Fragment, exchanged, fragment
from tilery.catalog.records import Encoding, Instruction, Intrinsic, Modifier
from tilery.formats import Format, bf16, e4m3, e5m2, f16, f32, i4, i8, i32, u4, u8
from tilery.layout import Dim, Layout

# A's type, B's and the sums', in the order of their opcodes.
HALVES = ((f16, f16, f32), (bf16, bf16, f32), (f16, f16, f16), (bf16, bf16, bf16))
BYTES = tuple((a, b, f32) for a, b in product((e4m3, e5m2), repeat=2))
IU8, IU4 = (u8, u8, i32), (u4, u4, i32)
_SIGNED = {u8: i8, u4: i4}


def _rdna3(a: Format, b: Format, total: Format, wave: int) -> tuple[Fragment, Fragment, Fragment]:
    """Every 16 lanes hold all of A and B. Rows of sums are dealt out to them, one to a register."""
    copies = wave // 16
    rows = Layout.of((16, 16), lane=[(16, 0, 1), (copies, 0, 0)], element=[(16, 1, 1)])
    sums = Layout.of((16, 16), lane=[(16, 1, 1), (copies, 0, 1)], element=[(16 // copies, 0, copies)])
    return fragment(a, rows), fragment(b, exchanged(rows)), fragment(total, sums, slot=32)


def _in_wave(operand: Fragment, wave: int) -> Fragment:
    """In wave64, lanes 32-63 take over the second half of wave32's registers. They idle if there is only one."""
    if wave == 32 or operand.registers == 1:
        return operand
    *others, last = operand.layout.dims
    kept = last._replace(size=last.size // 2)
    dims = (*others, kept, Dim("lane", 2, last.axis, kept.size * last.stride))
    return operand._replace(layout=Layout(operand.layout.shape, tuple(dim for dim in dims if dim.size > 1)))


def _rdna4(a: Format, b: Format, total: Format, wave: int, k: int, sparse: bool) -> tuple[Fragment, ...]:
    """The two halves of a wave32 take turns at 64 bits of what A stores."""
    stored = k // 2 if sparse else k
    run = min(stored // 2, 64 // a.bits)
    left = fragment(a, factor(16, stored, 2, run), span=4 if sparse else 1)
    right = fragment(b, exchanged(factor(16, k, 2, run * k // stored)))
    return tuple(_in_wave(each, wave) for each in (left, right, fragment(total, exchanged(factor(16, 16, 2, 8)))))


def _modifiers(a: Format, b: Format, sums: Fragment, index: Fragment | None) -> Iterator[Modifier]:
    if index:
        yield modifiers.index_set("index_key", 8 // index.width)
    if sums.pitch > sums.format.bits:
        yield modifiers.RESULT_HALF
    if a.is_integer:
        yield from (modifiers.signedness((a.kind == "signed") + 2 * (b.kind == "signed")), modifiers.clamp(range(2)))
    elif a.bits == 16:
        yield from modifiers.half_negations(range(4 if index else 8))
    elif not index:
        yield from modifiers.half_negations((0, 4))


def _arguments(a: Fragment, b: Fragment, sums: Fragment, index: Fragment | None) -> Iterator[tuple[str, str]]:
    for at, (name, operand) in enumerate((("a", a), ("b", b))):
        if operand.format.is_integer:
            yield f"neg_lo[{at}]", "i1"
        yield name, llvm_type(operand)
    yield "c", llvm_type(sums)
    if index:
        yield "index.set", f"i{4 * index.width}"
    elif sums.format.bits == 16:
        yield "op_sel[2]", "i1"
    if a.format.is_integer:
        yield "clamp", "i1"


def _record(generation: int, wave: int, types: tuple[Format, ...], k: int, opcode: int) -> Instruction:
    (a, b, total), sparse = types, opcode >= 80
    left, right, sums = _rdna3(a, b, total, wave) if generation == 3 else _rdna4(a, b, total, wave, k, sparse)
    index = indices(left.layout) if sparse else None
    suffix = f"iu{a.bits}" if a.is_integer else f"{spelled(a)}_{spelled(b)}" if a.bits == 8 else a.name
    name = f"{'swmmac' if sparse else 'wmma'}_{total}_16x16x{k}_{suffix}"
    arguments = tuple(_arguments(left, right, sums, index))
    return Instruction(
        f"v_{name}",
        left,
        right,
        sums,
        (f"rdna{generation}",),
        Intrinsic(f"llvm.amdgcn.{name}".replace("_", "."), arguments, llvm_type(sums), sinks=True),
        "can be a last bit out even on small integers" if generation == 3 and a.is_float else "",
        index=index,
        modifiers=tuple(_modifiers(a, b, sums, index)),
        encoding=Encoding("VOP3P", opcode),
        cycles=(16 if a.bits == 4 else 32) if generation == 3 else (16 if a.bits == 16 else 8),
        free_cycles=0,
        evidence=CALCULATOR,
        notes=("Every 16 lanes must hold the same A and B.",) * (generation == 3),
    )


def _forms(generation: int) -> Iterator[tuple[tuple[Format, Format, Format], int, int]]:
    """Types, K and opcode."""
    yield from ((types, 16, 64 + at) for at, types in enumerate((*HALVES, IU8, IU4)))
    if generation == 4:
        yield from ((types, 16, 70 + at) for at, types in enumerate(BYTES))
        yield IU4, 32, 74
        yield from ((types, 32, 80 + at) for at, types in enumerate((*HALVES, IU8, IU4)))
        yield IU4, 64, 86
        yield from ((types, 32, 87 + at) for at, types in enumerate(BYTES))


INSTRUCTIONS = [
    _record(generation, wave, (left, right, total), k, opcode)
    for generation, wave in product((3, 4), (32, 64))
    for (a, b, total), k, opcode in _forms(generation)
    for left, right in product(dict.fromkeys((a, _SIGNED.get(a, a))), dict.fromkeys((b, _SIGNED.get(b, b))))
]
