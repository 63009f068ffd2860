"""What all the workgroups of one run share: arguments, global memory, and the numbering of things for reports."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tilery.emulator.buffers import Buffer, lazy_zeros
from tilery.emulator.clocks import Releases
from tilery.emulator.findings import Engine, Thread
from tilery.emulator.marks import MOST_ORIGINS
from tilery.emulator.statistics import Statistics
from tilery.emulator.values import Lanes, from_constant, uniform
from tilery.emulator.watcher import MOST_SITES, REGION_SHIFT
from tilery.errors import TileryError
from tilery.formats import pointer
from tilery.ir import Function, Op, Value, constant
from tilery.ir.nodes import Line
from tilery.ir.nvidia_rules import cluster_size

_NUMBERS = {False: (int, np.integer), True: (int, float, np.integer, np.floating)}


class Area(NamedTuple):
    """What an emulated pointer may point into: an argument, one `scratch` allocation, or a function."""

    name: str
    start: int  # the emulated address of its lowest byte
    size: int
    origin: int  # the address that reports count from
    buffer: Buffer | None = None
    function: Callable[..., Any] | None = None


class Launch:
    def __init__(self, function: Function, arguments: Sequence[Any] | Mapping[str, Any], programs: int) -> None:
        self.function, self.programs = function, programs
        self.areas = [Area("null", 0, 0, 0)]
        self._pointers: dict[int, int] = {}  # by the argument's identity
        given = zip(function.param_names, function.body.params, _in_order(function, arguments), strict=True)
        self.arguments = {param: self._argument(name, param, each) for name, param, each in given}
        self.buffers = {area.name: area.buffer for area in self.areas if area.buffer}
        _require_apart(self.buffers)
        self.stamps = {name: lazy_zeros(24 * each.size) for name, each in self.buffers.items() if each.role != "input"}
        self.first_scratch = len(self.areas)
        self.scratch = {
            op.detail: self._add("scratch", op.detail[1], op.detail[0], -op.detail[0]).start
            for op in function.body.walk()
            if op.name == "scratch"
        }
        self.has_atomics = any(op.name == "atomic" for op in function.body.walk())
        self.cluster = cluster_size(function)
        self.releases: Releases = {}
        self.changes = 0  # counts whatever might end a spin loop
        self.statistics = Statistics()
        self.tick: Callable[[], None] = lambda: None  # called often, to show progress
        self._sites: dict[Line | None, int] = {None: 0}
        self.origins: dict[Op, int] = {}

    def _add(self, name: str, size: int, low_bits: int, first: int = 0, **contents: Any) -> Area:
        start = (2 * len(self.areas) + 1 << REGION_SHIFT - 1) + low_bits
        self.areas.append(Area(name, start, size, start + first, **contents))
        return self.areas[-1]

    def _argument(self, name: str, param: Value, given: Any) -> Lanes:
        format = param.type.format
        if format is not pointer:
            if not isinstance(given, _NUMBERS[format.is_float]):
                raise TileryError(f"{name} must be a number of type {format}, not {type(given).__name__}")
            return from_constant(constant(param.type, float(given) if format.is_float else int(given)))
        if given is not None and id(given) not in self._pointers:
            self._pointers[id(given)] = self._area_for(name, given).origin
        return uniform(self._pointers.get(id(given), 0), pointer)

    def _area_for(self, name: str, given: Any) -> Area:
        if callable(given):
            return self._add(name, 0, 0, function=given)
        if isinstance(given, np.ndarray):
            given = Buffer(given, "inout" if given.flags.writeable else "input")
        if not isinstance(given, Buffer):
            raise TileryError(f"{name} must be a NumPy array, a Buffer or None, not {type(given).__name__}")
        return self._add(name, given.size, given.phase - given.first, given.first, buffer=given)

    def area_of(self, address: int) -> Area:
        number = address >> REGION_SHIFT
        return self.areas[number if 0 <= number < len(self.areas) else 0]

    def describe(self, address: int) -> str:
        area = self.area_of(address)
        return f"{area.name}{address - area.origin:+}"

    def thread(self, program: int, thread: int) -> Thread:
        (wave, lane), waves = divmod(thread, self.function.target.wave), self.function.waves
        if wave >= waves:
            return Engine(program, wave - waves if wave < 2 * waves else -1, 0)
        return Thread(program, wave, lane)

    def site(self, line: Line | None) -> int:
        """A line's number in stamps. Past the limit, reports go without the other party's line."""
        if line not in self._sites and len(self._sites) <= MOST_SITES:
            self._sites[line] = len(self._sites)
        return self._sites.get(line, 0)

    def line_of(self, site: int) -> Line | None:
        return list(self._sites)[site]

    def origin(self, op: Op) -> int:
        """The mark of the garbage that comes from `op`. Past the limit, operations share the last."""
        return self.origins.setdefault(op, min(len(self.origins) + 1, MOST_ORIGINS))


def _in_order(function: Function, arguments: Sequence[Any] | Mapping[str, Any]) -> Sequence[Any]:
    names = function.param_names
    if isinstance(arguments, Mapping) and set(arguments) == set(names):
        return [arguments[name] for name in names]
    if isinstance(arguments, list | tuple) and len(arguments) == len(names):
        return arguments
    raise TileryError(f"{function.name} takes a list or a dict of {len(names)} arguments: {', '.join(names)}")


def _require_apart(buffers: dict[str, Buffer]) -> None:
    """Each buffer is a copy, so a store through one would not show in another."""
    for (name, first), (other, second) in combinations(buffers.items(), 2):
        if first.is_written_back and second.is_written_back and np.shares_memory(first.array, second.array):
            raise TileryError(f"{name} and {other} overlap; pass the same array for both, or separate ones")
