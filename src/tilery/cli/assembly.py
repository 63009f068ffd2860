"""`tilery asm` and `tilery disasm`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilery.api.instructions import disassemble, target_from
from tilery.asm import assemble
from tilery.cli.files import as_text, read, write
from tilery.cli.options import TargetName

File = Annotated[Path | None, Argument(help="Read this file instead of standard input.", show_default=False)]


def asm(
    target: TargetName,
    file: File = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write the bytes themselves here.")] = None,
) -> None:
    """Assemble AMD's matrix instructions or AMX's, and print each one's bytes in hexadecimal."""
    chip = target_from(target)
    found = assemble(as_text(read(file)), chip)
    if output is None:
        print("\n".join(each.hex(" ") for each in found))
    else:
        write(output, b"".join(found), file)


def disasm(
    target: TargetName,
    file: File = None,
    binary: Annotated[bool, Option("--binary", help="The input is the bytes themselves.")] = False,
) -> None:
    """Disassemble hexadecimal bytes, as `tilery asm`, llvm-mc or objdump prints them."""
    target_from(target)  # refuse a wrong name before waiting for input
    data = read(file)
    print(disassemble(data if binary else as_text(data, ", or pass --binary if it is machine code"), target))
