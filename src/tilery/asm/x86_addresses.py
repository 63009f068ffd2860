"""x86-64 memory operands: base + scale * index + displacement, as text and as ModRM and SIB bytes."""

import re
from typing import NamedTuple

from tilery.asm.syntax import Piece, integer, tight

_OLD = ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di")
_WIDE = (*(f"r{name}" for name in _OLD), *(f"r{number}" for number in range(8, 16)), "rip")
_NARROW = (*(f"e{name}" for name in _OLD), *(f"r{number}d" for number in range(8, 16)), "eip")
_SP, _BP, _IP = 4, 5, 16
_SCALES = (1, 2, 4, 8)
_NO_INDEX = ("riz", "eiz")  # as objdump spells an index of zero


class Address(NamedTuple):
    base: int | None
    indexer: int | None  # a tuple has an `index` already
    scale: int
    displacement: int
    narrow: bool  # in 32-bit registers


def _intel(piece: Piece) -> str:
    """What is between the brackets in Intel's syntax."""
    text = re.sub(r"^(opaque|[a-z]*word|byte) +ptr *", "", piece.text)
    if integer(absolute := text.removeprefix("ds:")) is not None:
        return absolute
    if att := re.fullmatch(r"([-+\w]*)\((?!\))(?:%([re]\w+))?(?:,%([re]\w+)(?:,(\w+))?)?\)", tight(text)):
        offset, base, index, scale = att.groups()
        return "+".join(filter(None, (base, index and f"{index}*{scale or 1}", offset))).replace("+-", "-")
    if not (text.startswith("[") and text.endswith("]")):
        raise piece.error("an address is needed here, such as [rax + 4*rcx + 64]")
    return text[1:-1].strip()


def read(piece: Piece, has_stride: bool) -> Address:
    text = _intel(piece)
    plain: list[str] = []
    scaled: list[tuple[str, int]] = []
    displacement = 0
    for term in re.split(r"(?<=.)(?=[-+])", text):
        factors = sorted((each.strip() for each in term.removeprefix("+").split("*")), key=lambda x: x[:1].isdigit())
        if (number := integer(term)) is not None:
            displacement += number - (1 << 64) * (number >> 63 == 1)  # objdump may print one as unsigned
        elif factors[0] in _NO_INDEX and factors[1:] in ([], ["1"], ["2"], ["4"], ["8"]):
            continue
        elif factors[0] not in (*_WIDE, *_NARROW) or len(factors) > 2:
            raise piece.error(f"{term.strip()!r} cannot be in an address, which is base + scale*index + a number")
        elif len(factors) == 1:
            plain.append(factors[0])
        elif (scale := integer(factors[1])) in _SCALES:
            scaled.append((factors[0], scale or 1))
        else:
            raise piece.error("the scale in an address is 1, 2, 4 or 8")
    if len(plain) == 2 and not scaled:
        scaled.append((plain.pop(0 if plain[1] in ("rsp", "esp") else 1), 1))
    names = [*plain, *(name for name, _ in scaled)]
    file = _NARROW if names and names[0] in _NARROW else _WIDE
    if len(plain) > 1 or len(scaled) > 1 or not set(names) <= set(file):
        raise piece.error("an address has at most one base and one index, in registers of one size")
    base, index = file.index(plain[0]) if plain else None, file.index(scaled[0][0]) if scaled else None
    if index in (_SP, _IP):
        raise piece.error(f"{scaled[0][0]} cannot be the index of an address; use another register")
    if base == _IP and (has_stride or scaled):
        raise piece.error("an address with an index or a stride cannot be relative to rip; put it in a register")
    if not -(1 << 31) <= displacement < 1 << 31:
        raise piece.error("the displacement of an address must fit in 32 signed bits")
    return Address(base, index, scaled[0][1] if scaled else 1, displacement, file is _NARROW)


def encode(address: Address, reg: int, force_sib: bool) -> tuple[int, bytes]:
    """The X and B bits that extend the index and the base, and the bytes from ModRM on."""
    base, index, scale, displacement, _ = address
    if base is None or base == _IP:
        mode, size, low = 0, 4, _BP
    else:
        low = base & 7
        mode = 0 if not displacement and low != _BP else 1 if -128 <= displacement < 128 else 2
        size = (0, 1, 4)[mode]
    if force_sib or base is None or index is not None or low == _SP:
        sib = _SCALES.index(scale) << 6 | (_SP if index is None else index & 7) << 3 | low
        head = [mode << 6 | reg << 3 | _SP, sib]
    else:
        head = [mode << 6 | reg << 3 | low]
    extensions = ((index or 0) >> 3) << 1 | (base or 0) >> 3 & 1
    return extensions, bytes(head) + displacement.to_bytes(size, "little", signed=True)


def decode(data: bytes, extensions: int, narrow: bool) -> tuple[Address, int]:
    """The address that starts at a ModRM byte, and how many bytes it takes."""
    modrm, sib = data.ljust(2, b"\0")[:2]
    mode, has_sib = modrm >> 6, modrm & 7 == _SP
    low = (sib if has_sib else modrm) & 7
    base: int | None = low | (extensions & 1) << 3
    index = sib >> 3 & 7 | (extensions & 2) << 2 if has_sib else _SP
    size, start = (0, 1, 4)[mode], 1 + has_sib
    if (mode, low) == (0, _BP):
        base, size = None if has_sib else _IP, 4
    displacement = int.from_bytes(data[start : start + size], "little", signed=True)
    return Address(base, None if index == _SP else index, _SCALES[sib >> 6], displacement, narrow), start + size


def spell(address: Address) -> str:
    base, index, scale, displacement, narrow = address
    file = _NARROW if narrow else _WIDE
    terms = [] if base is None else [file[base]]
    if index is not None:
        terms.append(file[index] if scale == 1 and terms else f"{scale}*{file[index]}")
    if displacement or not terms:
        terms.append(str(displacement))
    return f"[{' + '.join(terms)}]".replace("+ -", "- ")
