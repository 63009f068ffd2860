"""`tilery.explain`: all that the catalog knows about an instruction, or about one line of assembly."""

import re
from dataclasses import dataclass
from typing import Any

from tilery import asm
from tilery.api import description
from tilery.api.instructions import target_from
from tilery.api.places import Place, places, select
from tilery.asm.syntax import integer, tight
from tilery.catalog import Instruction, Support, Target, lookup
from tilery.catalog.lane_map import lane_map
from tilery.errors import TileryError

_MODIFIER = re.compile(r"(clamp\b(?![:=])|[a-z]\w{0,40}(?=[:=]))(?:[:=](?:(\w{1,12})\b|\[([01](?:,[01])*)\]))?[ ,]?")


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as text, and shows in a notebook as a lane map."""

    record: Instruction | Support
    target: Target
    statement: asm.Statement | None = None  # if a whole line of assembly was given

    @property
    def instruction(self) -> Instruction:
        if isinstance(self.record, Support):
            raise TileryError(f"{self.record.name} only moves data, so it has no layout")
        return self.record

    def facts(self) -> dict[str, Any]:
        """What is printed, as plain data."""
        return description.facts(self.record, self.target, self.statement)

    def places(self, operand: str) -> list[Place]:
        """Every element of an operand, and where it is."""
        return places(self.instruction, operand, self.statement.operands if self.statement else {})

    def where(self, operand: str, row: int, column: int, block: int = 0) -> list[Place]:
        """The registers that hold one element."""
        return select(self.places(operand), row=row, column=column, block=block)

    def held(self, operand: str, lane: int, register: int | None = None) -> list[Place]:
        """The elements that one lane holds, or one of its registers. Registers count from the operand's first."""
        return select(self.places(operand), lane=lane, **({} if register is None else {"register": register}))

    def inputs(self, row: int, column: int, block: int = 0) -> dict[str, list[Place]]:
        """One element of D, and all that is read from registers to make it."""
        found = {"D": self.where("D", row, column, block)}
        for name, fragment in self.instruction.operands.items():
            if name != "D" and fragment.passing != "descriptor":
                line = {"row": row} if name[-1] != "B" else {}
                line |= {"column": column} if name[-1] in "BC" else {}
                found[name] = sorted(select(self.places(name), block=block, **line), key=lambda each: each.cell[4:])
        return found

    def svg(self) -> str:
        return lane_map(self.instruction)

    def _repr_svg_(self) -> str | None:
        return None if isinstance(self.record, Support) else self.svg()

    def __repr__(self) -> str:
        return description.text(self.facts())


def explain(text: str, target: str = "host", *, a: object = None, b: object = None, **modifiers: object) -> Explanation:
    """Explain a line of assembly, or a name. Modifiers may follow a name, as in "v_mfma_f32_4x4x1f32 cbsz:2"."""
    chip = target_from(target)
    if not isinstance(text, str):
        raise TileryError(f"explain takes a name or a line of assembly, not {type(text).__name__}")
    lines = [row.code for row in asm.code_lines(text, chip)]
    if chip.architecture == "nvidia" and len(lines) > 1 and all(line.startswith("{") for line in lines[1:]):
        lines = [" ".join(lines)]  # LLVM gives each operand a line
    if len(lines) != 1:
        raise TileryError(f"explain takes one name or one line of assembly, not {len(lines)}")
    name, *words = lines[0].split()
    if chip.architecture == "nvidia" and "{" in lines[0]:
        name, words = name.partition("{")[0], []  # PTX registers are virtual, so only the mnemonic says anything
    written = _written_modifiers(words)
    mover = next(iter(lookup.movers(name.lower(), chip)), None)
    has_options = bool(modifiers) or a is not None or b is not None
    if written is not None and not (mover and (words or has_options)):
        return Explanation(mover or lookup.find(name, chip, a, b, {**written, **modifiers}), chip)
    if has_options:
        raise TileryError("this line takes no further types or modifiers; write them in it as assembly does")
    statement = asm.parse(lines[0], chip)
    return Explanation(statement.record, chip, statement)


def _written_modifiers(words: list[str]) -> dict[str, object] | None:
    """The modifiers after a bare name, or None if the words are operands."""
    found: dict[str, object] = {}
    text, at = tight(" ".join(words).lower()), 0
    while at < len(text):
        if not (match := _MODIFIER.match(text, at)):
            return None
        name, number, bits = match.groups()
        if name in found:
            raise TileryError(f"{name} is given twice; write each modifier once")
        found[name], at = [int(bit) for bit in bits.split(",")] if bits else integer(number or "1"), match.end()
    return found
