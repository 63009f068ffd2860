"""Vector clocks: how much of each other wave's work a wave is sure to see.

Each access leaves a stamp with its wave's epoch, which every barrier or atomic ends. An access is
ordered after a stamp if it is the same lane's, or if its own wave's clock has reached that epoch.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tilery.emulator.values import Lanes
from tilery.emulator.watcher import MOST_EPOCHS
from tilery.errors import TileryError

GLOBAL, SCRATCH = 0, 1  # a barrier may order only scratch, so each has its own clocks
FENCED = 2  # the part of SCRATCH that has passed a proxy fence. It travels with the others, but has no epochs.
Releases = dict[Hashable, Lanes]  # what was known to those who last changed each atomic


class Clocks:
    """Those of one cohort. Each lists the waves of the `span` consecutive workgroups that can learn of each other."""

    def __init__(self, first: int, programs: int, waves: int, span: int, engines: int = 0) -> None:
        """The last `engines` of each program's waves work in the background, and meet nobody at barriers."""
        self.known = np.zeros((3, programs, waves, span * waves), np.int32)
        self.own = (first + np.arange(programs))[:, None] % span * waves + np.arange(waves)
        self._meeting = waves - engines
        self.is_engine = np.arange(span * waves) % waves >= self._meeting

    def end_epoch(self, waves: Lanes, memory: slice) -> None:
        """For the (program, wave) flags given. This alone orders the lanes within each of those waves."""
        self._advance(memory, *np.nonzero(waves))

    def _advance(self, memory: slice, program: Any, wave: Any) -> None:
        own = slice(memory.start, FENCED), program, wave, self.own[program, wave]
        self.known[own] += 1
        if self.known[own].max(initial=0) >= MOST_EPOCHS:
            raise TileryError(
                "the emulator follows a wave through up to 2^24 barriers and atomics; run a smaller problem"
            )

    def meet(self, programs: Lanes, memory: slice) -> None:
        """Every wave of each of these programs learns what the others know."""
        known = self.known[memory, :, : self._meeting]
        known[:, programs] = known[:, programs].max(2, keepdims=True)

    def meet_across(self, programs: slice) -> None:
        """The same, between these programs too."""
        known = self.known[:, programs, : self._meeting]
        known[...] = known.max((1, 2), keepdims=True)

    def acquire(self, program: int, wave: int, released: Lanes | None) -> None:
        if released is not None:
            np.maximum(self.known[:, program, wave], released, out=self.known[:, program, wave])

    def release(self, program: int, wave: int) -> Lanes:
        self._advance(slice(None), program, wave)
        return self.known[:, program, wave].copy()
