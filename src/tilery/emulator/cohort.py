"""Workgroups that run at once, and their access to memory."""

from functools import cached_property
from typing import Protocol

import numpy as np

from tilery.emulator import marks
from tilery.emulator.background import Background, engine_waves
from tilery.emulator.buffers import lazy_zeros
from tilery.emulator.clocks import GLOBAL, SCRATCH, Clocks
from tilery.emulator.findings import Engine, Finding, Kind, finding, with_cause
from tilery.emulator.launch import Area, Launch
from tilery.emulator.values import Lanes, element_at, first_true
from tilery.emulator.watcher import ATOMIC, MOST_SITES, THREAD_SHIFT, Fault, Grid, Region, Report, watcher
from tilery.errors import quoted
from tilery.ir import Function, Op
from tilery.runtime.memory import address_of

Place = tuple[int, int]  # a program of the cohort, and a thread of that program


class Agent(Protocol):
    """Whatever runs beside others: some waves, or an engine that works for them in the background."""

    @property
    def is_done(self) -> bool: ...

    def advance(self) -> bool:
        """Run until done or made to wait, and say whether anything happened."""

    def stuck(self, for_good: bool) -> Finding | None:
        """Why it waits. Unless `for_good`, only if no other workgroup could change that."""


def _strided(array: Lanes) -> tuple[Lanes, int, int]:
    (programs, rows, _), (down, across, _) = array.shape, array.strides
    return array, down if programs > 1 else 0, across if rows > 1 else 0


def shadowed_scratch(function: Function) -> int:
    """Bytes for one program's scratch: each with its state and, if lanes can race for it, three stamps."""
    return function.scratch_bytes * (2 + 24 * (function.threads > 1))


class Cohort:
    def __init__(self, launch: Launch, first: int, programs: int) -> None:
        function = launch.function
        self.launch, self.first, self.programs = launch, first, programs
        self.threads, self.waves, self.wave = function.threads, function.waves, function.target.wave
        self.agents: list[Agent] = []
        engines = engine_waves(function)
        listed = self.waves + engines
        self._stamped = listed * self.wave  # threads of each program, as stamps count them
        self.clocks = Clocks(
            first, programs, listed, launch.programs if launch.has_atomics else launch.cluster, engines
        )
        self.arrived = np.zeros((programs, self.waves), bool)  # at the workgroup's barrier
        self.finished = self.arrived.copy()
        self.orders_all = np.ones(programs, bool)  # whether each wave that has arrived asked to order all memory
        self.barriers_passed = np.zeros((programs, 1), np.int64)
        self._garbage: dict[int, Lanes] = {}  # by mark: where each lane last read memory that was never written
        self._scratch_bytes = programs * function.scratch_bytes
        self._scratch = lazy_zeros(programs * shadowed_scratch(function))
        regions = [self._region(number, area) for number, area in enumerate(launch.areas)]
        shift, length = self.wave.bit_length() - 1, self.clocks.known.shape[-1]
        grid = Grid(len(regions), first, self._stamped, shift, length)
        self._grid = np.array([*grid, *(word for region in regions for word in region)], np.int64)
        self._report = np.zeros(len(Report._fields), np.int64)

    @cached_property
    def background(self) -> Background:
        return Background(self)

    def cluster_of(self, program: int) -> range:
        first = program - program % self.launch.cluster
        return range(first, first + self.launch.cluster)

    def require_settled(self) -> None:
        """Scratch goes with its workgroup, so that must outlast whatever engines and other workgroups do to it."""
        for (program, whose), (epoch, op) in self.background.visits.items():
            if self.clocks.known[SCRATCH, program, : self.waves, whose].max() < epoch:
                what = f"may end while this {op.name} still uses its scratch; no lane of that workgroup waits for it"
                raise self.finding("race", op, (program, 0), what)

    def _region(self, number: int, area: Area) -> Region[int]:
        if number >= self.launch.first_scratch:
            base, total, at = address_of(self._scratch), self._scratch_bytes, area.start - area.origin
            stamps = (base + 2 * total + 8 * at, base + 10 * total + 16 * at) if self.threads > 1 else (0, 0)
            places = base + at, base + total + at, *stamps, address_of(self.clocks.known[SCRATCH])
            return Region(area.start, area.size, self.launch.function.scratch_bytes, 1, 1, *places)
        if not (buffer := area.buffer):
            return Region(*[0] * len(Region._fields))
        writable = buffer.role != "input"
        stores = address_of(self.launch.stamps[area.name]) if writable else 0
        places = address_of(buffer.data), address_of(buffer.state), stores, stores + 8 * area.size, 0
        region = Region(area.start, area.size, 0, int(writable), int(buffer.role == "workspace"), *places)
        return region._replace(clocks=address_of(self.clocks.known[GLOBAL]))

    def load(
        self, op: Op, addresses: Lanes, counts: Lanes, size: int, alignment: int, only: Place | None = None
    ) -> tuple[Lanes, Lanes | None]:
        """`counts` bytes from each address, padded with zeros to `size`, and their marks."""
        data, marked = np.zeros((2, *self._extent(addresses, only), size), np.uint8)
        if not self._watch(False, op, alignment, only, addresses, counts, data, marked):
            return data, None
        fresh = marked == marks.NEVER_WRITTEN
        if fresh.any():
            mark = marked[fresh] = self.launch.origin(op)
            places = np.where(fresh.any(2, keepdims=True), addresses + fresh.argmax(2, keepdims=True), 0)
            if self.threads == 1:  # the rows of a tile belong to one lane
                places = places.max(1, keepdims=True)
            self._garbage[mark] = np.where(places, places, self._garbage.get(mark, 0))
        return data, marked

    def store(
        self,
        op: Op,
        addresses: Lanes,
        counts: Lanes,
        data: Lanes,
        marked: Lanes | None,
        alignment: int,
        only: Place | None = None,
    ) -> None:
        marked = marks.none_for(data) if marked is None else marked
        self._watch(True, op, alignment, only, addresses, counts, *map(np.ascontiguousarray, (data, marked)))

    def _extent(self, addresses: Lanes, only: Place | None) -> tuple[int, int]:
        return (1, addresses.shape[1]) if only else (self.programs, max(self.threads, addresses.shape[1]))

    def _watch(self, stores: bool, op: Op, alignment: int, only: Place | None, *arrays: Lanes) -> bool:
        (program, thread), (programs, rows) = only or (0, 0), self._extent(arrays[0], only)
        site = self.launch.site(op.line) | ATOMIC * (op.name == "atomic")
        numbers = program, programs, thread, rows, int(self.threads > 1 and not only), alignment, site
        addresses, counts, data, marked = map(_strided, arrays)
        watcher(stores)(self._grid, self._report, *numbers, *addresses, *counts, *data, *marked)
        words = self._report.tolist()
        if words[0]:
            self._report[:] = 0
            raise self._fault(Report(*words), op, "writes" if stores else "reads", alignment, int(arrays[1].max()))
        self._report[-1] = 0
        return bool(words[-1])

    def finding(self, kind: Kind, op: Op, place: Place, what: str, address: int | None = None) -> Finding:
        launch = self.launch
        thread, named = (
            launch.thread(self.first + place[0], place[1]),
            None if address is None else launch.describe(address),
        )
        return finding(launch.function, kind, op.line, thread, what, named)

    def _fault(self, report: Report[int], op: Op, verb: str, alignment: int, size: int) -> Finding:
        launch, place, address = self.launch, (report.program, report.thread), report.address
        area, act = launch.area_of(address), f"{verb} {launch.describe(address)}"
        if report.fault == Fault.OUTSIDE:
            return self.finding("out of bounds", op, place, f"{act}, {_bounds(area, address, size)}", address)
        if report.fault == Fault.READ_ONLY:
            return self.finding("out of bounds", op, place, f"{act}, but {area.name} is only an input", address)
        if report.fault == Fault.MISALIGNED:
            what = f"{act}, whose address is {address % alignment} past a multiple of the {alignment} bytes it needs"
            return self.finding("misaligned", op, place, what, address)
        if report.fault == Fault.GARBAGE:
            return self.garbage_finding(
                op, place, report.other, f"writes garbage to {launch.describe(address)}", address
            )
        other = launch.thread(*divmod(report.other >> THREAD_SHIFT, self._stamped))
        between = "barrier" if other.workgroup == self.first + report.program else "atomic"
        between = "wait" if isinstance(other, Engine) else between
        did, line = "wrote" if report.fault == Fault.AFTER_STORE else "read", launch.line_of(report.other & MOST_SITES)
        cause = f"and no {between} orders that after {other}, which {did} it{quoted(line)}"
        return with_cause(self.finding("race", op, place, act, address), cause)

    def garbage_finding(self, op: Op, place: Place, mark: int, what: str, address: int | None = None) -> Finding:
        """The finding for an undefined value that has come to matter, with where it came from."""
        sources = [each for each, number in self.launch.origins.items() if number == mark]
        cause = "It comes from memory that was never written"
        if len(sources) == 1 and (places := self._garbage.get(mark)) is not None:
            own = places[place[0] % len(places)]
            thread = place[1] if element_at(own, place[1]).item() else first_true(own != 0)[0]
            if read := int(element_at(own, thread).item()):
                reader = self.launch.thread(self.first + place[0], thread)
                cause += f": {reader} read {self.launch.describe(read)}"
                address = read if address is None else address
        elif len(sources) == 1 and sources[0].name in _UNDEFINED:
            cause = f"It comes from {_UNDEFINED[sources[0].name]}"
        error = self.finding("uninitialised", op, place, what, address)
        return with_cause(error, cause + quoted(sources[0].line if len(sources) == 1 else None))


_UNDEFINED = {
    **dict.fromkeys(("shl", "shr"), "a shift by a negative amount, or by the whole width or more"),
    "copy_async": "an asynchronous copy that had not been waited for",
    "mma": "the half of each register that a matrix instruction leaves undefined",
}


def _bounds(area: Area, address: int, size: int) -> str:
    if not area.start:
        return "which is in no argument"
    low = area.start - area.origin
    if area.start <= address <= area.start + area.size - size:
        return f"and its {size} bytes reach into a gap between {area.name}'s elements"
    owner = "this allocation" if area.name == "scratch" else area.name
    return f"up to {size} bytes, but {owner} is bytes {low} to {low + area.size - 1}"
