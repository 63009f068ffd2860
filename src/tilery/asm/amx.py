"""Assembling and disassembling AMX. Intel's syntax is printed; AT&T's is read too."""

import re
from functools import cache
from itertools import combinations

from tilery.asm import x86_addresses
from tilery.asm.syntax import Line, Piece, Record, Statement, check_count
from tilery.catalog import Support, Target, instructions, lookup, support
from tilery.catalog.amx import LATER
from tilery.errors import TileryError

_VEX, _MAP_0F38, _ADDRESS_32 = 0xC4, 2, 0x67


@cache
def _records(target: Target) -> dict[str, Record]:
    records: tuple[Record, ...] = (*instructions(target), *support(target))
    return {record.name: record for record in records if record.encoding}


def _kinds(record: Record) -> dict[str, str]:
    """Each operand's name, and what it may be."""
    return {kind: kind for kind in record.operands} if isinstance(record, Support) else dict.fromkeys("DAB", "tile")


def _record(mnemonic: Piece, target: Target) -> Record:
    name = mnemonic.text
    if name in _records(target):
        return _records(target)[name]
    if feature := next((feature for feature, starts in LATER.items() if name.startswith(starts)), None):
        raise mnemonic.error(f"{name} belongs to {feature}, which {target.name} lacks")
    if name in lookup.spellings(target):
        raise mnemonic.error(f"{name} is not AMX; on x86 Tilery assembles {', '.join(_records(target))}")
    raise mnemonic.error(lookup.missing(name, target))


def _tile(piece: Piece, name: str) -> int:
    found = re.fullmatch(r"%?tmm(\d+)", piece.text)
    if not found:
        raise piece.error(f"{name} must be a tile register, tmm0 to tmm7")
    if int(found[1]) > 7:
        raise piece.error("register out of range: the tiles are tmm0 to tmm7")
    return int(found[1])


def encode(line: Line, target: Target) -> Statement:
    record = _record(line.mnemonic, target)
    assert record.encoding
    kinds = _kinds(record)
    check_count(line, list(kinds))
    is_att = any("%" in piece.text for piece in line.operands)
    if is_att and (bare := next((piece for piece in line.operands if piece.text.startswith("tmm")), None)):
        raise bare.error("write % before every register (AT&T's order of operands) or before none (Intel's)")
    pieces = dict(zip(kinds, line.operands[:: -1 if is_att else 1], strict=True))
    tiles = {name: _tile(piece, name) for name, piece in pieces.items() if kinds[name] == "tile"}
    for first, second in combinations(tiles, 2):
        if tiles[first] == tiles[second]:
            raise pieces[second].error(f"{first} and {second} are the same tile; all three must be distinct")
    texts = {name: f"tmm{number}" for name, number in tiles.items()}
    reg, rm, third = (*tiles.values(), 0, 0, 0)[:3]
    extensions, tail, start = 0, bytes([0xC0 | reg << 3 | rm]), b""
    for name in pieces.keys() - tiles.keys():
        address = x86_addresses.read(pieces[name], has_stride=name == "rows")
        extensions, tail = x86_addresses.encode(address, reg, force_sib=name == "rows")
        texts[name], start = x86_addresses.spell(address), bytes([_ADDRESS_32] * address.narrow)
    vex = _VEX, (7 ^ extensions) << 5 | _MAP_0F38, (15 ^ third) << 3 | record.encoding.prefix, record.encoding.opcode
    return Statement(record, {name: texts[name] for name in kinds}, start + bytes(vex) + tail)


def decode(data: bytes, target: Target) -> tuple[str, int]:
    """The text of the first instruction, and its size."""
    narrow = data[0] == _ADDRESS_32
    escape, first, second, opcode, modrm = data[narrow:].ljust(5, b"\0")[:5]
    if len(data) < 5 + narrow and escape == _VEX:
        return "", 5 + narrow
    in_registers, reg = modrm >= 0xC0, modrm >> 3 & 7
    for record in _records(target).values():
        kinds = _kinds(record)
        if record.encoding == ("VEX", opcode, second & 3) and in_registers == (set(kinds.values()) <= {"tile"}):
            break
    else:
        escape = 0
    if (escape, first & 0x9F, second & 0x84) != (_VEX, 0x80 | _MAP_0F38, 0):
        raise TileryError(
            f"these bytes are not one of {target.name}'s AMX instructions, which are all that Tilery decodes"
        )
    tiles, size, memory = [reg, modrm & 7, 15 ^ second >> 3][: list(kinds.values()).count("tile")], 1, ""
    if not in_registers:
        address, size = x86_addresses.decode(data[narrow + 4 :], 7 ^ first >> 5, narrow)
        memory = x86_addresses.spell(address)
    unused = (not tiles and reg) or (len(tiles) < 3 and (second >> 3 != 15 or (in_registers and modrm & 7)))
    if unused or (in_registers and first >> 5 != 7) or ("rows" in kinds and modrm & 7 != 4):
        raise TileryError(f"these bytes have {record.name}'s opcode, but not its form of operands")
    operands = (f"tmm{tiles.pop(0)}" if kind == "tile" else memory for kind in kinds.values())
    return f"{record.name} {', '.join(operands)}".rstrip(), narrow + 4 + size
