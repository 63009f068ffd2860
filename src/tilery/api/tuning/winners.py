"""The winners of past searches. They are JSON in the kernel cache, and so as disposable as the rest of it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress

from tilery.api import options
from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.kernels.problem import Problem
from tilery.runtime import cache

Choice = dict[str, int | str]


def find(key: object) -> Choice:
    """What won for `key`, whose repr says what was tuned. It is empty if the defaults won, or nothing did."""
    with suppress(ValueError):
        found = json.loads(cache.read(f"tuned {key!r}") or "{}")
        if isinstance(found, dict):
            return found
    return {}


def keep(key: object, winner: Mapping[str, int | str]) -> None:
    cache.write(f"tuned {key!r}", json.dumps(dict(winner)).encode())
    if find(key) != winner:
        raise TileryError(
            f"the winner, {dict(winner)}, could not be stored; set TILERY_CACHE_DIR to a folder that you can write"
        )


def for_matmul(problem: Problem, target: Target, threads: int) -> options.AnySchedule | None:
    with suppress(TileryError):
        return options.schedule_from(find((problem, target, threads)))
    return None
