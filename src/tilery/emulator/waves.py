"""Waves of a cohort that are at the same place in the kernel."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from tilery.emulator import marks
from tilery.emulator.cohort import Cohort, Place
from tilery.emulator.findings import Finding
from tilery.emulator.values import Lanes, element_at, first_true
from tilery.ir import Op, Value

Step = Callable[["Waves"], None]
Steps = list[tuple[Step, Sequence[Value]]]  # each with the values that are not needed after it
Mask = Lanes | None  # flags of (program, lane, 1); None for every lane
Held = tuple[Lanes, Lanes | None]  # a value, and its marks


class Wait(NamedTuple):
    op: Op
    is_over: Callable[[], Lanes | bool]  # for each (program, wave)
    what: str  # what a lane is doing, for a report


class Waves:
    def __init__(self, cohort: Cohort, steps: Steps, registers: dict[Value, Lanes]) -> None:
        self.cohort, self.steps, self.registers = cohort, steps, registers
        self.marks: dict[Value, Lanes] = {}
        self.at = 0
        self.mask: Mask = None
        self.outer: list[Mask] = []  # the mask outside each loop or branch that it is in
        self.repeats: dict[Op, tuple[int, int]] = {}  # each one's round, and the launch's changes when that began
        self.members = np.ones((cohort.programs, cohort.waves), bool)
        self.wait: Wait | None = None

    @property
    def is_done(self) -> bool:
        return self.at == len(self.steps)

    def advance(self) -> bool:
        if self.wait:
            ready = self.members & self.wait.is_over()
            if not ready.any():
                return False
            if (late := self.members & ~ready).any():
                self._split(late)
            self.wait = None
        steps, registers, marked = self.steps, self.registers, self.marks
        while self.wait is None and self.at < len(steps):
            step, dead = steps[self.at]
            self.at += 1
            step(self)
            for value in dead:
                registers.pop(value, None)
                if marked:
                    marked.pop(value, None)
        if self.is_done:
            self.cohort.finished |= self.members
        return True

    def suspend(self, waves: Lanes, wait: Wait) -> None:
        """Make these (program, wave) wait. Any others go on without them."""
        (self._split(waves) if (self.members & ~waves).any() else self).wait = wait

    def _split(self, waves: Lanes) -> Waves:
        other = copy(self)
        other.registers, other.marks, other.repeats = dict(self.registers), dict(self.marks), dict(self.repeats)
        other._keep(waves)
        self._keep(self.members & ~waves)
        self.cohort.agents.append(other)
        return other

    def _keep(self, waves: Lanes) -> None:
        self.narrow(np.repeat(waves, self.cohort.wave, 1)[..., None])
        self.members = waves

    def narrow(self, lanes: Lanes) -> None:
        """Go on with only these lanes, here and outside every loop and branch."""
        masks: list[Mask] = [lanes if mask is None else mask & lanes for mask in (*self.outer, self.mask)]
        *self.outer, self.mask = masks

    def stuck(self, for_good: bool) -> Finding | None:
        assert self.wait
        cohort, (op, _, what) = self.cohort, self.wait
        abandoned = self.members & cohort.finished.any(1, keepdims=True)
        if op.name == "barrier" and abandoned.any():
            program, wave = first_true(abandoned)
            what += f", but wave {cohort.finished[program].argmax()} has ended without reaching it"
            return cohort.finding("divergence", op, (program, wave * cohort.wave), what)
        if not for_good:
            return None
        program, thread, _ = first_true(self.active())
        return cohort.finding("deadlock", op, (program, thread), what)

    def held(self, value: Value) -> Held:
        return self.registers[value], self.marks.get(value)

    def assign(self, value: Value, lanes: Lanes, marked: Lanes | None = None) -> None:
        self.registers[value] = lanes
        if marked is None or not marked.any():
            self.marks.pop(value, None)
        else:
            self.marks[value] = marked

    def active(self) -> Lanes:
        """The mask, in full."""
        return np.broadcast_to(True if self.mask is None else self.mask, (self.cohort.programs, self.cohort.threads, 1))

    def by_wave(self, flags: Lanes) -> Lanes:
        return flags.reshape(*self.members.shape, self.cohort.wave)

    def active_waves(self) -> Lanes:
        """Which (program, wave) have any lane in the mask."""
        return np.asarray(self.by_wave(self.active()).any(2))

    def each_lane(self, op: Op, use: str) -> Iterator[tuple[Place, list[int]]]:
        """Each active lane in turn, with its operands."""
        operands = [self.defined(op, each, use) for each in op.operands]
        for program, thread, _ in np.argwhere(self.active()).tolist():
            yield (program, thread), [element_at(each, program, thread).item() for each in operands]

    def whole_waves(self, op: Op, what: str) -> Lanes:
        """Which (program, wave) take part in an operation that needs all of a wave's lanes."""
        if self.mask is None:
            return self.members
        active, some = self.by_wave(self.active()), self.active_waves()
        if (absent := some[..., None] & ~active).any():
            program, wave, lane = first_true(absent)
            what = f"skips {what} that lane {active[program, wave].argmax()} of its wave reaches"
            raise self.cohort.finding("divergence", op, (program, wave * self.cohort.wave + lane), what)
        return some

    def defined(self, op: Op, value: Value, use: str, only: Mask = None) -> Lanes:
        """A value that decides what the kernel does, so that garbage in it is a finding."""
        if value in self.marks:
            numbers = marks.origins(self.marks[value]) * self.active() * (True if only is None else only)
            if numbers.any():
                program, thread, _ = at = first_true(numbers != 0)
                raise self.cohort.garbage_finding(op, (program, thread), int(numbers[at]), f"uses garbage as {use}")
        return self.registers[value]
