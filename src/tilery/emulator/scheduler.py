"""Running a grid: cohort after cohort, and within each, whichever agents can go on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilery.emulator.background import engine_waves
from tilery.emulator.cohort import Cohort, shadowed_scratch
from tilery.emulator.findings import finding, with_cause
from tilery.emulator.launch import Launch
from tilery.emulator.progress import showing_progress
from tilery.emulator.statistics import Statistics, record
from tilery.emulator.steps import Program
from tilery.emulator.watcher import MOST_THREADS
from tilery.emulator.waves import Waves
from tilery.errors import TileryError
from tilery.ir import Function, verify
from tilery.ir.nvidia_rules import cluster_size

COHORT_LANES, COHORT_PROGRAMS = 4096, 256  # enough to hide Python's cost, and few enough for the caches
COHORT_SCRATCH = 1 << 29  # mostly untouched, but it counts against a limit on address space
MOST_ATOMIC_WAVES = 1 << 14  # each has a clock that lists all the others


def run(
    function: Function, arguments: Sequence[Any] | Mapping[str, Any], programs: int = 1, *, multiply_adds: int = 0
) -> Statistics:
    """Run a traced kernel's `programs`, and raise a `Finding` at its first fault.

    A pointer's argument is a NumPy array or a `Buffer`, which changes only if all goes well.
    `multiply_adds`, if given, is about how many the whole run does, for the progress bar.
    """
    if not (isinstance(function, Function) and function.is_kernel):
        raise TileryError("the emulator runs a kernel from lang.trace, or a compiled matmul's .function")
    verify(function)
    program = Program(function)
    most = MOST_THREADS // (function.threads + engine_waves(function) * function.target.wave)
    if any(op.name == "atomic" for op in function.body.walk()):
        most = MOST_ATOMIC_WAVES // function.waves
    if isinstance(programs, bool) or not isinstance(programs, int | np.integer) or not 0 <= programs <= most:
        raise TileryError(f"the emulator runs from 0 to {most} programs of this kernel, not {programs!r}")
    if programs % (size := cluster_size(function)):
        raise TileryError(f"this kernel runs in clusters of {size} programs, so it cannot run {programs}")
    try:
        launch = Launch(function, arguments, int(programs))
        with np.errstate(all="ignore"), showing_progress(launch, multiply_adds):
            _schedule(launch, _cohorts(launch, program))
        _require_results(launch)
    except MemoryError:
        raise TileryError(f"memory ran out while emulating {function.name}; use smaller arrays or tiles") from None
    for buffer in launch.buffers.values():
        buffer.write_back()
    return record(launch.statistics)


def _cohorts(launch: Launch, program: Program) -> Iterator[Cohort]:
    function = launch.function
    fitting = COHORT_SCRATCH // max(shadowed_scratch(function), 1)
    size = max(1, min(COHORT_PROGRAMS, COHORT_LANES // function.threads, fitting) // launch.cluster) * launch.cluster
    for first in range(0, launch.programs, size):
        cohort = Cohort(launch, first, min(size, launch.programs - first))
        cohort.agents.append(Waves(cohort, program.steps, program.constants | launch.arguments))
        yield cohort


def _schedule(launch: Launch, later: Iterator[Cohort]) -> None:
    """Another cohort starts when those that are running change nothing, since they may be waiting for it."""
    running: list[Cohort] = []
    while True:
        changes = launch.changes
        moved = [agent.advance() for cohort in running for agent in list(cohort.agents)]
        for cohort in running:
            cohort.agents[:] = (agent for agent in cohort.agents if not agent.is_done)
            if not cohort.agents:
                cohort.require_settled()
                launch.statistics.programs += cohort.programs
        running = [cohort for cohort in running if cohort.agents]
        launch.tick()
        if running and (launch.changes != changes or (any(moved) and not launch.has_atomics)):
            continue
        if not any(moved):
            _require_hope(running, for_good=False)
        if following := next(later, None):
            running.append(following)
        elif not running:
            return
        elif not any(moved):
            _require_hope(running, for_good=True)


def _require_hope(running: list[Cohort], for_good: bool) -> None:
    stuck = [error for cohort in running for agent in cohort.agents if (error := agent.stuck(for_good))]
    if stuck:
        others = {error.line: error for error in stuck[::-1] if for_good and error.line != stuck[0].line}
        for other in others.values():
            with_cause(stuck[0], f"while {str(other).partition(': ')[2]}")
        raise stuck[0]


def _require_results(launch: Launch) -> None:
    for name, buffer in launch.buffers.items():
        if buffer.role == "output" and (index := buffer.first_unwritten()) is not None:
            offset = sum(at * stride for at, stride in zip(index, buffer.array.strides, strict=True))
            what = f"no lane writes {name}{list(index)}, at {name}{offset:+}"
            raise finding(launch.function, "uninitialised", None, None, what, f"{name}{offset:+}")
