"""Text to bytes and back, in LLVM's syntax, for AMD's matrix instructions and AMX's."""

from importlib import import_module
from types import ModuleType

from tilery.asm import listing
from tilery.asm.syntax import Statement, read_line
from tilery.catalog import Target
from tilery.errors import TileryError

__all__ = ["Statement", "disassemble", "listing", "parse", "statements"]


def _dialect(target: Target) -> ModuleType:
    if target.architecture == "amd" or "amx-tile" in target.features:
        return import_module("tilery.asm.amx" if target.is_cpu else "tilery.asm.amd")
    why = "NVIDIA does not publish its machine code" if target.architecture == "nvidia" else f"{target.name} lacks AMX"
    raise TileryError(f"{why}; Tilery assembles for AMD's GPUs, sapphirerapids and graniterapids")


def parse(line: str, target: Target) -> Statement:
    """One instruction, checked and encoded."""
    statement: Statement = _dialect(target).encode(read_line(line), target)
    return statement


def statements(text: str, target: Target) -> list[Statement]:
    """Each instruction of a listing."""
    _dialect(target)
    lines, found = listing.lines(text), []
    for number, line in enumerate(lines, 1):
        if code := listing.code(line):
            try:
                found.append(parse(code, target))
            except TileryError as error:
                raise TileryError(f"line {number}: {error}" if len(lines) > 1 else error) from None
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
