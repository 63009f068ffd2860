"""Loops and branches, under masks. Each is a step that enters its body, and one that ends it."""

from collections.abc import Sequence

import numpy as np

from tilery.emulator import marks
from tilery.emulator.values import Lanes, first_true, unsigned
from tilery.emulator.waves import Held, Mask, Wait, Waves
from tilery.errors import TileryError, quoted
from tilery.ir import Block, Op, Value
from tilery.ir.rules import CONTROL, PURE

MOST_FOR_ROUNDS = 1 << 27  # known on entry, so refusing takes no time
MOST_WHILE_ROUNDS = 1 << 18  # seconds of a short loop


def _too_long(op: Op, what: str) -> TileryError:
    return TileryError(f"the emulator follows a {what}{quoted(op.line)}")


def _narrowed(mask: Mask, flags: Lanes) -> tuple[Mask, bool]:
    """The lanes of `mask` whose flag is set, and whether there are any."""
    count = np.count_nonzero(flags)
    if count == flags.size:
        return mask, mask is None or bool(mask.any())
    if not count or mask is None:
        return flags, bool(count)
    both = mask & flags
    return both, bool(both.any())


def _merged(mask: Lanes, new: Held, old: Held) -> Held:
    lanes = np.where(mask, new[0], old[0])
    if new[1] is None and old[1] is None:
        return lanes, None
    return lanes, np.where(mask, *(marks.none_for(lanes) if each is None else each for each in (new[1], old[1])))


def _move(waves: Waves, to: Sequence[Value], new: Sequence[Value], old: Sequence[Value] = ()) -> None:
    """Assign all at once. Lanes that are inside the loop or branch take `new`, and the others keep `old`."""
    mask, registers = waves.mask, waves.registers
    merges = bool(old) and mask is not waves.outer[-1]
    if not (merges or waves.marks):
        registers.update(zip(to, [registers[value] for value in new], strict=True))
        return
    held = [waves.held(value) for value in new]
    if merges and mask is not None:
        pairs = zip(held, new, old, strict=True)
        held = [each if value is kept else _merged(mask, each, waves.held(kept)) for each, value, kept in pairs]
    for value, each in zip(to, held, strict=True):
        waves.assign(value, *each)


class Body:
    """A `when`, and what loops share with it."""

    def __init__(self, op: Op) -> None:
        assert op.body
        self.op, self.block = op, op.body
        self.firsts = op.operands[len(CONTROL[op.name]) :]
        self.top = self.after = 0  # the numbers of the body's first step, and of the one that follows its end

    def enter(self, waves: Waves) -> None:
        self._begin(waves, waves.defined(self.op, self.op.operands[0], "a condition"))

    def end(self, waves: Waves) -> None:
        _move(waves, self.op.results, self.block.yields, self.firsts)
        waves.mask = waves.outer.pop()

    def _begin(self, waves: Waves, flags: Lanes) -> bool:
        mask, runs = _narrowed(waves.mask, flags)
        if runs:
            waves.outer.append(waves.mask)
            waves.mask = mask
        else:
            _move(waves, self.op.results, self.firsts)
            waves.at = self.after
        return runs

    def _again(self, waves: Waves, flags: Lanes, carried: Sequence[Value]) -> bool:
        mask, runs = _narrowed(waves.mask, flags)
        if runs:
            waves.mask, waves.at = mask, self.top
            waves.cohort.launch.tick()
        else:
            _move(waves, self.op.results, carried)
            waves.mask = waves.outer.pop()
        return runs


class For(Body):
    def enter(self, waves: Waves) -> None:
        start, stop, step = (waves.defined(self.op, each, "a loop's bound") for each in self.op.operands[:3])
        runs = start < stop
        if self.op.operands[2].literal is None and (endless := runs & (step <= 0) & waves.active()).any():
            program, thread, _ = first_true(endless)
            raise waves.cohort.finding(
                "deadlock", self.op, (program, thread), "enters a loop whose step is not positive"
            )
        if (long := (stop.astype(float) - start) / step > MOST_FOR_ROUNDS).any() and (
            long & runs & waves.active()
        ).any():
            raise _too_long(self.op, f"tl.range for up to {MOST_FOR_ROUNDS} rounds; use a smaller problem")
        if self._begin(waves, runs):
            waves.assign(self.block.params[0], start)
            _move(waves, self.block.params[1:], self.firsts)

    def end(self, waves: Waves) -> None:
        (index, *carried), registers = self.block.params, waves.registers
        _move(waves, carried, self.block.yields, carried)
        following = registers[index] = registers[index] + registers[self.op.operands[2]]
        self._again(waves, following < registers[self.op.operands[1]], carried)


class Repeat(Body):
    """Waves that spin give way to others, and stop once a round changes nothing, until memory changes."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self.polls = any(each.name == "atomic" for each in self.block.walk())
        self.deciding = _deciding(self.block)

    def enter(self, waves: Waves) -> None:
        if self._begin(waves, np.ones((1, 1, 1), bool)):
            _move(waves, self.block.params, self.firsts)
            waves.repeats[self.op] = 1, waves.cohort.launch.changes

    def end(self, waves: Waves) -> None:
        launch, carried, (flag, *following) = waves.cohort.launch, self.block.params, self.block.yields
        flags, changes = waves.defined(self.op, flag, "a condition"), launch.changes
        rounds, seen = waves.repeats[self.op]
        if rounds > MOST_WHILE_ROUNDS:
            raise _too_long(self.op, f"tl.while_ for up to {MOST_WHILE_ROUNDS} rounds; does this one ever end?")
        idle = changes == seen and not any(_differ(waves, *pair) for pair in self.deciding)
        waves.repeats[self.op] = rounds + 1, changes
        _move(waves, carried, following, carried)
        if self._again(waves, flags, carried) and (idle or self.polls):
            wait = Wait(self.op, lambda: not idle or launch.changes != changes, "spins in a loop that nothing can end")
            waves.suspend(waves.active_waves(), wait)


def _deciding(block: Block) -> list[tuple[Value, Value]]:
    """The carried values, each with its successor, that can affect what a `repeat` does. A count of rounds cannot."""
    following = dict(zip(block.params, block.yields[1:], strict=True))
    pending, reached = [block.yields[0]], set()
    for op in block.walk():
        if op.name not in PURE:
            pending += [*op.operands, *(op.body.yields if op.body else ())]
    own = set(block.walk())
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            pending += value.source.operands if value.source and value.source in own else [following.get(value, value)]
    return [pair for pair in following.items() if pair[0] in reached]


def _differ(waves: Waves, first: Value, second: Value) -> bool:
    old, new = (waves.registers[each].view(unsigned(waves.registers[each].itemsize)) for each in (first, second))
    return bool(((old != new) & waves.active()).any())


BODIES: dict[str, type[Body]] = {"when": Body, "for": For, "repeat": Repeat}
