"""A progress bar on the terminal, for runs that last."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any

from tilery.emulator.launch import Launch

QUIET_SECONDS, REFRESH_SECONDS = 1.0, 0.2


@contextmanager
def showing_progress(launch: Launch, multiply_adds: int) -> Iterator[None]:
    """It counts multiply-adds if their total is known, and else programs."""
    due, statistics, function = monotonic() + QUIET_SECONDS, launch.statistics, launch.function
    bar: Any = None

    def tick() -> None:
        nonlocal due, bar
        if monotonic() < due:
            return
        if bar is None:
            bar = stack.enter_context(_new_bar())
            bar.add_task(f"Emulating {function.name} on {function.target.name}", total=1)
        done = (
            statistics.multiply_adds / multiply_adds if multiply_adds else statistics.programs / max(launch.programs, 1)
        )
        bar.update(bar.task_ids[0], completed=min(done, 0.99), refresh=True)
        due = monotonic() + REFRESH_SECONDS

    with ExitStack() as stack:
        if sys.stderr is not None and sys.stderr.isatty():
            launch.tick = tick
        yield


def _new_bar() -> Any:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
