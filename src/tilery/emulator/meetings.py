"""The interpreter's cases for what lanes do together: barriers and exchanges."""

import numpy as np

from tilery.emulator.clocks import GLOBAL, SCRATCH
from tilery.emulator.values import Lanes
from tilery.emulator.waves import Wait, Waves
from tilery.ir import Op

_MEMORIES = {"all": slice(GLOBAL, None), "scratch": slice(SCRATCH, None)}


def barrier(op: Op, waves: Waves) -> None:
    cohort, (scope, memory) = waves.cohort, op.detail
    here = waves.whole_waves(op, "a barrier")
    cohort.clocks.end_epoch(here, _MEMORIES[memory])
    if scope == "wave":
        return
    cohort.arrived |= here
    cohort.orders_all &= (memory == "all") | ~here.any(1)
    complete: Lanes = cohort.arrived.all(1)
    cohort.clocks.meet(complete & cohort.orders_all, _MEMORIES["all"])
    cohort.clocks.meet(complete & ~cohort.orders_all, _MEMORIES["scratch"])
    cohort.arrived[complete], cohort.orders_all[complete] = False, True
    cohort.barriers_passed[complete] += 1
    cohort.launch.statistics.barriers += int(complete.sum())
    cohort.launch.changes += bool((complete & ~here.all(1)).any())  # other waves go on, and may yet end a spin
    if (early := here & cohort.arrived).any():
        passed = cohort.barriers_passed.copy()
        waves.suspend(early, Wait(op, lambda: cohort.barriers_passed > passed, "waits at a barrier"))


def cluster_barrier(op: Op, waves: Waves) -> None:
    cohort, here = waves.cohort, waves.whole_waves(op, "a cluster's barrier")
    arrived, passed = cohort.background.in_cluster_barrier, cohort.background.cluster_barriers_passed
    cohort.clocks.end_epoch(here, _MEMORIES["all"])
    arrived |= here
    before = passed.copy()
    for first in np.flatnonzero(arrived.reshape(-1, op.detail * cohort.waves).all(1)) * op.detail:
        cohort.clocks.meet_across(programs := slice(first, first + op.detail))
        arrived[programs] = False
        passed[programs] += 1
        cohort.launch.changes += 1
    if (early := here & arrived).any():
        waves.suspend(early, Wait(op, lambda: passed > before, "waits at a cluster's barrier"))


def exchange(op: Op, waves: Waves) -> None:
    cohort = waves.cohort
    waves.whole_waves(op, "an exchange")
    sources = waves.defined(op, op.operands[1], "a lane's number") % cohort.wave
    sources = sources + (np.arange(cohort.threads) // cohort.wave * cohort.wave)[:, None]
    lanes, marked = waves.held(op.operands[0])

    def moved(each: Lanes) -> Lanes:
        return each if each.shape[1] == 1 else np.take_along_axis(each, sources, 1)

    waves.assign(op.results[0], moved(lanes), None if marked is None else moved(marked))
