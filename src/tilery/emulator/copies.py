"""The interpreter's cases for NVIDIA's ways of moving tiles: ldmatrix, cp.async and TMA."""

from __future__ import annotations

import numpy as np

from tilery.emulator import mbarriers
from tilery.emulator.background import PIECE, Copy, swizzled
from tilery.emulator.cohort import Cohort, Place
from tilery.emulator.mbarriers import require_space
from tilery.emulator.statistics import Traffic
from tilery.emulator.traffic import count_traffic
from tilery.emulator.values import Lanes, uniform
from tilery.emulator.waves import Waves
from tilery.formats import i64, tf32
from tilery.ir import Op
from tilery.ir.nvidia_rules import TensorMap

_BOX_ALIGNMENT = 128


def _pointers(op: Op, waves: Waves, at: int, active: Lanes, scratch: bool) -> Lanes:
    addresses = waves.defined(op, op.operands[at], "an address", active)
    require_space(op, waves.cohort, addresses, active, scratch)
    return addresses


def load_matrices(op: Op, waves: Waves) -> None:
    cohort, (count, transposed) = waves.cohort, op.detail
    waves.whole_waves(op, "an ldmatrix")
    # Before sm_80, even the lanes whose rows are not used must give valid addresses.
    rows = 8 * count if "sm_80" in cohort.launch.function.target.features else cohort.wave
    active = waves.active() & (np.arange(cohort.threads) % cohort.wave < rows)[:, None]
    addresses = _pointers(op, waves, 0, active, scratch=True)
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
    to, source = _pointers(op, waves, 0, active, scratch=True), _pointers(op, waves, 1, counts > 0, scratch=False)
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


def tensor_load(op: Op, waves: Waves) -> None:
    cohort, map = waves.cohort, op.detail
    for at in (0, 1):
        _pointers(op, waves, at, waves.active(), scratch=True)
    for place, (to, address, tensor, *corner) in waves.each_lane(op, "an operand of tensor_load"):
        mbarrier, program = mbarriers.find(op, cohort, place, address), place[0]
        if to % _BOX_ALIGNMENT or (tensor + corner[0] * map.format.bytes) % PIECE or tensor % PIECE:
            what = f"gives tensor_load {cohort.launch.describe(to)} and {cohort.launch.describe(tensor)} from {corner}"
            needs = f"but a box must start on a multiple of {_BOX_ALIGNMENT} bytes in scratch, and of 16 in its tensor"
            raise cohort.finding("misaligned", op, place, f"{what}, {needs}", to)
        engine = cohort.background.copier(address)
        cohort.clocks.acquire(program, engine, cohort.clocks.release(program, place[1] // cohort.wave))
        data, marked = _box(op, cohort, (program, engine * cohort.wave), tensor, corner)
        pieces = swizzled(to + np.arange(0, map.box_bytes, PIECE), map.swizzle).reshape(1, -1, 1)
        cohort.store(op, pieces, uniform(PIECE, i64), data, marked, PIECE, (program, engine * cohort.wave))
        mbarriers.count(cohort, mbarrier, program, engine, 0, -map.box_bytes)
        traffic = cohort.launch.statistics.by_line.setdefault(op.line, Traffic())
        traffic.scratch_bytes += map.box_bytes


def _box(op: Op, cohort: Cohort, engine: Place, tensor: int, corner: list[int]) -> tuple[Lanes, Lanes | None]:
    """Its bytes and their marks, in pieces."""
    map: TensorMap = op.detail
    size, along = map.format.bytes, corner[0] + np.arange(0, map.box[0], PIECE // map.format.bytes)
    addresses = tensor + along * size
    counts = np.clip((map.shape[0] - along) * size, 0, PIECE) * (along >= 0)
    for first, extent, stride, length in zip(corner[1:], map.shape[1:], map.strides, map.box[1:], strict=True):
        indices = first + np.arange(length)[:, None]
        addresses, counts = (
            (indices * stride + addresses).ravel(),
            (((indices >= 0) & (indices < extent)) * counts).ravel(),
        )
    data, marked = cohort.load(op, addresses.reshape(1, -1, 1), counts.reshape(1, -1, 1), PIECE, PIECE, engine)
    cohort.launch.statistics.by_line.setdefault(op.line, Traffic()).global_bytes += int(counts.sum())
    return (_to_tf32(data.view(np.uint32)) if map.format is tf32 else data), marked


def _to_tf32(bits: Lanes) -> Lanes:
    """To nearest even, as Triton's interpreter models this conversion. The PTX ISA does not name the rounding."""
    finite = bits & 0x7F800000 != 0x7F800000
    return np.where(finite, bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000, bits)
