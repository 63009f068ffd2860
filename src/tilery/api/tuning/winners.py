"""The winners of past searches. They are JSON in the cache."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress

from tilery.api import options
from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.kernels.problem import Problem
from tilery.runtime import cache

Choice = dict[str, int | str]

_unstored: dict[str, Choice] = {}  # those that the cache could not take, by their keys' repr


class NotStored(RuntimeWarning):
    """A winner will be lost when this process ends."""


def find(key: object) -> Choice:
    """What won for `key`, whose repr says what was tuned. It is empty if the defaults won, or nothing did."""
    if repr(key) in _unstored:
        return _unstored[repr(key)]
    with suppress(ValueError):
        found = json.loads(cache.read(repr(key), "winner") or "{}")
        if isinstance(found, dict):
            return found
    return {}


def keep(key: object, winner: Mapping[str, int | str]) -> None:
    text = json.dumps(dict(winner)).encode()
    cache.write(repr(key), text, "winner")
    _unstored.pop(repr(key), None)
    if cache.read(repr(key), "winner") != text:
        _unstored[repr(key)] = dict(winner)
        message = (
            f"the winner, {dict(winner) or 'the default'}, could not be stored, so only this process uses it; "
            "set TILERY_CACHE_DIR to a folder that you can write"
        )
        warnings.warn(message, NotStored, stacklevel=3)


def for_matmul(problem: Problem, target: Target, threads: int) -> options.AnySchedule | None:
    with suppress(TileryError):
        return options.schedule_from(find((problem, target, threads)))
    return None
