"""Working out, before a launch, what a kernel's integer arithmetic on its parameters will give."""

from collections.abc import Container, Iterator, Mapping

from tilery.errors import TileryError
from tilery.ir.folding import INTEGER
from tilery.ir.nodes import Block, Function, Op, Value

Known = dict[Value, int | None]

_OPERATIONS = {"add", "sub", "mul", "div", "mod", "min", "max", "and", "or", "xor", "compare", "select"}
_USUAL_ROUNDS, _ENDLESS = 8, 1 << 64  # two guesses for a loop whose length is not known


def evaluate(value: Value, known: Known) -> int | None:
    """An integer scalar from the `known` ones, which it adds to. None if it depends on anything else, or wraps."""

    def number(value: Value) -> int | None:
        return value.literal if isinstance(value.literal, int) else known.get(value)

    for op in _leading_to(value, known):
        result, (format, _) = _apply(op, [*map(number, op.operands)]), op.results[0].type
        known[op.results[0]] = result if result is not None and format.min <= result <= format.max else None
    return number(value)


def _leading_to(value: Value, done: Container[Value]) -> Iterator[Op]:
    """The simple operations behind a value, in order. The caller adds each one's result to `done`."""

    def is_due(each: Value) -> bool:
        return each not in done and _is_simple(each.source)

    path = [value] * is_due(value)  # not recursive, since an unrolled loop makes a long chain
    while path and (op := path[-1].source):
        if operand := next(filter(is_due, op.operands), None):
            path.append(operand)
        else:
            path.pop()
            yield op


def _is_simple(op: Op | None) -> bool:
    if op is None or op.name not in _OPERATIONS:
        return False
    format, width = op.operands[-1].type
    return width == 1 and (format.is_integer or format.kind == "bool")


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
    if function.programs is None:
        return []
    ordered: dict[Value, Op] = {}
    for op in _leading_to(function.programs, ordered):
        ordered[op.results[0]] = op
    for value in (function.programs, *(each for op in ordered.values() for each in op.operands)):
        if value.literal is None and value not in ordered and value not in function.body.params:
            raise TileryError("a grid's extents must be sums, products and quotients of sizes and int arguments")
    return list(ordered.values())


def count_programs(function: Function, numbers: Mapping[str, int]) -> int | None:
    """How many programs these arguments launch. None if that takes one which is not among them, or wraps."""
    return 1 if function.programs is None else evaluate(function.programs, _bound(function, numbers))


def estimate_work(function: Function, numbers: Mapping[str, int], programs: int, at_worst: bool = False) -> int:
    """About how many operations a launch runs, judging by its middle program in the middle of each loop.

    `at_worst`, every branch is taken, and a loop whose length is not known never ends.
    """
    known = _bound(function, numbers)

    def cost(block: Block) -> int:
        total = len(block.ops) + 1
        for op in block.ops:
            if op.name == "program":
                known[op.results[0]] = programs // 2
            elif op.body and (rounds := _rounds(op, op.body, known, at_worst)):
                total += rounds * cost(op.body)
        return total

    return programs and programs * cost(function.body)


def _rounds(op: Op, body: Block, known: Known, at_worst: bool) -> int:
    if op.name == "when":
        return int(at_worst or evaluate(op.operands[0], known) != 0)
    if op.name == "repeat":
        return _ENDLESS if at_worst else 1
    start, stop, step = (evaluate(each, known) for each in op.operands[:3])
    if start is not None and stop is not None and start >= stop:
        return 0
    if step is not None and step < 1 and not at_worst:
        raise TileryError(f"these arguments give a loop a step of {step}, and it must be positive")
    if start is None or stop is None or step is None or step < 1:
        return _ENDLESS if at_worst else _USUAL_ROUNDS
    rounds = -((start - stop) // step)
    known[body.params[0]] = start + rounds // 2 * step
    return rounds


def _bound(function: Function, numbers: Mapping[str, int]) -> Known:
    return {param: numbers.get(name) for name, param in zip(function.param_names, function.body.params, strict=True)}
