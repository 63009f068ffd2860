"""What the readers of both kinds of checkpoint share."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from stat import S_ISREG
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.api.plane_codec import Parts
from tilery.api.quantized import Quantized
from tilery.errors import TileryError, missing_extra
from tilery.scaled_formats import SCALED

Stored = NDArray[Any]
# From some rows of each stored array to their codes and levels, each with one row for each of N.
Unpack = Callable[..., list[Stored]]

MOST_AXES = 8


class File(NamedTuple):
    """A file as it is now, so that what was read from it is remembered only until it changes."""

    path: Path
    version: tuple[int, ...]

    @staticmethod
    def at(path: Path) -> File:
        status = path.stat()
        if not S_ISREG(status.st_mode):
            raise TileryError(f"{path} is not a regular file")
        return File(path, (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def magic(file: File) -> bytes:
    with file.path.open("rb") as stream:
        start = stream.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise TileryError(f"{file.path} is a Git LFS pointer, not the checkpoint itself; run `git lfs pull`")
    return start[:4]


def mapped(path: Path, start: int, size: int) -> Stored:
    """Some of a file's bytes. The rest takes no address space."""
    return np.asarray(np.memmap(path, mode="r", offset=start, shape=size))


def library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise missing_extra(f"The {name} package", "checkpoints") from None


def no_such_tensor(path: Path, name: str, names: Iterable[str]) -> TileryError:
    names = sorted({each[:200] for each in names})
    nearest = get_close_matches(name[:200], names, n=3, cutoff=0.4)
    hint = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else f"Its first names are {names[:5]}"
    return TileryError(f"{path} has no tensor {name[:200]!r}. {hint}")


def require_matrix(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise TileryError(f"{name!r} has shape {shape}, but an operand needs the two axes N and K")
    if len(shape) > MOST_AXES or 0 in shape:
        raise TileryError(f"{name!r} has shape {shape[:20]}, but a weight has elements, and up to {MOST_AXES} axes")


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
