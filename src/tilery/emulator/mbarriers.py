"""The interpreter's cases for mbarriers, the proxy fence, and trading registers."""

from collections.abc import Hashable

import numpy as np

from tilery.emulator.background import Mbarrier
from tilery.emulator.clocks import FENCED, SCRATCH
from tilery.emulator.cohort import Cohort, Place
from tilery.emulator.values import Lanes, element_at, uniform
from tilery.emulator.watcher import REGION_SHIFT
from tilery.emulator.waves import Wait, Waves
from tilery.formats import i64, pointer
from tilery.ir import Op
from tilery.ir.nvidia_rules import WARPGROUP

_BYTES = 8


def require_space(op: Op, cohort: Cohort, addresses: Lanes, active: Lanes, scratch: bool) -> None:
    """These instructions name their memory, so a pointer into the other one means nothing to them."""
    wrong = active & ((addresses >> REGION_SHIFT >= cohort.launch.first_scratch) != scratch)
    for program, thread, _ in np.argwhere(wrong).tolist()[:1]:
        address = element_at(addresses, program, thread).item()
        what = (
            f"gives {op.name} {cohort.launch.describe(address)}, which is not in {'scratch' if scratch else 'global'}"
        )
        raise cohort.finding("out of bounds", op, (program, thread), f"{what} memory", address)


def init(op: Op, waves: Waves) -> None:
    cohort = waves.cohort
    require_space(op, cohort, waves.defined(op, op.operands[0], "an address"), waves.active(), scratch=True)
    for place, (address,) in waves.each_lane(op, "an mbarrier's address"):
        cohort.store(op, uniform(address, pointer), uniform(_BYTES, i64), uniform(0, i64), None, _BYTES, place)
        nothing = np.zeros_like(cohort.clocks.known[:, 0, 0])
        cohort.background.mbarriers[place[0], address] = Mbarrier(place[0], op.detail, op.detail, nothing)


def find(op: Op, cohort: Cohort, place: Place, address: int) -> Mbarrier:
    """It is read like any memory, so that a use must be ordered after its initialisation."""
    cohort.load(op, uniform(address, pointer), uniform(_BYTES, i64), _BYTES, _BYTES, place)
    if (place[0], address) not in cohort.background.mbarriers:
        what = f"uses {cohort.launch.describe(address)} as an mbarrier before any mbarrier_init"
        raise cohort.finding("uninitialised", op, place, what, address)
    return cohort.background.mbarriers[place[0], address]


def envoy(cohort: Cohort, place: Place, program: int, channel: Hashable) -> int:
    """The engine that acts for a lane in a workgroup of its cluster, knowing what that lane knows."""
    engine = cohort.background.copier(channel, place[0] % cohort.launch.cluster)
    cohort.clocks.acquire(program, engine, cohort.clocks.release(place[0], place[1] // cohort.wave))
    return engine


def count(op: Op, cohort: Cohort, mbarrier: Mbarrier, wave: tuple[int, int], arrivals: int, bytes: int) -> None:
    """What a program's wave or engine has done so far becomes visible to those who wait for this phase."""
    released, whose = cohort.clocks.release(*wave), int(cohort.clocks.own[wave])
    np.maximum(mbarrier.gathered, released, out=mbarrier.gathered)
    cohort.background.visits[mbarrier.program, whose] = released[SCRATCH, whose], op
    mbarrier.pending -= arrivals
    mbarrier.bytes += bytes
    cohort.launch.changes += 1
    if not (mbarrier.pending or mbarrier.bytes):
        mbarrier.released, mbarrier.pending, mbarrier.seen = mbarrier.gathered.copy(), mbarrier.expected, False
        mbarrier.phase += 1


def arrive(op: Op, waves: Waves) -> None:
    cohort = waves.cohort
    for place, (address, *rank) in waves.each_lane(op, "an mbarrier's address"):
        mbarrier = find(op, cohort, _in_rank(op, cohort, place, *rank) if rank else place, address)
        named = cohort.launch.describe(address)
        if not mbarrier.pending:
            what = f"arrives at {named}, whose phase has had its {mbarrier.expected} and awaits {mbarrier.bytes} bytes"
            raise cohort.finding("race", op, place, what, address)
        if not mbarrier.seen:
            what = f"arrives at {named} for phase {mbarrier.phase}, but nobody has waited for the one before"
            raise cohort.finding("race", op, place, what, address)
        count(op, cohort, mbarrier, (place[0], place[1] // cohort.wave), 1, op.detail or 0)


def _in_rank(op: Op, cohort: Cohort, place: Place, rank: int) -> Place:
    if not 0 <= rank < cohort.launch.cluster:
        raise cohort.finding("out of bounds", op, place, f"names rank {rank} in a cluster of {cohort.launch.cluster}")
    program = cohort.cluster_of(place[0])[rank]
    return program, envoy(cohort, place, program, "arrivals") * cohort.wave


def wait(op: Op, waves: Waves) -> None:
    cohort, active = waves.cohort, waves.active()
    addresses, parities = (waves.defined(op, each, "an operand of mbarrier_wait") for each in op.operands)
    waiting: dict[tuple[int, int, int], Mbarrier] = {}
    here = waves.active_waves()
    keys = waves.by_wave(np.where(active, 2 * addresses + parities, 0))
    for program, wave in np.argwhere(here).tolist():
        for key, lane in zip(*np.unique(keys[program, wave], return_index=True), strict=True):
            if key:
                place = program, wave * cohort.wave + int(lane)
                waiting[program, wave, int(key)] = find(op, cohort, place, int(key) // 2)

    def is_over() -> Lanes:
        ready = np.ones_like(here)
        for (program, wave, key), mbarrier in list(waiting.items()):
            if mbarrier.phase % 2 == key % 2:
                ready[program, wave] = False
            else:
                cohort.clocks.acquire(program, wave, mbarrier.released)
                mbarrier.seen = True
                del waiting[program, wave, key]
        return ready

    if (late := ~is_over()).any():
        waves.suspend(late, Wait(op, is_over, "waits for an mbarrier's phase that never ends"))


def proxy_fence(op: Op, waves: Waves) -> None:
    clocks = waves.cohort.clocks
    here = waves.active_waves()
    clocks.end_epoch(here, slice(SCRATCH, None))
    at = np.nonzero(here)
    clocks.known[FENCED][at] = clocks.known[SCRATCH][at]


def whole_warpgroups(op: Op, waves: Waves) -> Lanes:
    """Which (program, wave) take part. A wave that is merely waiting elsewhere may yet come."""
    here, size = waves.whole_waves(op, op.name), WARPGROUP // waves.cohort.wave
    wanted = np.repeat(here.reshape(len(here), -1, size).any(2), size, 1)
    for program, wave in np.argwhere(wanted & waves.members & ~here).tolist()[:1]:
        what = f"skips {op.name}, which another wave of its warpgroup reaches"
        raise waves.cohort.finding("divergence", op, (program, wave * waves.cohort.wave), what)
    return here


def trade_registers(op: Op, waves: Waves) -> None:
    cohort, waiting = waves.cohort, whole_warpgroups(op, waves).copy()
    owned, spare = cohort.background.registers, cohort.background.spare_registers

    def is_over() -> Lanes:
        for program, wave in np.argwhere(waiting).tolist():
            if (more := op.detail - owned[program, wave]) <= spare[program]:
                spare[program] -= more
                owned[program, wave], waiting[program, wave] = op.detail, False
                cohort.launch.changes += 1
        return ~waiting

    if (late := ~is_over()).any():
        waves.suspend(late, Wait(op, is_over, "waits for registers that no warpgroup releases"))
