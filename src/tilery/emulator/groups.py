"""Engines whose work a wave commits in groups and then waits for: wgmma, and TMA's stores. Each group is an epoch."""

from typing import NamedTuple

import numpy as np

from tilery.emulator.background import PIECE
from tilery.emulator.clocks import FENCED, SCRATCH
from tilery.emulator.cohort import Cohort, Place
from tilery.emulator.findings import Finding, with_cause
from tilery.emulator.values import Lanes, uniform
from tilery.formats import i64
from tilery.ir import Op


class Groups(NamedTuple):
    cohort: Cohort
    program: int
    wave: int
    engine: int

    @property
    def place(self) -> Place:
        return self.program, self.engine * self.cohort.wave

    @property
    def own(self) -> int:
        """The engine's place in the clocks."""
        return int(self.cohort.clocks.own[self.program, self.engine])

    @property
    def committed(self) -> int:
        return int(self._clock(self.engine)[self.own])

    @property
    def awaited(self) -> int:
        return int(self._clock(self.wave)[self.own])

    def _clock(self, wave: int) -> Lanes:
        return self.cohort.clocks.known[SCRATCH, self.program, wave]

    def commit(self) -> None:
        self._clock(self.engine)[self.own] += 1

    def wait(self, left: int) -> None:
        self._clock(self.wave)[self.own] = max(self.awaited, self.committed - left)

    def read(self, op: Op, addresses: Lanes) -> tuple[Lanes, Lanes | None]:
        """Pieces of scratch. The engine follows plain stores only as far as a proxy fence has passed them on."""
        clocks, clock, committed = self.cohort.clocks, self._clock(self.engine), self.committed
        arguments = op, addresses.reshape(1, -1, 1), uniform(PIECE, i64), PIECE, PIECE, self.place
        clock[:] = np.where(clocks.is_engine, self._clock(self.wave), clocks.known[FENCED, self.program, self.wave])
        clock[self.own] = committed
        try:
            return self.cohort.load(*arguments)
        except Finding as error:
            if error.kind != "race":
                raise
            clock[:] = np.maximum(clock, self._clock(self.wave))
            self.cohort.load(*arguments)  # raises if no fence would have helped
            cause = "A barrier is not enough: wgmma and TMA see plain stores only after a proxy_fence"
            raise with_cause(error, cause) from None
