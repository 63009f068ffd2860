"""Working out, before a launch, what a kernel's integer arithmetic on its parameters will give."""

from collections.abc import Mapping

from tilery.errors import TileryError
from tilery.ir.folding import INTEGER
from tilery.ir.nodes import Block, Function, Op, Value

_OPERATIONS = {"add", "sub", "mul", "div", "mod", "min", "max", "and", "or", "compare", "select"}


def evaluate(value: Value, known: dict[Value, int | None]) -> int | None:
    """An integer scalar from the `known` ones, which it adds to. None if it depends on anything else."""
    if isinstance(value.literal, int):
        return value.literal
    if value not in known:
        op = value.source
        known[value] = _apply(op, [evaluate(each, known) for each in op.operands]) if op and _is_simple(op) else None
    return known[value]


def _is_simple(op: Op) -> bool:
    return op.name in _OPERATIONS and op.results[0].type.width == 1


def _apply(op: Op, numbers: list[int | None]) -> int | None:
    if None in numbers:
        return None
    if op.name == "select":
        return numbers[1] if numbers[0] else numbers[2]
    if op.name in ("div", "mod") and not numbers[1]:
        return 0
    return int(INTEGER[op.detail if op.name == "compare" else op.name](*numbers))


def grid_operations(function: Function) -> list[Op]:
    """Those that give the number of programs, in order."""
    ordered: dict[Op, None] = {}

    def visit(value: Value) -> None:
        if value.literal is not None or value in function.body.params or value.source in ordered:
            return
        if value.source is None or not _is_simple(value.source):
            raise TileryError("a grid's extents must be sums, products and quotients of sizes and int arguments")
        for operand in value.source.operands:
            visit(operand)
        ordered[value.source] = None

    if function.programs is not None:
        visit(function.programs)
    return list(ordered)


def count_programs(function: Function, numbers: Mapping[str, int]) -> int | None:
    """How many programs these arguments launch. None if that takes one which is not among them."""
    return 1 if function.programs is None else evaluate(function.programs, _bound(function, numbers))


def estimate_work(function: Function, numbers: Mapping[str, int], programs: int) -> int:
    """About how many operations a launch runs, judging by its middle program in the middle of each loop."""
    known = _bound(function, numbers)

    def cost(block: Block) -> int:
        total = len(block.ops)
        for op in block.ops:
            if op.name == "program":
                known[op.results[0]] = programs // 2
            elif op.body and (rounds := _rounds(op, op.body, known)):
                total += rounds * cost(op.body)
        return total

    return programs * cost(function.body)


def _rounds(op: Op, body: Block, known: dict[Value, int | None]) -> int:
    if op.name != "for":
        return int(op.name == "repeat" or evaluate(op.operands[0], known) != 0)
    start, stop, step = (evaluate(each, known) for each in op.operands[:3])
    if step is not None and step < 1:
        raise TileryError(f"these arguments give a loop a step of {step}, and it must be positive")
    if start is None or stop is None or step is None:
        return 8
    rounds = max(0, -((start - stop) // step))
    known[body.params[0]] = start + rounds // 2 * step
    return rounds


def _bound(function: Function, numbers: Mapping[str, int]) -> dict[Value, int | None]:
    return {param: numbers.get(name) for name, param in zip(function.param_names, function.body.params, strict=True)}
