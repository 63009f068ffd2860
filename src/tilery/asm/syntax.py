"""A line of assembly, cut into pieces that remember their place so that an error can point at one."""

import re
from typing import NamedTuple

from tilery.catalog import Instruction, Support
from tilery.errors import TileryError

LONGEST_LINE = 400
Record = Instruction | Support


class Piece(NamedTuple):
    line: str
    start: int
    stop: int

    @property
    def text(self) -> str:
        return self.line[self.start : self.stop].lower()

    def part(self, start: int, stop: int | None = None) -> Piece:
        """A stretch of this piece, without the spaces around it."""
        text = self.text[start:stop]
        first = self.start + start + len(text) - len(text.lstrip())
        return Piece(self.line, first, first + len(text.strip()))

    def error(self, message: object) -> TileryError:
        return TileryError(f"{message}\n  {self.line}\n  {' ' * self.start}{'^' * max(1, self.stop - self.start)}")


class Line(NamedTuple):
    mnemonic: Piece
    operands: list[Piece]  # what the commas separate; the last still has any modifiers after it


class Statement(NamedTuple):
    record: Record
    operands: dict[str, str]  # each operand's name, and its text
    data: bytes


def read_line(text: str) -> Line:
    if len(text) > LONGEST_LINE:
        raise TileryError(f"an instruction has at most {LONGEST_LINE} characters, not {len(text)}")
    text = text.replace("\t", " ").strip(" ")
    if odd := re.search(r"[^ -~]", text):
        hint = "; save the file as UTF-8" if odd[0] == "\0" else ""
        shown = re.sub(r"[^ -~]", "?", text)
        raise Piece(shown, *odd.span()).error(f"the character U+{ord(odd[0]):04X} cannot be in an instruction{hint}")
    whole, name = Piece(text, 0, len(text)), text.partition(" ")[0]
    operands, start, depth = [], len(name), 0
    for at, character in enumerate(text):
        depth += (character in "[(") - (character in "])")
        if character == "," and not depth and at >= start:
            operands.append(whole.part(start, at))
            start = at + 1
    if depth:
        raise whole.part(start).error("the brackets do not match")
    return Line(whole.part(0, len(name)), [*operands, whole.part(start)] if name != text else [])


def tight(text: str) -> str:
    """Without its spaces, except any that keep two words or numbers apart."""
    return re.sub(r"(?<!\w) | (?!\w)", "", " ".join(text.split()))


def integer(text: str) -> int | None:
    """A decimal, hexadecimal, binary or (with a leading zero, as in LLVM) octal number."""
    found = re.fullmatch(r"([-+]?) *(0x[0-9a-f]+|0b[01]+|0[0-7]*|[1-9]\d*)", text.strip())
    return int(found[1] + found[2], 8 if re.fullmatch(r"0\d+", found[2]) else 0) if found else None


def check_count(line: Line, names: list[str]) -> None:
    if len(line.operands) != len(names):
        place = line.operands[len(names)] if len(line.operands) > len(names) else (line.mnemonic, *line.operands)[-1]
        wanted = f"{len(names)} operand{'s' * (len(names) != 1)}" + (f" ({', '.join(names)})" if names else "")
        raise place.error(f"wrong operand count: {line.mnemonic.text} takes {wanted}, not {len(line.operands)}")
