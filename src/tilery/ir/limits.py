"""How large a function may be. LLVM cannot be interrupted, and its time and memory grow faster than its input."""

from tilery.errors import TileryError
from tilery.ir.nodes import Block, Function, Value

MOST_OPERATIONS = 1 << 16  # one on a long vector counts once for each register that it fills
MOST_NESTING = 64
MOST_WIDTH = 1024  # elements in one value
MOST_AMD_REGISTERS = 2048  # in use at once: four times what a lane has. With far more, LLVM runs out of stack.


def verify_amd_registers(function: Function) -> None:
    peak = _peak(function.body, {})
    if peak > MOST_AMD_REGISTERS:
        raise TileryError(
            f"{function.name} keeps {peak} registers in each lane at once, and on {function.target.name} the most is "
            f"{MOST_AMD_REGISTERS}; take smaller tiles in a loop, or spread them over the lanes with tl.spread"
        )


def _peak(block: Block, live: dict[Value, int]) -> int:
    """The most registers in use, if `live` are needed after the block. It leaves those that are needed before it."""
    _use(block.yields, live)
    peak = total = sum(live.values())
    for op in reversed(block.ops):
        total -= sum(live.pop(each, 0) for each in op.results)
        if op.body:
            peak, total = max(peak, _peak(op.body, live)), sum(live.values())
        total += _use(op.operands, live)
        peak = max(peak, total)
    for each in block.params:
        live.pop(each, 0)
    return peak


def _use(values: tuple[Value, ...], live: dict[Value, int]) -> int:
    fresh = {each: -(-each.type.bytes // 4) for each in values if each.literal is None and each not in live}
    live.update(fresh)
    return sum(fresh.values())
