"""Where a record's opcode, operands and modifiers go in each of AMD's encodings.

An instruction is one little-endian number. VOP3PX is a scale load in the low 64 bits and an MFMA in the high 64.
"""

from functools import lru_cache
from typing import NamedTuple

from tilery.asm.amd_operands import Slot
from tilery.asm.syntax import Record
from tilery.catalog import Instruction, Support, Target
from tilery.catalog.mfma import LOAD_SCALE
from tilery.formats import f64

CDNA, RDNA, VOP1 = 0x1A7 << 23, 0x198 << 23, 0x3F << 25  # the top bits of the first word
SOURCES = (32, 41, 50)
SCALED = 1 << 11  # abid's first bit tells an MFMA that a scale load came before it
_OP_SEL_HI = 3 << 59
_THIRD_OP_SEL_HI = 1 << 14


class Field(NamedTuple):
    """A modifier's place in an encoding."""

    at: int
    bits: int
    listed: int = 0  # how many bits its text lists, if it is not a number


class Form(NamedTuple):
    size: int
    fixed: int
    slots: tuple[Slot, ...]
    fields: dict[str, Field]


_FIELDS = {
    "cbsz": Field(8, 3),
    "abid": Field(11, 4),
    "blgp": Field(61, 3),
    "neg": Field(61, 3, 3),
    "neg_lo": Field(61, 3, 3),
    "neg_hi": Field(8, 3, 3),
    "op_sel": Field(11, 3, 3),
    "op_sel_hi": Field(59, 2, 3),
    "index_key": Field(11, 2),
    "clamp": Field(15, 1),
}


@lru_cache(maxsize=1024)
def form(record: Record, target: Target) -> Form:
    fields = {each.name: _FIELDS[each.name] for each in record.modifiers}
    if isinstance(record, Support):
        return _support(record, fields)
    assert record.encoding
    opcode = record.encoding.opcode << 16
    if record.encoding.form == "VOP3P":
        slots = _slots(record, "vgpr", "vgpr")
        if "rdna3" in target.features and target.wave == 32:
            # LLVM spells these constants as f64, whatever the sums' type.
            slots = tuple(slot._replace(format=f64) for slot in slots)
        return Form(8, RDNA | opcode | _OP_SEL_HI | _THIRD_OP_SEL_HI, slots, fields)
    slots = _slots(record, "vgpr agpr", "agpr" if "cdna1" in target.features else "vgpr agpr")
    if record.encoding.form == "VOP3P-MAI":
        return Form(8, CDNA | opcode, slots, fields)
    slots = tuple(slot._replace(at=slot.at + 64, agpr_bit=slot.agpr_bit and slot.agpr_bit + 64) for slot in slots)
    scales = Slot("scale_A", SOURCES[0], 9, "vgpr"), Slot("scale_B", SOURCES[1], 9, "vgpr")
    fields |= {name: fields[name]._replace(at=fields[name].at + 64) for name in ("cbsz", "blgp")}
    return Form(16, CDNA | LOAD_SCALE.encoding.opcode << 16 | (CDNA | opcode | SCALED) << 64, slots + scales, fields)


def _slots(record: Instruction, factors: str, sums: str) -> tuple[Slot, ...]:
    def slot(name: str, at: int, kinds: str, agpr_bit: int) -> Slot:
        operand = record.operands[name]
        chooses = "vgpr agpr" in kinds
        return Slot(name, at, 9 if at else 8, kinds, operand.registers, agpr_bit if chooses else None, record.c.format)

    # LLVM takes no constant C on CDNA1, whose sums are in AGPRs only.
    last = ("index", "vgpr") if record.sparse else ("C", sums if sums == "agpr" else f"{sums} constant")
    return (
        slot("D", 0, sums, 15),
        slot("A", SOURCES[0], factors, 59),
        slot("B", SOURCES[1], factors, 60),
        slot(last[0], SOURCES[2], last[1], 15),
    )


def _support(record: Support, fields: dict[str, Field]) -> Form:
    (first, second), opcode = record.operands, record.encoding.opcode
    if record.encoding.form == "VOP1":
        return Form(4, VOP1 | opcode << 9, (Slot("destination", 17, 8, first), Slot("source", 0, 9, second)), {})
    fixed = CDNA | opcode << 16 | _THIRD_OP_SEL_HI
    if record is not LOAD_SCALE:
        return Form(8, fixed | _OP_SEL_HI, (Slot("destination", 0, 8, first), Slot("source", 32, 9, second)), {})
    slots = Slot("scale_A", SOURCES[0], 9, first), Slot("scale_B", SOURCES[1], 9, second)
    return Form(8, fixed, slots, {name: field._replace(listed=2) for name, field in fields.items()})
