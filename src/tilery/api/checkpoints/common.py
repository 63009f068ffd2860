"""What the readers of both kinds of checkpoint share."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.api.plane_codec import Parts
from tilery.api.quantized import Quantized
from tilery.errors import TileryError, missing_extra
from tilery.scaled_formats import SCALED

Stored = NDArray[Any]
# From some rows of each stored array to their codes and levels, each with one row for each of N.
Unpack = Callable[..., list[Stored]]


def library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise missing_extra(f"The {name} package", "checkpoints") from None


def no_such_tensor(path: Path, name: str, names: Iterable[str]) -> TileryError:
    names = list(names)
    nearest = get_close_matches(name[:200], names, n=3, cutoff=0.4)
    hint = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else f"Its first names are {names[:5]}"
    return TileryError(f"{path} has no tensor {name[:200]!r}. {hint}")


def require_matrix(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise TileryError(f"{name!r} has shape {shape}, but an operand needs the two axes N and K")


def quantized(format: str, shape: tuple[int, ...], unpack: Unpack, *stored: Stored) -> Quantized:
    """The operand for a tensor of `shape` (..., N, K). Each stored array starts with the axes (..., N)."""
    *batch, n, k = shape

    def read(index: int, rows: slice) -> Parts:
        position = np.unravel_index(index, batch)
        codes, *levels = unpack(*(np.asarray(array[position][rows]) for array in stored))
        return Parts(codes.reshape(len(codes), k).T, [level.reshape(len(level), -1).T for level in levels])

    return Quantized(SCALED[format], (*batch, k, n), False, read)


def nibbles(data: Stored, axis: int) -> Stored:
    """The low nibbles and then the high ones, along a new `axis`."""
    return np.stack([data & 15, data >> 4], axis)
