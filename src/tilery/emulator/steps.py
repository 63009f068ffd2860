"""A function as a flat list of steps, so that waves can stop anywhere and be split."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from tilery.emulator import accesses, marks, meetings, nvidia
from tilery.emulator.arithmetic import CASES
from tilery.emulator.control import BODIES
from tilery.emulator.matrix import Products
from tilery.emulator.values import Lanes, from_constant, uniform, unsigned
from tilery.emulator.waves import Step, Steps, Waves
from tilery.errors import TileryError
from tilery.formats import i64, pointer
from tilery.ir import Block, Function, Op, Value
from tilery.ir.rules import PURE


def _position(op: Op, waves: Waves) -> None:
    cohort = waves.cohort
    if op.name == "program":
        lanes = np.arange(cohort.first, cohort.first + cohort.programs).reshape(-1, 1, 1)
    else:
        lanes = np.arange(cohort.threads).reshape(1, -1, 1) // (cohort.wave if op.name == "wave" else 1)
    waves.assign(op.results[0], lanes)


def _nothing(*_: object) -> None:
    pass


# Every operation that is not plain arithmetic, a matrix instruction or control.
EFFECTS: dict[str, Callable[[Op, Waves], None]] = {
    **dict.fromkeys(("program", "lane", "wave"), _position),
    **dict.fromkeys(("prefetch", "pause", "keep_order"), _nothing),
    "scratch": lambda op, waves: waves.assign(op.results[0], uniform(waves.cohort.launch.scratch[op.detail], pointer)),
    "load": accesses.load,
    "load_near": accesses.load_near,
    "store": accesses.store,
    "tile_zero": accesses.tile_zero,
    "tile_load": accesses.tile_load,
    "tile_store": accesses.tile_store,
    "atomic": accesses.atomic,
    "call": accesses.call,
    "barrier": meetings.barrier,
    "exchange": meetings.exchange,
    "programs": lambda op, waves: waves.assign(op.results[0], uniform(waves.cohort.launch.programs, i64)),
    **nvidia.EFFECTS,
}


def _arithmetic(op: Op) -> Step:
    case, operands, result = CASES[op.name](op), op.operands, op.results[0]

    def step(waves: Waves) -> None:
        registers, marked = waves.registers, waves.marks
        given = [registers[each] for each in operands]
        lanes = registers[result] = case(*given)
        if marked and not marked.keys().isdisjoint(operands):
            waves.assign(result, lanes, marks.through(op, case, given, [marked.get(each) for each in operands], lanes))

    def shift(waves: Waves) -> None:
        step(waves)
        (lanes, marked), amounts = waves.held(result), waves.registers[operands[1]]
        if (too_far := amounts.view(unsigned(amounts.itemsize)) >= 8 * amounts.itemsize).any():
            own = marks.spread(too_far * np.uint8(waves.cohort.launch.origin(op)), lanes.itemsize)
            waves.assign(result, lanes, own if marked is None else np.where(too_far, own, marked))

    return shift if op.name in ("shl", "shr") else step


class Program:
    """The steps of a function, and its constants."""

    def __init__(self, function: Function) -> None:
        self.steps: Steps = []
        self.constants: dict[Value, Lanes] = {}
        self._uses: dict[Op, set[Value]] = {}
        self._add_block(function.body)
        self.steps.append((_nothing, ()))  # so that waves that wait at the last operation are not yet done

    def _used(self, op: Op) -> set[Value]:
        """What an operation reads, in its body too."""
        if op.body is None:
            return set() if EFFECTS.get(op.name) is _nothing else set(op.operands)
        if op not in self._uses:
            self._uses[op] = {*op.operands, *op.body.yields}.union(*map(self._used, op.body.ops))
        return self._uses[op]

    def _add_block(self, block: Block) -> None:
        """Values are dropped after their last use: a whole cohort's are too many to keep."""
        own = {result for op in block.ops for result in op.results}
        live, planned = set(block.yields), []
        for ops in reversed(_batches(block.ops)):
            results = {result for op in ops for result in op.results}
            if (ops[0].name in PURE and live.isdisjoint(results)) or EFFECTS.get(ops[0].name) is _nothing:
                continue
            used = set().union(*map(self._used, ops))
            planned.append((ops, tuple(((used | results) & own) - live)))
            live |= used
        self._add_constants(live)
        for ops, dead in reversed(planned):
            if ops[0].body:
                self._add_control(ops[0], ops[0].body, dead)
            else:
                self.steps.append((_step(ops), dead))

    def _add_constants(self, values: Iterable[Value]) -> None:
        for value in values:
            if value.literal is not None and value not in self.constants:
                self.constants[value] = from_constant(value)

    def _add_control(self, op: Op, block: Block, dead: tuple[Value, ...]) -> None:
        body = BODIES[op.name](op)
        self.steps.append((body.enter, ()))
        body.top = len(self.steps)
        self._add_block(block)
        made = {result for each in block.ops for result in each.results}
        self.steps.append((body.end, [value for value in block.yields if value in made]))
        body.after = len(self.steps)
        self.steps.append((_nothing, (*dead, *block.params)))


def _batches(ops: list[Op]) -> list[list[Op]]:
    batches: list[list[Op]] = []
    made: set[Value] = set()
    for op in ops:
        if op.name == "mma" and made and op.detail is batches[-1][0].detail and made.isdisjoint(op.operands):
            batches[-1].append(op)
            made.update(op.results)
        else:
            batches.append([op])
            made = set(op.results if op.name == "mma" else ())
    return batches


def _step(ops: list[Op]) -> Step:
    op = ops[0]
    if op.name == "mma":
        return Products(ops)
    if op.name in CASES:
        return _arithmetic(op)
    if op.name not in EFFECTS:
        raise TileryError(f"the emulator has no case for the operation {op.name!r}")
    return partial(EFFECTS[op.name], op)
