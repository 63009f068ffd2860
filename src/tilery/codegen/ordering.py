"""The order of a block's operations on a CPU, where registers are few and the core reorders by itself."""

from tilery.codegen.writer import Operand, Writer
from tilery.ir import Op, Value
from tilery.ir.rules import PURE


def pinned(out: Writer, vector: Operand) -> Operand:
    """Hold LLVM to this point of the order. Left alone it regroups sums and hoists loads, and then spills."""
    register = "v" if out.target.architecture == "x86" else "w"
    return out.let(vector.type, f'call {vector.type} asm sideeffect "", "={register},0"({vector})')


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
