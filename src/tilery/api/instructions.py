"""The catalog and the assembler, by the names of targets."""

from tilery import asm
from tilery.asm.listing import hex_bytes
from tilery.catalog import Instruction, Target, lookup, named_target
from tilery.errors import TileryError


def target_from(name: str) -> Target:
    if str(name).strip().lower() != "host":
        return named_target(name)
    from tilery.runtime.host import host_target  # only here, because it loads LLVM

    return host_target()


def instructions(target: str = "host") -> list[Instruction]:
    """A target's matrix instructions: one record for each mnemonic, with its modifiers at their defaults."""
    return [records[0] for records in lookup.mnemonics(target_from(target)).values()]


def instruction(
    name: str, target: str = "host", *, a: object = None, b: object = None, **modifiers: object
) -> Instruction:
    """One instruction, by its mnemonic, its LLVM intrinsic or IREE's name for it.

    `a` and `b` choose element types where the instruction has a choice. A modifier is a number,
    or a list of bits as assembly writes it: `op_sel=4` and `op_sel=[0, 0, 1]` are the same.
    """
    return lookup.find(name, target_from(target), a, b, modifiers)


def assemble(text: str, target: str) -> bytes:
    """The machine code of one line of assembly, or of several."""
    if not isinstance(text, str):
        raise TileryError(f"assemble takes a string, not {type(text).__name__}")
    return b"".join(asm.assemble(text, target_from(target)))


def disassemble(data: bytes | str, target: str) -> str:
    """A line for each instruction in some bytes, or in text that spells them in hexadecimal."""
    chip = target_from(target)
    if isinstance(data, str):
        data = hex_bytes(data, in_words=chip.architecture == "amd")
    try:
        code = memoryview(data).tobytes()
    except TypeError, ValueError:
        raise TileryError(f"disassemble takes bytes, not {type(data).__name__}") from None
    if not code:
        raise TileryError("there are no bytes to disassemble")
    return "\n".join(asm.disassemble(code, chip))
