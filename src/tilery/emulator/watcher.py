"""One load or store of a whole cohort, with every check on it: a tile-language kernel for the host.

An emulated address is a region's number, shifted up, plus a place within it. So a pointer that
strays from its array lands in no other. A region that several lanes may write has, for each byte,
the stamp of its last store and of two loads: the last, and the most distant not ordered before that.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from tilery import lang as tl
from tilery.catalog import Target
from tilery.emulator.buffers import DEFINED, UNWRITTEN
from tilery.ir import Function
from tilery.runtime.entry import Door, door
from tilery.runtime.host import real_host
from tilery.runtime.jit import compiled

REGION_SHIFT = 48
# A stamp, from its low bits: the source line's number, whether it was atomic, the epoch, and the thread of the grid.
ATOMIC, EPOCH_SHIFT, THREAD_SHIFT = 1 << 11, 12, 36
MOST_SITES, MOST_EPOCHS, MOST_THREADS = ATOMIC - 1, (1 << THREAD_SHIFT - EPOCH_SHIFT) - 1, 1 << 63 - THREAD_SHIFT


class Region[Word: (int, tl.Tile)](NamedTuple):
    start: Word  # the emulated address of its lowest byte
    size: Word
    step: Word  # bytes from one program's copy to the next: 0 unless it is scratch
    is_writable: Word
    takes_garbage: Word
    data: Word
    state: Word
    stores: Word  # null where there can be no race
    loads: Word
    clocks: Word


class Grid[Word: (int, tl.Tile)](NamedTuple):
    regions: Word
    first_program: Word  # of the cohort
    threads: Word
    wave_shift: Word
    clock_length: Word


class Fault(IntEnum):
    NONE = 0
    OUTSIDE = 1
    MISALIGNED = 2
    READ_ONLY = 3
    GARBAGE = 4
    AFTER_STORE = 5
    AFTER_LOAD = 6


class Report[Word: (int, tl.Tile)](NamedTuple):
    fault: Word  # the first
    program: Word
    thread: Word
    address: Word
    other: Word  # the stamp that it raced with, or the mark of the garbage
    has_marks: Word


# The last four are arrays of (program, row), each followed by its two strides. Rows are lanes, or those of a tile.
_POINTERS = ("grid", "report", "addresses", "counts", "data", "marks")
_NUMBERS = ("program", "programs", "thread", "rows", "rows_are_lanes", "alignment", "site")
_PARAMS = (*_POINTERS[:2], *_NUMBERS, *(name + part for name in _POINTERS[2:] for part in ("", "_down", "_across")))


@cache
def watcher(stores: bool) -> Door:
    """A function of `_PARAMS`. The grid's regions follow it in memory."""
    return door(compiled("watch", _trace, stores, real_host()), 0, 1, range(len(_PARAMS)), ())


def _trace(stores: bool, target: Target) -> Function:
    def watch(**given: tl.Tile) -> None:
        grid = Grid(*(tl.peek(given["grid"] + 8 * at) for at in range(len(Grid._fields))))
        for down in tl.range(given["programs"]):
            for across in tl.range(given["rows"]):
                _Lane(stores, grid, given, down, across).access()

    return tl.trace(watch, target, {name: tl.pointer if name in _POINTERS else tl.i64 for name in _PARAMS}, "watch")


class _Lane:
    def __init__(self, stores: bool, grid: Grid[tl.Tile], given: dict[str, tl.Tile], down: tl.Tile, across: tl.Tile):
        self.stores, self.grid, self.given = stores, grid, given
        addresses, counts, self.data, self.marks = (
            given[name] + down * given[f"{name}_down"] + across * given[f"{name}_across"] for name in _POINTERS[2:]
        )
        self.address, self.count = tl.peek(addresses), tl.peek(counts)
        self.program, self.thread = given["program"] + down, given["thread"] + across * given["rows_are_lanes"]

    def fail(self, condition: tl.Tile, fault: tl.Index, byte: tl.Index = 0, other: tl.Index = 0) -> None:
        report = self.given["report"]
        with tl.when(condition):
            with tl.when(tl.peek(report) == 0):
                for at, word in enumerate((fault, self.program, self.thread, self.address + byte, other)):
                    tl.poke(report + 8 * at, word)

    def access(self) -> None:
        with tl.when(self.count > 0):
            number = self.address >> REGION_SHIFT
            known = tl.where((number >= 0) & (number < self.grid.regions), number, 0)  # region 0 is empty
            row = self.given["grid"] + 8 * (len(Grid._fields) + known * len(Region._fields))
            formats = [tl.i64] * Region._fields.index("data") + [tl.pointer] * 5
            region = Region(*(tl.peek(row + 8 * at, format) for at, format in enumerate(formats)))
            offset = self.address - region.start
            inside = (offset >= 0) & (offset <= region.size - self.count)
            self.fail(~inside, Fault.OUTSIDE)
            self.fail((self.address & self.given["alignment"] - 1) != 0, Fault.MISALIGNED)
            if self.stores:
                self.fail(region.is_writable == 0, Fault.READ_ONLY)
            with tl.when(inside):
                at = offset + self.program * region.step
                with tl.when(region.stores != tl.scalar(0, tl.pointer)):
                    _Races(self, region).check(at)
                self._move(region, region.data + at, region.state + at)

    def _move(self, region: Region[tl.Tile], data: tl.Tile, states: tl.Tile) -> None:
        least, worst = tl.Variable(tl.scalar(DEFINED, tl.u8)), tl.Variable(tl.scalar(0, tl.u8))
        for at in tl.range(self.count):
            state = tl.peek(states + at, tl.u8)
            least.value = tl.minimum(least.value, state)
            if self.stores:
                mark = tl.peek(self.marks + at, tl.u8)
                worst.value = tl.maximum(worst.value, mark)
                tl.poke(states + at, DEFINED - mark)
                tl.poke(data + at, tl.peek(self.data + at, tl.u8))
            else:
                tl.poke(self.marks + at, DEFINED - tl.maximum(state, UNWRITTEN))
                tl.poke(self.data + at, tl.peek(data + at, tl.u8))
        self.fail((least.value == 0) & (region.step == 0), Fault.OUTSIDE)  # in a gap between an array's elements
        if self.stores:
            self.fail((worst.value > 0) & (region.takes_garbage == 0), Fault.GARBAGE, other=worst.value.to(tl.i64))
        else:
            with tl.when(least.value != DEFINED):
                tl.poke(self.given["report"] + 8 * Report._fields.index("has_marks"), 1)


class _Races:
    """One lane's access, against the stamps that others left."""

    def __init__(self, lane: _Lane, region: Region[tl.Tile]) -> None:
        grid, self.lane, self.region = lane.grid, lane, region
        self.first_thread = (grid.first_program + lane.program) * grid.threads
        self.thread = self.first_thread + lane.thread
        self.first_wave = (self.first_thread >> grid.wave_shift) // grid.clock_length * grid.clock_length
        wave = lane.program * grid.threads + lane.thread >> grid.wave_shift
        self.clock = region.clocks + 4 * wave * grid.clock_length
        epoch = self._known(self.thread) + 1
        self.stamp = self.thread << THREAD_SHIFT | epoch << EPOCH_SHIFT | lane.given["site"]

    def _known(self, thread: tl.Tile) -> tl.Tile:
        wave = (thread >> self.lane.grid.wave_shift) - self.first_wave
        listed = (wave >= 0) & (wave < self.lane.grid.clock_length)
        return tl.where(listed, tl.peek(self.clock + 4 * tl.where(listed, wave, 0), tl.i32).to(tl.i64), 0)

    def _distance(self, stamp: tl.Tile) -> tl.Tile:
        """0 if it is ordered before this access; else 1, 2 or 3 for another lane, wave or workgroup."""
        grid, thread = self.lane.grid, stamp >> THREAD_SHIFT
        ordered = (thread == self.thread) | (stamp >> EPOCH_SHIFT & MOST_EPOCHS <= self._known(thread))
        near = (thread >= self.first_thread) & (thread < self.first_thread + grid.threads)
        return tl.where(ordered, 0, tl.where(near, tl.where((thread ^ self.thread) >> grid.wave_shift == 0, 1, 2), 3))

    def _clashes(self, stamp: tl.Tile) -> tl.Tile:
        return (self._distance(stamp) > 0) & (stamp & self.stamp & ATOMIC == 0)

    def _worth_keeping(self, last: tl.Tile, distant: tl.Tile, at: tl.Tile) -> tl.Tile:
        """Of equally distant loads, each 16 bytes favour another wave's, so that a whole tile remembers them all."""
        favoured = ((last >> THREAD_SHIFT >> self.lane.grid.wave_shift) ^ at >> 4) & 15 == 0
        return tl.where(self._distance(last) + favoured.to(tl.i64) > self._distance(distant), last, distant)

    def check(self, first: tl.Tile) -> None:
        lane, region = self.lane, self.region
        # Neighbouring bytes mostly have the same stamps, so they are judged only when they change.
        seen = [tl.Variable(0) for _ in range(3)]
        kept, may_repeat = tl.Variable(0), tl.Variable(False)
        for byte in tl.range(lane.count):
            at = first + byte
            places = region.stores + 8 * at, region.loads + 16 * at, region.loads + 16 * at + 8
            store, last, distant = stamps = [tl.peek(place) for place in places]
            with tl.when(store ^ seen[0].value | last ^ seen[1].value | distant ^ seen[2].value != 0):
                for variable, stamp in zip(seen, stamps, strict=True):
                    variable.value = stamp
                clashes = self._clashes(store)
                if lane.stores:
                    # A layout may give one element to several lanes of a workgroup, which all store it.
                    may_repeat.value = clashes & ((store ^ self.stamp) & MOST_SITES == 0) & (self._distance(store) < 3)
                    for load in (last, distant):
                        lane.fail(self._clashes(load), Fault.AFTER_LOAD, byte, load)
                else:
                    kept.value = self._worth_keeping(last, distant, at)
                lane.fail(clashes & ~may_repeat.value, Fault.AFTER_STORE, byte, store)
            if lane.stores:
                differs = tl.peek(region.data + at, tl.u8) != tl.peek(lane.data + byte, tl.u8)
                lane.fail(may_repeat.value & differs, Fault.AFTER_STORE, byte, store)
                tl.poke(places[0], self.stamp)
            else:
                tl.poke(places[1], self.stamp)
                tl.poke(places[2], kept.value)
