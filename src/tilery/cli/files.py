"""Reading and writing the files that commands name."""

import sys
from pathlib import Path

from tilery.asm import listing
from tilery.errors import TileryError


def read(file: Path | None) -> bytes:
    try:
        with sys.stdin.buffer if file is None or file == Path("-") else file.open("rb") as stream:
            data = stream.read(listing.LARGEST_INPUT + 1)
    except OSError as error:
        raise TileryError(f"cannot read {str(file)!r}: {error.strerror}") from None
    listing.check_size(len(data))
    return data


def as_text(data: bytes, otherwise: str = "") -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TileryError(f"the input is not UTF-8 text at byte {error.start}; save it as UTF-8{otherwise}") from None


def write(file: Path, data: bytes) -> None:
    try:
        file.write_bytes(data)
    except OSError as error:
        raise TileryError(f"cannot write {str(file)!r}: {error.strerror}") from None
