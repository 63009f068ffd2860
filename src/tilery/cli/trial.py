"""One product on random operands: run, checked against float64, and timed."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from tilery.api import options
from tilery.api.matmul import matmul
from tilery.catalog import Target
from tilery.cli import operands
from tilery.cli.options import Product
from tilery.runtime.arrays import numpy_dtype
from tilery.runtime.host import can_run, host_target, standing_in_for


@dataclass(frozen=True)
class Outcome:
    target: str
    ran_on: str
    product: str
    instruction: str
    error: float | None  # the largest, as a share of the largest result
    passed: bool
    seconds: float
    gigaops: float | None = None  # these three on hardware, and the next two in the emulator
    numpy_seconds: float | None = None
    disturbed: bool = False  # by other programs, while it was timed
    counts: dict[str, int] | None = None
    finding: str | None = None


def try_case(case: Product, target: Target) -> Outcome:
    """On the hardware if it is here, and else in the emulator."""
    (m, n, k), emulate = case.sizes, None if can_run(target) else target.name
    with standing_in_for(host_target() if emulate else target):
        made = operands.make(case, target, "packed" if target.is_cpu else "nk", bool(emulate))
        multiply = partial(matmul, made.a, made.b, **made.options, emulate=emulate)
        got, seconds, measures = _emulated(multiply) if emulate else _timed(multiply, made, 2 * m * n * k)
    error, passed = (None, False) if got is None else made.check(got)
    left, right = options.operand_formats(case.a, case.b)
    fused = "".join(f"+{part}" for part in ("bias" if case.bias else None, case.activation) if part)
    product = f"{m}x{n}x{k} {left if left is right else f'{left}*{right}'}{fused}"
    ran_on = "emulator" if emulate else "hardware"
    return Outcome(target.name, ran_on, product, made.instruction.name, error, passed, seconds, **measures)


def _timed(multiply: Callable[[], Any], made: operands.Operands, operations: int) -> tuple[Any, float, dict[str, Any]]:
    """The result, the time, and the outcome's fields that only hardware gives."""
    got = multiply()
    seconds, disturbed = _best_time(multiply)
    heard = signal.getsignal(signal.SIGINT)
    if heard is signal.default_int_handler:  # NumPy would finish its product first, however long that takes
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        x, y = (each.astype(numpy_dtype(made.sums), copy=False) for each in made.values)
        numpy_seconds, numpy_disturbed = _best_time(lambda: x @ y)
    finally:
        signal.signal(signal.SIGINT, heard)
    measures = {"gigaops": operations / seconds / 1e9, "numpy_seconds": numpy_seconds}
    return got, seconds, measures | {"disturbed": disturbed or numpy_disturbed}


def _emulated(multiply: Callable[[], Any]) -> tuple[Any, float, dict[str, Any]]:
    """The result, or None after a finding; the time; and the outcome's fields that only the emulator gives."""
    from tilery import emulator

    start = time.perf_counter()
    try:
        with emulator.counting() as runs:
            got = multiply()
    except emulator.Finding as finding:
        return None, time.perf_counter() - start, {"finding": str(finding)}
    names = [each.name for each in fields(emulator.Statistics) if each.name != "by_line"]
    return got, time.perf_counter() - start, {"counts": {x: sum(getattr(run, x) for run in runs) for x in names}}


def _best_time(call: Callable[[], object]) -> tuple[float, bool]:
    """Also whether this thread spent much of the time waiting for a CPU."""
    time.sleep(0.15)  # NumPy's threads spin for a while after their last product
    best, began, waited = math.inf, time.perf_counter(), _seconds_waited()
    while (start := time.perf_counter()) < began + 0.1 or best == math.inf:
        call()
        best = min(best, time.perf_counter() - start)
    return best, _seconds_waited() - waited > (start - began) / 5


def _seconds_waited() -> float:
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0
