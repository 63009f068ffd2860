"""Checking what is given as an index or a size."""

from typing import Any

from tilery.errors import TileryError
from tilery.formats import i64
from tilery.lang.tile import Index, Tile


def as_index(given: Any) -> Index:
    """An int if it is known while tracing, else an i64 scalar."""
    if isinstance(given, Tile) and not given.shape and given.format.is_integer:
        literal = given.value.literal
        return given.to(i64) if literal is None else int(literal)
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TileryError(f"an index or a size must be an int or an integer scalar, not {given!r}")
    return int(given)


def positive(given: Any, what: str) -> int:
    known = as_index(given)
    if not isinstance(known, int):
        raise TileryError(
            f"{what} must be known while tracing; name that axis in capitals, or pass a keyword-only constant"
        )
    if known < 1:
        raise TileryError(f"{what} must be positive, not {known}")
    return known
