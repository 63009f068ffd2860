"""The interpreter's cases for TMA, which moves boxes of tensors to and from scratch."""

from collections.abc import Iterator

import numpy as np

from tilery.emulator import mbarriers
from tilery.emulator.background import PIECE, swizzled
from tilery.emulator.clocks import GLOBAL
from tilery.emulator.cohort import Cohort, Place
from tilery.emulator.copies import pointers
from tilery.emulator.groups import Groups
from tilery.emulator.statistics import Traffic
from tilery.emulator.values import Lanes, uniform
from tilery.emulator.waves import Waves
from tilery.formats import i64, tf32
from tilery.ir import Op
from tilery.ir.nvidia_rules import TENSOR_OPERAND, TensorMap

_BOX_ALIGNMENT = 128


def _boxes(op: Op, waves: Waves) -> Iterator[tuple[Place, list[int], Lanes, Lanes, Lanes]]:
    """Each lane's operands, and its box in pieces: their places in scratch and in the tensor, and their sizes."""
    cohort, map, first = waves.cohort, op.detail, TENSOR_OPERAND[op.name]
    for at in range(first):
        pointers(op, waves, at, waves.active(), scratch=True)
    for place, operands in waves.each_lane(op, f"an operand of {op.name}"):
        near, (tensor, *corner), describe = operands[0], operands[first:], cohort.launch.describe
        if near % _BOX_ALIGNMENT or (tensor + corner[0] * map.format.bytes) % PIECE or tensor % PIECE:
            what = f"gives {op.name} {describe(near)} and {describe(tensor)} from {corner}"
            needs = f"but a box must start on a multiple of {_BOX_ALIGNMENT} bytes in scratch, and of 16 in its tensor"
            raise cohort.finding("misaligned", op, place, f"{what}, {needs}", near)
        pieces = swizzled(near + np.arange(0, map.box_bytes, PIECE), map.swizzle)
        addresses, counts = _in_tensor(map, tensor + map.start, corner)
        traffic = cohort.launch.statistics.by_line.setdefault(op.line, Traffic())
        traffic.scratch_bytes += map.box_bytes
        traffic.global_bytes += int(counts.sum())
        yield place, operands, pieces.reshape(1, -1, 1), addresses.reshape(1, -1, 1), counts.reshape(1, -1, 1)


def _in_tensor(map: TensorMap, tensor: int, corner: list[int]) -> tuple[Lanes, Lanes]:
    size, along = map.format.bytes, corner[0] + np.arange(0, map.box[0], PIECE // map.format.bytes)
    addresses = tensor + along * size
    counts = np.clip((map.shape[0] - along) * size, 0, PIECE) * (along >= 0)
    for first, extent, stride, length in zip(corner[1:], map.shape[1:], map.strides, map.box[1:], strict=True):
        indices = first + np.arange(length)[:, None]
        addresses, counts = (
            (indices * stride + addresses).ravel(),
            (((indices >= 0) & (indices < extent)) * counts).ravel(),
        )
    return addresses, counts


def load(op: Op, waves: Waves) -> None:
    cohort, map = waves.cohort, op.detail
    for place, (_, address, *_), pieces, addresses, counts in _boxes(op, waves):
        for program in cohort.cluster_of(place[0]) if op.name == "tensor_multicast" else place[:1]:
            engine = mbarriers.envoy(cohort, place, program, address)
            there = program, engine * cohort.wave
            mbarrier = mbarriers.find(op, cohort, place if program == place[0] else there, address)
            data, marked = cohort.load(op, addresses, counts, PIECE, PIECE, there)
            data = _to_tf32(data.view(np.uint32)) if map.format is tf32 else data
            cohort.store(op, pieces, uniform(PIECE, i64), data, marked, PIECE, there)
            mbarriers.count(op, cohort, mbarrier, (program, engine), 0, -map.box_bytes)


def _to_tf32(bits: Lanes) -> Lanes:
    """To nearest even, as Triton's interpreter models this conversion. The PTX ISA does not name the rounding."""
    finite = bits & 0x7F800000 != 0x7F800000
    return np.where(finite, bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000, bits)


def _stores(cohort: Cohort, program: int, wave: int) -> Groups:
    return Groups(cohort, program, wave, cohort.background.copier("stores", wave))


def store(op: Op, waves: Waves) -> None:
    cohort, known = waves.cohort, waves.cohort.clocks.known[GLOBAL]
    for (program, thread), (_, _, *corner), pieces, addresses, counts in _boxes(op, waves):
        if min(corner) < 0:
            what = f"gives tensor_store the corner {corner}, but only a load may start before its tensor"
            raise cohort.finding("out of bounds", op, (program, thread), what)
        groups = _stores(cohort, program, thread // cohort.wave)
        known[program, groups.engine] = known[program, groups.wave]
        cohort.store(op, addresses, counts, *groups.read(op, pieces), PIECE, groups.place)
        cohort.background.visits[program, groups.own] = groups.committed + 1, op


def commit(_: Op, waves: Waves) -> None:
    for program, wave in np.argwhere(waves.active_waves()).tolist():
        _stores(waves.cohort, program, wave).commit()


def wait(op: Op, waves: Waves) -> None:
    for program, wave in np.argwhere(waves.active_waves()).tolist():
        _stores(waves.cohort, program, wave).wait(op.detail)
