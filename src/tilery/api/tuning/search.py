"""The search itself, whatever is being tuned: one field at a time, from the best choice so far."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilery.api.tuning.winners import Choice
from tilery.errors import TileryError
from tilery.formats import element, f32, f64
from tilery.runtime import arrays

MARGIN = 0.03  # a winner must beat the default by this much, or it is likely to be noise
FINALISTS, ROUNDS = 3, 7
_TURN_SECONDS = 0.02

Fields = Mapping[str, Sequence[int | str]]
Run = Callable[[], Any]


class Trial(NamedTuple):
    choice: Choice  # empty for the default
    cost: float  # seconds on hardware, else an estimate; infinite if it failed
    failure: str = ""
    is_wrong: bool = False


Attempt = Callable[[Choice], Trial | None]  # None for a choice that is the same as an earlier one


@dataclass(frozen=True)
class Tuning:
    """What a search found."""

    trials: tuple[Trial, ...]  # the best first
    winner: Choice  # empty if the default won
    gain: float  # the default's cost over the winner's
    measured: bool  # on hardware, and not estimated


def require_seconds(seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise TileryError(f"the seconds to search for must be a positive number, not {seconds!r}")


def descend(
    fields: Fields, attempt: Attempt, beats: Callable[[Trial, Trial], bool], seconds: float, title: str
) -> list[Trial]:
    """Every trial, the default first."""
    require_seconds(seconds)
    deadline, trials = time.monotonic() + seconds, [attempt({})]
    assert trials[0]
    best = trials[0]
    with _progress(title, sum(map(len, fields.values()))) as advance:
        for name, value in ((name, value) for name, values in fields.items() for value in values):
            choice = best.choice | {name: value}
            try:
                trials.append(trial := attempt(choice))
            except TileryError as error:
                trials.append(trial := Trial(choice, math.inf, str(error)))
            best = trial if trial and not trial.failure and (best.failure or beats(trial, best)) else best
            advance()
            if time.monotonic() > deadline:
                break
    return [trial for trial in trials if trial]


def race(
    fields: Fields, prepare: Callable[[Choice], Run | None], is_right: Callable[[Any], bool], seconds: float, title: str
) -> Tuning:
    """Search on the hardware. No choice is timed until its result has been found right."""
    runs: dict[str, Run] = {}
    champions: list[Trial] = []

    def attempt(choice: Choice) -> Trial | None:
        if (run := prepare(choice)) is None:
            return None
        if not is_right(run()):
            return Trial(choice, math.inf, "its result is wrong", is_wrong=True)
        runs[repr(choice)] = run
        return Trial(choice, _turn(run))

    def beats(trial: Trial, best: Trial) -> bool:
        # The machine's speed drifts, and the first runs are cold, so only neighbouring timings are compared.
        turns = np.array([[_turn(runs[repr(each.choice)]) for each in (best, trial)] for _ in range(2)])
        held, challenged = turns.min(0)
        if is_faster := bool(challenged < held * (1 - MARGIN / 2)):
            champions.append(trial)
        return is_faster

    default, *others = descend(fields, attempt, beats, seconds, title)
    others.sort(key=lambda trial: (trial not in champions[-1:], trial.cost))
    # The best of many noisy timings flatters itself, so the leaders are timed afresh, in turns with the default.
    leaders = [trial for trial in (default, *others[:FINALISTS]) if not trial.failure]
    times = [[_turn(runs[repr(trial.choice)]) for trial in leaders] for _ in range(ROUNDS)]
    retimed = {
        id(trial): trial._replace(cost=float(cost)) for trial, cost in zip(leaders, np.median(times, 0), strict=True)
    }
    default, *others = (retimed.get(id(trial), trial) for trial in (default, *others))
    best = min(retimed.values(), key=lambda trial: trial.cost, default=default)
    return _outcome([default, *others], best if best.cost < default.cost * (1 - MARGIN) else default, measured=True)


def rank(fields: Fields, attempt: Attempt, seconds: float) -> Tuning:
    """Search by estimates."""
    trials = descend(fields, attempt, lambda trial, best: trial.cost < best.cost, seconds, "Ranking")
    return _outcome(trials, min(trials, key=lambda trial: trial.cost), measured=False)


def _outcome(trials: Sequence[Trial], winner: Trial, measured: bool) -> Tuning:
    ranked = sorted(trials, key=lambda trial: (trial is not winner, trial.cost))
    return Tuning(tuple(ranked), winner.choice, trials[0].cost / winner.cost, measured)


def _turn(run: Run) -> float:
    best, deadline = math.inf, time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < deadline or best == math.inf:
        result = _all(run())[0]
        if getattr(result, "is_cuda", False):
            sys.modules["torch"].cuda.synchronize(result.device)
        best = min(best, time.perf_counter() - start)
    return best


def like(expected: Any) -> Callable[[Any], bool]:
    """A test of whether arrays equal these, but for the rounding that another order of summation brings."""
    wanted = [(_doubles(each), _tolerance(each)) for each in _all(expected)]

    def is_close(got: Any, values: Any, tolerance: float) -> bool:
        largest = np.abs(values[np.isfinite(values)]).max(initial=0)
        return bool(np.allclose(_doubles(got), values, 0, tolerance * largest, equal_nan=True))

    return lambda result: all(is_close(got, *each) for got, each in zip(_all(result), wanted, strict=True))


def _all(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _doubles(array: Any) -> Any:
    return np.array(array.cpu().double().numpy() if arrays.is_tensor(array) else array, np.float64)


def _tolerance(array: Any) -> float:
    format = element(array.dtype)
    return 2.0 ** ((8 if format in (f32, f64) else 1) - format.mantissa) if format.is_float else 0


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # It is drawn between timings, and not by a thread that would disturb them.
    with Progress(
        console=Console(stderr=True), auto_refresh=False, redirect_stdout=False, disable=not sys.stderr
    ) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
