"""The operands of AMD's vector instructions, and their 9-bit codes."""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

from tilery.asm.syntax import Piece, integer, tight
from tilery.errors import TileryError
from tilery.formats import Format, bf16, f32

VECTOR = 256  # the code of the first VGPR, or AGPR

_PAIRS = {"flat_scratch": 102, "xnack_mask": 104, "vcc": 106, "exec": 126}
_SCALARS = {
    **{f"s{number}": number for number in range(102)},
    **{f"{name}_{half}": code + at for name, code in _PAIRS.items() for at, half in enumerate(("lo", "hi"))},
    **{f"ttmp{number}": 108 + number for number in range(16)},
    **{"m0": 124, "src_vccz": 251, "src_execz": 252, "src_scc": 253},
}
_INTEGERS = {number: 128 + number if number >= 0 else 192 - number for number in range(-16, 65)}
_FLOATS = dict(enumerate((0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, 0.15915494309189532), 240))
_SCALAR_NAMES = {code: name for name, code in _SCALARS.items()}
_NUMBERS = {code: number for number, code in _INTEGERS.items()}
_KINDS = {"vgpr": "a VGPR", "agpr": "an AGPR", "sgpr": "an SGPR", "constant": "an inline constant"}


class Slot(NamedTuple):
    """An operand's place in an encoding."""

    name: str
    at: int
    bits: int  # a destination's 8 have no room for anything but a register's number
    kinds: str
    registers: int = 1
    agpr_bit: int | None = None
    format: Format = f32  # of a constant


class Operand(NamedTuple):
    kind: str
    code: int
    registers: int
    piece: Piece

    def overlaps(self, other: Operand) -> bool:
        ends = (each.code + each.registers for each in (self, other))
        return self.kind == other.kind and max(self.code, other.code) < min(ends)


def read(piece: Piece, slot: Slot) -> Operand:
    """An operand of a kind that its slot takes."""
    operand = _register(piece) or _constant(piece, slot)
    if operand.kind not in slot.kinds:
        wanted = " or ".join(_KINDS[kind] for kind in slot.kinds.split())
        raise piece.error(f"{slot.name} must be {wanted}, not {_KINDS[operand.kind]}")
    return operand


def _register(piece: Piece) -> Operand | None:
    text = tight(piece.text)
    if text in _SCALARS:
        return Operand("sgpr", _SCALARS[text], 1, piece)
    found = re.fullmatch(r"(v|a|acc|s)(?:(\d+)|\[(\w+)(?::(\w+))?\])", text)
    if not found:
        return Operand("sgpr", _PAIRS[text], 2, piece) if text in _PAIRS else None
    file = found[1][0]
    first = int(found[2]) if found[2] else integer(found[3])  # only in brackets does a leading zero mean octal
    last, limit = integer(found[4]) if found[4] else first, 102 if file == "s" else 256
    if first is None or last is None:
        raise piece.error("a register's number is decimal, hexadecimal or, with a leading zero, octal")
    if not first <= last < limit:
        raise piece.error(f"register out of range: they run upward from {file}0 to {file}{limit - 1}")
    return Operand(f"{file}gpr", first + VECTOR * (file != "s"), last - first + 1, piece)


def _pattern(number: float, format: Format) -> int:
    code = "f" if format is bf16 else {16: "e", 32: "f", 64: "d"}[format.bits]
    return int.from_bytes(struct.pack(f">{code}", number)[: format.bytes])


def _constant(piece: Piece, slot: Slot) -> Operand:
    """A number is inline if its bits, in the operand's format, are those of an inline integer or float."""
    bits, size = integer(piece.text), 1 << slot.format.bits
    if bits is None:
        if not re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", piece.text):
            raise piece.error(f"{slot.name} must be a register such as v4 or v[4:7], or a number")
        with suppress(OverflowError):
            bits = _pattern(float(piece.text), slot.format)
    codes = {_pattern(number, slot.format): code for code, number in _FLOATS.items()}
    codes |= {number % size: code for number, code in _INTEGERS.items()}
    if bits is None or not -size // 2 <= bits < size or bits % size not in codes:
        inline = ", or use -16 to 64, or 0.5, 1.0, 2.0 or 4.0 of either sign" * ("constant" in slot.kinds)
        raise piece.error(f"{slot.name} cannot be a literal constant; put it in a register{inline}")
    return Operand("constant", codes[bits % size], slot.registers, piece)


def register_name(file: str, first: int, count: int) -> str:
    return f"{file}{first}" if count == 1 else f"{file}[{first}:{first + count - 1}]"


def spell(slot: Slot, word: int) -> str:
    code = word >> slot.at & (1 << slot.bits) - 1 | VECTOR * (slot.bits == 8)
    if code >= VECTOR:
        is_agpr = "vgpr" not in slot.kinds or (slot.agpr_bit is not None and word >> slot.agpr_bit & 1)
        return register_name("a" if is_agpr else "v", code - VECTOR, slot.registers)
    if code in _FLOATS:
        return str(_FLOATS[code] if slot.format.bits == 64 else round(_FLOATS[code], 8))
    if code in _NUMBERS or code in _SCALAR_NAMES:
        return _SCALAR_NAMES.get(code) or str(_NUMBERS[code])
    raise TileryError(f"{slot.name} has the operand code {code}, which is neither a register nor an inline constant")
