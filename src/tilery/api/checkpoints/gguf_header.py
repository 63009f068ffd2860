"""The table of tensors at the start of a GGUF file.

The gguf package's reader is not used: it follows a damaged count until memory runs out, and it makes several
arrays for each word of a tokenizer. Here metadata is stepped over, and every count is checked before it is used.
"""

import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tilery.api.checkpoints.common import MOST_AXES
from tilery.errors import TileryError

MOST_ENTRIES, MOST_STRINGS, LONGEST_NAME = 1 << 18, 1 << 24, 65535
_U32, _STRING, _ARRAY = 4, 8, 9
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, _U32: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # of the other types of value


class Entry(NamedTuple):
    shape: tuple[int, ...]  # slowest axis first
    type: int
    start: int  # in the file


class _Cursor:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.at, self.size = path, file, 0, os.fstat(file.fileno()).st_size
        self.values_left = MOST_STRINGS

    def skip(self, size: int) -> None:
        self.at += size
        if self.at > self.size:
            raise unsound(self.path, f"it ends at byte {self.size}, inside its header")

    def read(self, size: int) -> bytes:
        self.file.seek(self.at)
        self.skip(size)
        return self.file.read(size)

    def number(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def count(self, size: int, what: str, most: int) -> int:
        if (count := self.number(size)) > most:
            raise unsound(self.path, f"byte {self.at - size} asks for {count} {what}, and the limit there is {most}")
        return count

    def name(self) -> str:
        return self.read(self.count(8, "bytes of a name", LONGEST_NAME)).decode(errors="replace")

    def skip_value(self, type: int, depth: int = 0) -> None:
        if type in _SIZES or type == _STRING:
            return self.skip(_SIZES.get(type) or self.number(8))
        if type != _ARRAY or depth > MOST_AXES:
            raise unsound(self.path, f"the value at byte {self.at} is of an unknown type, or nested too deeply")
        if (type := self.number(4)) in _SIZES:
            return self.skip(self.number(8) * _SIZES[type])
        count = self.count(8, "strings or arrays", self.values_left)
        self.values_left -= count
        for _ in range(count):
            self.skip_value(type, depth + 1)


def unsound(path: Path, why: str) -> TileryError:
    return TileryError(f"{path} is not a sound GGUF file: {why}")


def read(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:
        header = _Cursor(path, file)
        if header.read(4) != b"GGUF":
            raise unsound(path, "it does not start with the letters GGUF")
        version = header.number(4)
        if version in (2 << 24, 3 << 24):
            raise TileryError(f"{path} is big-endian; convert it with the gguf package's gguf-convert-endian")
        if version not in (2, 3):
            raise TileryError(f"{path} is in version {version} of GGUF, but Tilery reads versions 2 and 3")
        tensors, fields = (header.count(8, what, MOST_ENTRIES) for what in ("tensors", "fields"))
        alignment = _alignment(header, fields)
        entries: dict[str, Entry] = {}
        for _ in range(tensors):
            name, axes = header.name(), header.count(4, "axes", MOST_AXES)
            *shape, type, offset = struct.unpack(f"<{axes}QIQ", header.read(8 * axes + 12))
            if name in entries or offset % alignment:
                raise unsound(path, f"{name[:200]!r} is listed twice, or does not start at a multiple of {alignment}")
            entries[name] = Entry(tuple(shape[::-1]), type, offset)
    start = header.at + -header.at % alignment
    return {name: entry._replace(start=start + entry.start) for name, entry in entries.items()}


def _alignment(header: _Cursor, fields: int) -> int:
    """Passes over the metadata, of which only this is needed."""
    alignment = 32
    for _ in range(fields):
        key, type = header.name(), header.number(4)
        if key != "general.alignment":
            header.skip_value(type)
        elif type != _U32 or (alignment := header.number(4)).bit_count() != 1:
            raise unsound(header.path, "general.alignment is not a 32-bit power of two")
    return alignment
