"""Assembling and disassembling AMD's matrix instructions."""

import re
from collections.abc import Sequence
from functools import cache

from tilery.asm import amd_operands
from tilery.asm.amd_forms import CDNA, RDNA, SCALED, Field, Form, form
from tilery.asm.amd_operands import VECTOR, Operand, Slot, register_name
from tilery.asm.syntax import Line, Piece, Record, Statement, check_count, integer, tight
from tilery.catalog import Instruction, Target, instructions, lookup, named_target, support
from tilery.errors import TileryError

_WORD = re.compile(r"(?:\[[^\]]*\]|\s*:\s*|[^\s\[:])+")
_FIRST_OPERAND = re.compile(r"[^\s\[]*(\s*\[[^\]]*\])?")


def encode(line: Line, target: Target) -> Statement:
    name = line.mnemonic.text
    records: Sequence[Record] = lookup.spellings(target).get(name) or lookup.movers(name, target)
    if not records:
        raise line.mnemonic.error(lookup.missing(name, target))
    line, words = _split_modifiers(line)
    check_count(line, [slot.name for slot in form(records[0], target).slots])
    record, settings = _modifiers(records, words, form(records[0], target))
    layout = form(record, target)
    operands = {
        slot.name: _operand(piece, slot, record, target)
        for slot, piece in zip(layout.slots, line.operands, strict=True)
    }
    _check_together(record, operands)
    word = layout.fixed
    for slot in layout.slots:
        operand = operands[slot.name]
        word |= operand.code % (1 << slot.bits) << slot.at
        if operand.kind == "agpr" and slot.agpr_bit is not None:
            word |= 1 << slot.agpr_bit
    for each in record.modifiers:
        word |= settings.get(each.name, each.values[0]) << layout.fields[each.name].at
    texts = {slot.name: amd_operands.spell(slot, word) for slot in layout.slots}
    return Statement(_with_settings(record, settings), texts, word.to_bytes(layout.size, "little"))


def _split_modifiers(line: Line) -> tuple[Line, list[Piece]]:
    """Modifiers follow the last operand, with or without commas."""
    operands: list[Piece] = []
    words: list[Piece] = []
    for piece in line.operands:
        first = _FIRST_OPERAND.match(piece.text)
        is_modifier = re.match(r"clamp\b|\w+\s*:", piece.text)
        end = first.end() if first and not is_modifier else 0
        if not is_modifier:
            if words:
                raise words[0].error("operands are separated by commas, and come before any modifier")
            operands.append(piece.part(0, end))
        words += [piece.part(*found.span()) for found in _WORD.finditer(piece.text, end)]
        if stray := _WORD.sub("", piece.text[end:]).strip():
            raise piece.error(f"unexpected {stray!r}")
    return Line(line.mnemonic, operands), words


def _modifiers(records: Sequence[Record], words: list[Piece], layout: Form) -> tuple[Record, dict[str, int]]:
    """The record that the modifiers pick, and their values."""
    settings: dict[str, int] = {}
    order = list(layout.fields)
    for word in words:
        name, _, text = tight(word.text).partition(":")
        try:
            if name not in order:
                raise lookup.unsupported(records[0], name)
            if any(order.index(earlier) >= order.index(name) for earlier in settings):
                raise TileryError(f"{name} is out of order: write each modifier once, as {', '.join(order)}")
            settings[name] = _value(name, text, layout.fields[name])
            records = lookup.allowing(records, name, settings[name])
            _with_settings(records[0], settings)
        except TileryError as error:
            raise word.error(error) from None
    return records[0], settings


def _with_settings(record: Record, settings: dict[str, int]) -> Record:
    if isinstance(record, Instruction):
        return lookup.configured([record], settings)
    chosen = (each._replace(values=(settings.get(each.name, each.values[0]),)) for each in record.modifiers)
    return record._replace(modifiers=tuple(chosen))


def _value(name: str, text: str, field: Field) -> int:
    if field.bits == 1:
        if text:
            raise TileryError(f"{name} takes no value")
        return 1
    if field.listed:
        if not re.fullmatch(rf"\[[01](,[01]){{0,{field.listed - 1}}}\]", text):
            raise TileryError(f"{name} takes a list of {field.listed} bits, as in {_modifier_text(name, 1, field)}")
        return int(text[1:-1:2][::-1], 2)
    number = integer(text)
    if number is None:
        raise TileryError(f"{name} takes a number, as in {name}:1")
    return number


def _modifier_text(name: str, value: int, field: Field) -> str:
    if field.listed:
        return f"{name}:[{','.join(str(value >> at & 1) for at in range(field.listed))}]"
    return name if field.bits == 1 else f"{name}:{value}"


def _operand(piece: Piece, slot: Slot, record: Record, target: Target) -> Operand:
    operand = amd_operands.read(piece, slot)
    file, first = operand.kind[0], operand.code % VECTOR
    if operand.registers != slot.registers:
        raise piece.error(
            f"wrong register count: {slot.name} takes {slot.registers}{_why_so_many(record, slot, operand, target)}, "
            f"not {operand.registers}; try {register_name(file, min(first, VECTOR - slot.registers), slot.registers)}"
        )
    if operand.code >= VECTOR and slot.registers > 1 and first % target.tuple_alignment:
        aligned = register_name(file, first - 1, slot.registers)
        raise piece.error(
            f"{slot.name} is misaligned: on {target.name} a tuple starts at an even register, as {aligned}"
        )
    return operand


def _why_so_many(record: Record, slot: Slot, operand: Operand, target: Target) -> str:
    if not isinstance(record, Instruction):
        return ""
    for wave in set(target.waves) - {target.wave}:
        other = named_target(f"{target.processor}:wave{wave}")
        if lookup.find(record.name, other).operands[slot.name].registers == operand.registers:
            return f" in wave{target.wave} (this count is for {other.processor}:wave{wave})"
    chooser = {"A": "cbsz", "B": "blgp"}.get(slot.name, "")
    if len(lookup.mnemonics(target)[record.name]) > 1 and lookup.legal_values([record], chooser):
        return f" for the format {record.operands[slot.name].format}, which {chooser}:{record.setting(chooser)} picks"
    return ""


def _check_together(record: Record, operands: dict[str, Operand]) -> None:
    scalars = [each for each in operands.values() if each.kind == "sgpr"]
    if len({each.code for each in scalars}) > 1:
        raise scalars[1].piece.error("the constant bus carries one scalar register; repeat the first, or use a VGPR")
    if not isinstance(record, Instruction) or not record.encoding:
        return
    d, c = operands["D"], operands.get("C")
    if record.encoding.form == "VOP3P":
        for name in "AB":
            if d.overlaps(operands[name]):
                raise operands[name].piece.error(f"D overlaps {name}, which is still being read when D is written")
    elif c and c.kind not in ("constant", d.kind):
        raise c.piece.error(f"C must be in the same register file as D, so in {d.kind.upper()}s")
    elif c and d.registers > 4 and d.overlaps(c) and d.code != c.code:
        raise c.piece.error("C partly overlaps D; they must be the same registers or share none")


@cache
def _by_opcode(target: Target) -> dict[tuple[int, int], list[Record]]:
    """Records by their size and the bits that name them."""
    found: dict[tuple[int, int], list[Record]] = {}
    records: tuple[Record, ...] = (*instructions(target), *support(target))
    for record in records:
        layout = form(record, target)
        found.setdefault((layout.size, _key(layout.fixed, layout.size)), []).append(record)
    return found


def _key(word: int, size: int) -> int:
    return word & {4: 0xFE01FE00, 8: 0xFFFF0000, 16: 0xFFFF0000 << 64 | SCALED << 64 | 0xFFFF0000}[size]


def decode(data: bytes, target: Target) -> tuple[str, int]:
    """The text of the first instruction, and its size."""
    word, known = int.from_bytes(data, "little"), _by_opcode(target)
    size = next((size for size in (16, 8, 4) if (size, _key(word, size)) in known), None)
    if size is None:
        if len(data) < 4:
            return "", 4
        is_packed = word & 0xFF800000 == (RDNA if len(target.waves) > 1 else CDNA)
        what = f"VOP3P opcode {word >> 16 & 127} is" if is_packed else "these bytes are"
        raise TileryError(f"{what} not one of {target.name}'s matrix instructions, which are all that Tilery decodes")
    if len(data) < size:
        return "", size
    records: Sequence[Record] = known[size, _key(word, size)]
    modifiers = []
    for each, (name, field) in zip(records[0].modifiers, form(records[0], target).fields.items(), strict=True):
        value = word >> field.at & (1 << field.bits) - 1
        records = [record for record in records if value in lookup.legal_values([record], name)] or records
        # LLVM leaves out a modifier at its usual value, which for op_sel_hi is all ones of a lone scale load's.
        if value != each.values[0] or (name == "op_sel_hi" and size == 16):
            modifiers.append(_modifier_text(name, value, field))
    operands = ", ".join(amd_operands.spell(slot, word) for slot in form(records[0], target).slots)
    return " ".join((records[0].name, operands, *modifiers)), size
