"""NVIDIA's engines that work beside the waves: what they remember, and how they reach scratch.

An engine is an extra wave in the clocks: one for each wave's wgmmas, one for its tensor stores, and
one for the copies that each mbarrier counts from each workgroup. Its work is done as soon as it is
issued, but nobody is ordered after that work until they have waited for it. So touching its memory
too early is a race like any other.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilery.emulator.values import Lanes
from tilery.errors import TileryError
from tilery.ir import Function, Op
from tilery.ir.nvidia_rules import TENSOR_OPERAND, first_registers

if TYPE_CHECKING:
    from tilery.emulator.cohort import Cohort

PIECE = 16  # bytes that a swizzle moves together
MOST_COPIERS = 32
_ENGINES_OPS = {"wgmma", "wgmma_commit", "wgmma_wait", "wgmma_read", "store_commit", "store_wait", "cluster_barrier"}


def engine_waves(function: Function) -> int:
    if function.target.architecture != "nvidia":
        return 0
    uses = any(
        op.name in _ENGINES_OPS or op.name in TENSOR_OPERAND or _takes_descriptor(op) for op in function.body.walk()
    )
    return (function.waves + MOST_COPIERS) * uses


def _takes_descriptor(op: Op) -> bool:
    return op.name == "mma" and op.detail.b.passing == "descriptor"


def swizzled(addresses: Lanes, row_bytes: int) -> Lanes:
    """From bit 4 up, one bit for 32-byte rows, two for 64 and three for 128 are XORed with those from bit 7 up."""
    return addresses ^ (addresses >> 3 & max(row_bytes - PIECE, 0))


class Copy(NamedTuple):
    """One cp.async of many lanes, which lands only when they wait for it."""

    op: Op
    to: Lanes
    data: Lanes
    marks: Lanes | None
    group: Lanes
    flying: Lanes


@dataclass
class Mbarrier:
    program: int
    expected: int  # arrivals in each phase
    pending: int
    gathered: Lanes  # the clocks of all who have arrived
    released: Lanes | None = None  # the same, when the last phase ended
    bytes: int = 0  # announced, less those that have landed
    phase: int = 0
    seen: bool = True  # whether anyone has waited for the last phase


class Background:
    def __init__(self, cohort: Cohort) -> None:
        function, shape = cohort.launch.function, (cohort.programs, cohort.waves)
        self.copies: list[Copy] = []
        self.copy_groups = np.zeros((cohort.programs, cohort.threads, 1), np.int64)
        self.mbarriers: dict[tuple[int, int], Mbarrier] = {}  # by program and address
        self.unfenced = np.ones(shape, bool)  # waves that have touched an accumulator since their wgmma_fence
        self.registers = np.full(shape, first_registers(function))
        self.spare_registers = np.zeros(cohort.programs, np.int64)
        self.in_cluster_barrier = np.zeros(shape, bool)
        self.cluster_barriers_passed = np.zeros((cohort.programs, 1), np.int64)
        # The last use of each program's scratch by an engine or a wave from outside: by their place in the clocks.
        self.visits: dict[tuple[int, int], tuple[int, Op]] = {}
        self._waves = cohort.waves
        self._copiers: dict[Hashable, int] = {}

    def multiplier(self, wave: int) -> int:
        return self._waves + wave

    def copier(self, *channel: Hashable) -> int:
        if channel not in self._copiers and len(self._copiers) == MOST_COPIERS:
            raise TileryError(
                f"the emulator follows at most {MOST_COPIERS} mbarriers that count copies and waves that store"
            )
        return 2 * self._waves + self._copiers.setdefault(channel, len(self._copiers))
