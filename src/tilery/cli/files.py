"""Reading and writing the files that commands name."""

from contextlib import suppress
from pathlib import Path

from tilery.api import output
from tilery.asm import listing
from tilery.errors import TileryError


def read(file: Path | None) -> bytes:
    file = None if file == Path("-") else file
    try:
        with file.open("rb") if file else open(0, "rb", closefd=False) as stream:
            data = stream.read(listing.LARGEST_INPUT + 1)
    except OSError as error:
        raise TileryError(f"cannot read {repr(str(file)) if file else 'standard input'}: {error.strerror}") from None
    listing.check_size(len(data))
    return data


def as_text(data: bytes, otherwise: str = "") -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TileryError(f"line {line}: the input is not UTF-8 text; save it as UTF-8{otherwise}") from None


def write(file: Path, data: bytes, source: Path | None = None) -> None:
    """`source` is the file that the data was made from."""
    with suppress(OSError):  # one of them is not there
        if source and source.is_file() and source.samefile(file):
            raise TileryError(f"{str(file)!r} is the input, which would be lost; give -o another file")
    output.write({file: data})
