"""The interpreter's cases for NVIDIA's ways of moving tiles: ldmatrix and cp.async."""

import numpy as np

from tilery.emulator.background import PIECE, Copy
from tilery.emulator.mbarriers import require_space
from tilery.emulator.traffic import count_traffic
from tilery.emulator.values import Lanes
from tilery.emulator.waves import Waves
from tilery.ir import Op


def pointers(op: Op, waves: Waves, at: int, active: Lanes, scratch: bool) -> Lanes:
    addresses = waves.defined(op, op.operands[at], "an address", active)
    require_space(op, waves.cohort, addresses, active, scratch)
    return addresses


def load_matrices(op: Op, waves: Waves) -> None:
    cohort, (count, transposed) = waves.cohort, op.detail
    waves.whole_waves(op, "an ldmatrix")
    # Before sm_80, even the lanes whose rows are not used must give valid addresses.
    rows = 8 * count if "sm_80" in cohort.launch.function.target.features else cohort.wave
    active = waves.active() & (np.arange(cohort.threads) % cohort.wave < rows)[:, None]
    addresses = pointers(op, waves, 0, active, scratch=True)
    count_traffic(cohort, op, addresses, active * PIECE, PIECE)

    def dealt(bytes: Lanes) -> Lanes:
        matrices = bytes.view(np.uint16).reshape(-1, 4, 8, 8)[:, :count]
        pairs = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices).view(np.uint32)
        return np.ascontiguousarray(pairs.reshape(-1, count, 32).swapaxes(1, 2)).reshape(cohort.programs, -1, count)

    data, marked = cohort.load(op, addresses, active * PIECE, PIECE, PIECE)
    waves.assign(op.results[0], dealt(data), None if marked is None else dealt(marked))


def copy_async(op: Op, waves: Waves) -> None:
    cohort, size, active = waves.cohort, op.detail, waves.active()
    counts = (
        active * np.clip(waves.defined(op, op.operands[2], "a count"), 0, size) if op.operands[2:] else active * size
    )
    to, source = pointers(op, waves, 0, active, scratch=True), pointers(op, waves, 1, counts > 0, scratch=False)
    count_traffic(cohort, op, source, counts, size)
    count_traffic(cohort, op, to, active * size, size)
    data, marked = cohort.load(op, source, counts, size, size)
    cohort.store(op, to, active * size, data, np.full((1, 1, size), cohort.launch.origin(op), np.uint8), size)
    cohort.background.copies.append(Copy(op, to, data, marked, cohort.background.copy_groups.copy(), active.copy()))


def copy_commit(_: Op, waves: Waves) -> None:
    waves.cohort.background.copy_groups += waves.active()


def copy_wait(op: Op, waves: Waves) -> None:
    cohort, background = waves.cohort, waves.cohort.background
    for copy in background.copies:
        if (landing := copy.flying & waves.active() & (copy.group < background.copy_groups - op.detail)).any():
            cohort.store(copy.op, copy.to, landing * copy.op.detail, copy.data, copy.marks, copy.op.detail)
            copy.flying[landing] = False
    background.copies = [copy for copy in background.copies if copy.flying.any()]
