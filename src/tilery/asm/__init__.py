"""Text to bytes and back, in LLVM's syntax, for AMD's matrix instructions and AMX's."""

import re
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from tilery.asm import listing
from tilery.asm.syntax import Statement, read_line
from tilery.catalog import Target, lookup
from tilery.errors import TileryError

__all__ = ["Statement", "assemble", "code_lines", "disassemble", "listing", "parse"]


def _dialect(target: Target) -> ModuleType:
    if target.architecture == "amd" or "amx-tile" in target.features:
        return import_module("tilery.asm.amx" if target.is_cpu else "tilery.asm.amd")
    why = "NVIDIA does not publish its machine code" if target.architecture == "nvidia" else f"{target.name} lacks AMX"
    raise TileryError(f"{why}; Tilery assembles for AMD's GPUs, sapphirerapids and graniterapids")


def code_lines(text: str, target: Target) -> Iterator[listing.Row]:
    """The lines of a listing that have code."""
    for row in listing.rows(text):
        after = re.match(r";\s*(\w+)", row.comment.lower()) if target.is_cpu else None
        if after and (after[1] in lookup.spellings(target) or lookup.movers(after[1], target)):
            raise TileryError(
                f"line {row.number}: on x86, `;` starts a comment in some assemblers and an instruction in others; "
                f"give {after[1]} a line of its own, or start the comment with #"
            )
        if row.code:
            yield row


def parse(line: str, target: Target) -> Statement:
    """One instruction, checked and encoded."""
    statement: Statement = _dialect(target).encode(read_line(line), target)
    return statement


def assemble(text: str, target: Target) -> list[bytes]:
    """The machine code of each instruction of a listing. There must be some."""
    _dialect(target)
    found = []
    for row in code_lines(text, target):
        try:
            found.append(parse(row.code, target).data)
        except TileryError as error:
            raise TileryError(error if row.code == text.strip() else f"line {row.number}: {error}") from None
    if not found:
        raise TileryError("there is no instruction to assemble")
    return found


def disassemble(data: bytes, target: Target) -> list[str]:
    """A line for each instruction. Each is assembled again, so that the assembler's rules hold for bytes too."""
    listing.check_size(len(data))
    dialect, lines, at = _dialect(target), [], 0
    while at < len(data):
        try:
            line, size = dialect.decode(data[at : at + 16], target)
            if size > len(data) - at:
                raise TileryError(f"the instruction is cut short: it takes {size} bytes, and {len(data) - at} remain")
            again = parse(line, target).data
            # An x86 address has several encodings, so that decoder checks the unused bits itself.
            if not target.is_cpu and again != data[at : at + size]:
                raise TileryError(f"bits are set that `{line}` does not use; it would be {again.hex(' ')}")
        except TileryError as error:
            raise TileryError(f"at byte {at} ({data[at : at + 8].hex(' ')}): {error}") from None
        lines.append(line)
        at += size
    return lines
