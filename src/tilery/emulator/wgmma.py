"""The interpreter's cases for wgmma. Descriptors are decoded from their bits, by the PTX ISA's canonical layouts.

A held accumulator has one more element than its type says: the number of the last group that writes it.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from tilery import numerics
from tilery.emulator import marks
from tilery.emulator.background import PIECE, swizzled
from tilery.emulator.cohort import Cohort
from tilery.emulator.fragments import holding
from tilery.emulator.groups import Groups
from tilery.emulator.mbarriers import require_space, whole_warpgroups
from tilery.emulator.values import Lanes, dtype_of, unsigned
from tilery.emulator.watcher import REGION_SHIFT
from tilery.emulator.waves import Waves
from tilery.errors import TileryError
from tilery.ir import Op
from tilery.ir.nvidia_rules import WARPGROUP, Wgmma

_SWIZZLES = (0, 128, 64, 32)
_WAVES = 4  # in a warpgroup


def scratch_address(op: Op, waves: Waves) -> None:
    addresses = waves.defined(op, op.operands[0], "an address")
    require_space(op, waves.cohort, addresses, waves.active(), scratch=True)
    waves.assign(op.results[0], (addresses & (1 << REGION_SHIFT - 1) - 1).astype(np.uint64))


@lru_cache(maxsize=1024)
def piece_addresses(descriptor: int, extent: int, k: int, size: int, transposed: bool) -> Lanes:
    """Where each 16 bytes of a factor are: as (M or N, pieces of K), or if transposed as (K, pieces of M or N)."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    swizzle = _SWIZZLES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise TileryError("the emulator does not model a descriptor's base offset; align the matrix to 1024 bytes")
    rows, pieces = (k, extent * size // PIECE) if transposed else (extent, k * size // PIECE)
    row, piece = np.arange(rows)[:, None], np.arange(pieces)
    if not swizzle:
        down, across = (leading, stride) if transposed else (stride, leading)
        return start + row % 8 * PIECE + row // 8 * down + piece * across
    along = piece * PIECE % swizzle + piece * PIECE // swizzle * leading if transposed else piece * PIECE
    return swizzled(start + row % 8 * swizzle + row // 8 * stride + along, swizzle)


def _groups(cohort: Cohort, program: int, wave: int) -> Groups:
    return Groups(cohort, program, wave, cohort.background.multiplier(wave))


def _in_scratch(cohort: Cohort, pieces: Lanes) -> Lanes:
    """As emulated addresses, in the allocation that holds the first."""
    first, areas = int(pieces.flat[0]), cohort.launch.areas[cohort.launch.first_scratch :] or cohort.launch.areas[:1]
    return pieces + next((x for x in areas if 0 <= first - (x.start - x.origin) < x.size), areas[0]).origin


def _factor(op: Op, waves: Waves, detail: Wgmma, side: int, program: int, members: list[int]) -> tuple[Lanes, Lanes]:
    """The codes of A or of B's transpose, and the marks of each row. Each wave of `members` reads all of it."""
    cohort, instruction, transposed = (
        waves.cohort,
        detail.instruction,
        detail.transposed_b if side else detail.transposed_a,
    )
    given = np.broadcast_to(waves.defined(op, op.operands[side], "a descriptor"), waves.active().shape)
    descriptors = waves.by_wave(given)[program, members]
    for wave, lane in np.argwhere(descriptors != descriptors[0, 0]).tolist()[:1]:
        what = "gives wgmma another descriptor than the rest of its warpgroup; they must agree"
        raise cohort.finding("disagreement", op, (program, members[wave] * cohort.wave + lane), what)
    size, extent = instruction.a.format.bytes, (instruction.m, instruction.n)[side]
    pieces = piece_addresses(int(descriptors[0, 0]), extent, instruction.k, size, transposed)
    addresses = _in_scratch(cohort, pieces)
    data, marked = [_groups(cohort, program, wave).read(op, addresses) for wave in members][-1]

    def matrix(bytes: Lanes) -> Lanes:
        codes = bytes.view(unsigned(size)).reshape(len(pieces), -1)
        return codes.T if transposed else codes

    return matrix(data), np.zeros(extent, np.uint8) if marked is None else marks.origins(matrix(marked).copy()).max(1)


def _warpgroups(here: Lanes) -> Iterator[tuple[int, int, list[int]]]:
    """Each program and warpgroup that takes part, with those of its waves that are here."""
    for program, group in np.argwhere(here.reshape(len(here), -1, _WAVES).any(2)).tolist():
        yield program, group, [wave for wave in range(group * _WAVES, (group + 1) * _WAVES) if here[program, wave]]


def waited_factor(op: Op, waves: Waves) -> tuple[Lanes, Lanes]:
    """B and its marks in each warpgroup, for an `mma`, which commits and waits at once."""
    instruction, cohort = op.detail, waves.cohort
    detail = Wgmma(instruction, transposed_b=bool(instruction.setting("trans_b")))
    shape = cohort.programs, cohort.waves // _WAVES, instruction.k, instruction.n
    codes, marked = np.zeros(shape, unsigned(instruction.b.format.bytes)), np.zeros(shape, np.uint8)
    for program, group, members in _warpgroups(whole_warpgroups(op, waves)):
        columns, marked[program, group] = _factor(op, waves, detail, 1, program, members)
        codes[program, group] = columns.T
    commit(op, waves)
    wait(op, waves, 0)
    return codes.reshape(-1, *shape[2:]), marked.reshape(-1, *shape[2:])


def multiply(op: Op, waves: Waves) -> None:
    cohort, here = waves.cohort, whole_warpgroups(op, waves)
    for program, wave in np.argwhere(here & cohort.background.unfenced).tolist()[:1]:
        what = "starts a wgmma with no wgmma_fence since it made or read an accumulator"
        raise cohort.finding("race", op, (program, wave * cohort.wave), what)
    shape = cohort.programs, cohort.threads, op.results[0].type.width + 1
    sums, marked = (np.broadcast_to(0 if each is None else each, shape) for each in waves.held(op.operands[2]))
    sums, marked = sums.astype(np.uint32), marked.astype(np.uint32)
    for program, group, members in _warpgroups(here):
        a, b = (_factor(op, waves, op.detail, side, program, members) for side in (0, 1))
        part = program, slice(group * WARPGROUP, (group + 1) * WARPGROUP), slice(-1)
        sums[part], marked[part] = _product(op.detail, cohort, a, b, sums[part], marked[part])
        for wave in members:
            waves.by_wave(sums[..., -1])[program, wave] = _groups(cohort, program, wave).committed + 1
    waves.assign(op.results[0], sums, marked)
    instruction, statistics, issued = op.detail.instruction, cohort.launch.statistics, int(here.sum())
    statistics.matrix_instructions += issued // _WAVES
    statistics.multiply_adds += issued * instruction.m * instruction.n * instruction.k // _WAVES


def _product(
    detail: Wgmma, cohort: Cohort, a: tuple[Lanes, Lanes], b: tuple[Lanes, Lanes], sums: Lanes, marked: Lanes
) -> tuple[Lanes, Lanes]:
    held, target = holding(detail.instruction, "C"), cohort.launch.function.target
    c = held.codes((sums * detail.accumulates).reshape(1, -1).view(np.uint8)).reshape(1, *held.shape)
    d = numerics.multiply_add(detail.instruction, target, a[0][None], b[0].T[None], c)
    marked = marked * detail.accumulates
    if a[1].any() or b[1].any():
        spoiled = marks.spread(np.maximum(a[1][:, None], b[1]), 4)
        marked = np.maximum(marked, held.registers(spoiled.reshape(1, -1)).reshape(sums.shape))
    return held.registers(d.reshape(1, -1)).reshape(sums.shape), marked


def hold(op: Op, waves: Waves) -> None:
    def numbered(lanes: Lanes) -> Lanes:
        return np.pad(lanes.view(np.uint32), ((0, 0), (0, 0), (0, 1)))

    lanes, marked = waves.held(op.operands[0])
    waves.assign(op.results[0], numbered(lanes), None if marked is None else numbered(marked))
    waves.cohort.background.unfenced |= waves.active_waves()


def read(op: Op, waves: Waves) -> None:
    cohort, (sums, marked), piece = waves.cohort, waves.held(op.operands[0]), slice(4 * op.detail, 4 * op.detail + 4)
    newest = waves.by_wave(sums[..., -1:] * waves.active()).max(2)
    for program, wave in np.argwhere(newest).tolist():
        if newest[program, wave] > _groups(cohort, program, wave).awaited:
            what = "reads an accumulator that a wgmma may still be writing; commit that wgmma and wait for its group"
            raise cohort.finding("race", op, (program, wave * cohort.wave), what)
    lanes = sums[..., piece].copy().view(dtype_of(op.results[0].type.format))
    waves.assign(op.results[0], lanes, None if marked is None else marked[..., piece].copy())
    cohort.background.unfenced |= waves.active_waves()


def fence(op: Op, waves: Waves) -> None:
    waves.cohort.background.unfenced &= ~whole_warpgroups(op, waves)


def commit(op: Op, waves: Waves) -> None:
    for program, wave in np.argwhere(whole_warpgroups(op, waves)).tolist():
        _groups(waves.cohort, program, wave).commit()


def wait(op: Op, waves: Waves, left: int | None = None) -> None:
    for program, wave in np.argwhere(whole_warpgroups(op, waves)).tolist():
        _groups(waves.cohort, program, wave).wait(op.detail if left is None else left)
