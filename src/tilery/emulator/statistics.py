"""What the emulator counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilery.ir.nodes import Line


@dataclass
class Traffic:
    """A GPU's loads and stores. Nothing is counted on a CPU."""

    global_bytes: int = 0
    global_transactions: int = 0  # for each wave's load or store, the distinct segments of memory that it touches
    scratch_bytes: int = 0
    bank_conflicts: int = 0  # passes through the banks beyond the fewest that the accesses could take

    def add(self, other: Traffic) -> None:
        for name in Traffic.__dataclass_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass
class Statistics(Traffic):
    programs: int = 0
    matrix_instructions: int = 0  # as waves issue them
    multiply_adds: int = 0
    barriers: int = 0  # as workgroups pass them
    by_line: dict[Line | None, Traffic] = field(default_factory=dict, repr=False)


_collectors: ContextVar[tuple[list[Statistics], ...]] = ContextVar("tilery_statistics", default=())


@contextmanager
def counting() -> Iterator[list[Statistics]]:
    """A list that gains the statistics of each kernel emulated meanwhile, such as by `matmul`."""
    runs: list[Statistics] = []
    token = _collectors.set((*_collectors.get(), runs))
    try:
        yield runs
    finally:
        _collectors.reset(token)


def record(statistics: Statistics) -> Statistics:
    for traffic in statistics.by_line.values():
        statistics.add(traffic)
    for runs in _collectors.get():
        runs.append(statistics)
    return statistics
