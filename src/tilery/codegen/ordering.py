"""The order of a block's operations on a CPU, where registers are few and the core reorders by itself."""

from tilery.codegen.writer import Operand, Writer
from tilery.ir import Op, Value
from tilery.ir.rules import PURE


def pinned(out: Writer, mma: Op, vector: Operand) -> Operand:
    """Hold LLVM to this point of the order. Left alone it regroups sums and hoists loads, and then spills."""
    register = "v" if out.target.architecture == "x86" else "w"
    if mma.detail.a.format is not mma.detail.c.format:
        return out.let(vector.type, f'call {vector.type} asm sideeffect "", "={register},0"({vector})')
    # x86's FMA may overwrite any of its operands. LLVM picks the sum only if it sees that go round the loop.
    out.do(f'call void asm sideeffect "", "{register}"({vector})')
    return vector


def separate_pointers(out: Writer, loop: Op) -> dict[Value, Operand]:
    """Stand-ins for the pointers that a loop of products steps along, if there are several.

    Once LLVM sees that they lie a stride apart, it keeps only one, and derives the others again in every round.
    """
    assert loop.body
    inside = {*loop.body.params, *(result for op in loop.body.ops for result in op.results)}
    stepped = dict.fromkeys(op.operands[0] for op in loop.body.ops if op.name == "offset")
    bases = [base for base in stepped if base not in inside and not _is_at_constant_offset(base)]
    if len(bases) < 4 or not any(op.name == "mma" for op in loop.body.ops):
        return {}
    return {base: out.let("ptr", f'call ptr asm "", "=r,0"({out[base]})') for base in bases}


def _is_at_constant_offset(pointer: Value) -> bool:
    return bool(pointer.source and pointer.source.name == "offset" and pointer.source.operands[1].literal is not None)


def clear_registers(out: Writer, loop: Op) -> None:
    """Before a loop whose sums start from zero and take most vector registers, evict whatever else is in them.

    LLVM hoists an epilogue's constants to the top of the kernel, and may then spill sums to keep them there.
    """
    assert loop.body
    sums = [each for each in loop.operands if each.type.width > 1]
    crowded = 4 * len(sums) >= 3 * out.target.registers
    if crowded and all(each.literal is not None for each in sums) and any(op.name == "mma" for op in loop.body.ops):
        name = "xmm" if out.target.architecture == "x86" else "v"
        clobbers = ",".join(f"~{{{name}{number}}}" for number in range(out.target.registers))
        out.do(f'call void asm sideeffect "", "{clobbers}"()')


def just_in_time(ops: list[Op]) -> list[Op]:
    """Delay loads and pure operations until an `mma` needs them, but never past anything that may write.

    Tile code loads whole operands and then multiplies them, which would need more registers than there are.
    """
    ordered: list[Op] = []
    waiting: dict[Value, Op] = {}  # by result: the loads of a kernel's parameters are nobody's source

    def place(op: Op) -> None:
        path = [op]  # not recursive, since an unrolled loop makes a long chain
        while path:
            if operand := next((each for each in path[-1].operands if each in waiting), None):
                path.append(waiting.pop(operand))
            else:
                ordered.append(path.pop())

    for op in ops:
        if op.name in PURE or op.name == "load":
            waiting[op.results[0]] = op
        elif op.name in ("mma", "prefetch"):
            place(op)
        else:
            ordered += [*waiting.values(), op]
            waiting.clear()
    return [*ordered, *waiting.values()]
