"""`tilery asm` and `tilery disasm`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilery.api.instructions import disassemble, target_from
from tilery.asm import listing, statements
from tilery.errors import TileryError

TargetName = Annotated[str, Option("--target", metavar="NAME", help="A chip from `tilery targets`.")]
File = Annotated[Path | None, Argument(help="Read this file instead of standard input.", show_default=False)]


def asm(
    target: TargetName,
    file: File = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write the bytes themselves here.")] = None,
) -> None:
    """Assemble AMD's matrix instructions or AMX's, and print each one's bytes in hexadecimal."""
    chip = target_from(target)
    found = statements(_text(_read(file)), chip)
    if not found:
        raise TileryError("there is no instruction to assemble")
    if output is None:
        print("\n".join(each.data.hex(" ") for each in found))
    else:
        write(output, b"".join(each.data for each in found))


def disasm(
    target: TargetName,
    file: File = None,
    binary: Annotated[bool, Option("--binary", help="The input is the bytes themselves.")] = False,
) -> None:
    """Disassemble hexadecimal bytes, as `tilery asm`, llvm-mc or objdump prints them."""
    target_from(target)  # refuse a wrong name before waiting for input
    data = _read(file)
    print(disassemble(data if binary else _text(data, ", or pass --binary if it is machine code"), target))


def _read(file: Path | None) -> bytes:
    try:
        with sys.stdin.buffer if file is None or file == Path("-") else file.open("rb") as stream:
            data = stream.read(listing.LARGEST_INPUT + 1)
    except OSError as error:
        raise TileryError(f"cannot read {str(file)!r}: {error.strerror}") from None
    listing.check_size(len(data))
    return data


def _text(data: bytes, otherwise: str = "") -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TileryError(f"the input is not UTF-8 text at byte {error.start}; save it as UTF-8{otherwise}") from None


def write(file: Path, data: bytes) -> None:
    try:
        file.write_bytes(data)
    except OSError as error:
        raise TileryError(f"cannot write {str(file)!r}: {error.strerror}") from None
