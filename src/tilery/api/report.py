"""What a compiled kernel is made of, read from its assembly, and why."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tilery.catalog import Instruction, Target
from tilery.catalog.models import model
from tilery.codegen import run_ptxas
from tilery.errors import TileryError

_VECTOR_REGISTER = {"x86": r"%[txyz]mm(\d+)", "arm": r"\b[vq](\d+)\b"}
_SPILL = re.compile(r"^(?!.* 8-byte).*\b(Spill|Reload)\b")  # of vector registers: a CPU's pointers cost little


@dataclass(frozen=True)
class Report:
    target: str
    instruction: str
    shape: tuple[int, int, int]  # the instruction's M, N and K
    schedule: dict[str, int | str]
    registers: int | None  # None where a later tool allocates them
    spills: int | None  # in the main loop; on NVIDIA, words stored and reloaded anywhere
    shared_memory: int  # bytes; a thread's scratch memory on a CPU
    main_loop: dict[str, int]  # how often each mnemonic appears
    notes: tuple[str, ...]

    def __str__(self) -> str:
        where = "kernel" if self.target.startswith("sm_") else "main loop"
        rows = {
            "target": self.target,
            "instruction": f"{self.instruction} ({'x'.join(map(str, self.shape))})".removesuffix(" (0x0x0)"),
            "schedule": ", ".join(f"{name} {value}" for name, value in self.schedule.items()),
            "registers": "allocated by ptxas" if self.registers is None else self.registers,
            "spills": "decided by ptxas" if self.spills is None else f"{self.spills} in the {where}",
            "shared memory": f"{self.shared_memory} bytes",
            "main loop": ", ".join(f"{count} {name}" for name, count in self.main_loop.items()),
        }
        return "\n".join(
            [*(f"{name:<14}{value}" for name, value in rows.items()), *(f"- {note}" for note in self.notes)]
        )


def matcher(mnemonic: str) -> Callable[[str], object]:
    return re.compile(re.escape(mnemonic).replace("231", r"\d+")).match  # LLVM picks an FMA's operand order


def main_loop(assembly: str, mnemonic: str) -> list[str]:
    """The lines of the innermost loop with the most of `mnemonic`, or all lines if no loop has it."""
    lines = [line.strip().removeprefix("{vex}\t") for line in assembly.splitlines()]
    is_wanted = matcher(mnemonic)
    labels: dict[str, int] = {}
    loops = []
    for at, line in enumerate(lines):
        if label := re.match(r"([.$\w]+):", line):
            labels[label[1]] = at
        elif (jump := re.search(r"\s([.$]L\w+);?$", line)) and jump[1] in labels:
            loops.append((labels[jump[1]], at + 1))
    loops = [(start, stop) for start, stop in loops if any(map(is_wanted, lines[start:stop]))]
    innermost = [loop for loop in loops if not any(loop[0] <= other[0] and other[1] < loop[1] for other in loops)]
    bodies = [lines[start:stop] for start, stop in innermost] or [lines]
    # On a CPU an activation's FMAs look like the product's, but only the product's are pinned by inline assembly.
    body = max(
        bodies, key=lambda body: (bool({"#APP", "//APP"} & set(body)), sum(bool(is_wanted(line)) for line in body))
    )
    return [line for line in body if re.match(r"(@!?%\w+\s+)?[a-z]([\w.]|::)*(\s|;|$)", line)]


def _from_ptxas(ptx: str, target: Target) -> tuple[int | None, int | None, list[str]]:
    """PTX has as many registers as it likes. Only ptxas knows what the chip will run."""
    try:
        log = run_ptxas(ptx, target)[1]
    except TileryError as error:
        return None, None, [f"Registers and spills are unknown: {error}"]
    registers, spilled = re.findall(r"Used (\d+) registers", log), re.findall(r"(\d+) bytes spill", log)
    warnings = [f"ptxas says: {line.partition(': ')[2]}" for line in log.splitlines() if re.search("Loss|warn", line)]
    return int(registers[0]), sum(map(int, spilled)) // 4, warnings


def measure(
    assembly: str,
    target: Target,
    instruction: Instruction | None,
    schedule: dict[str, int | str],
    shared_memory: int,
    notes: list[str],
) -> Report:
    name = instruction.name if instruction else "none"
    loop = main_loop(assembly, name)
    registers, spills = None, None
    if target.is_cpu:
        registers = len(set(re.findall(_VECTOR_REGISTER[target.architecture], "\n".join(loop))))
    elif found := re.search(r"\.vgpr_count:\s+(\d+)", assembly):
        registers = int(found[1])
    if target.architecture == "nvidia":
        registers, spills, said = _from_ptxas(assembly, target)
        notes = [*notes, *said]
    elif registers is not None:
        spills = sum(bool(_SPILL.search(line)) for line in loop)
    mix = Counter(line.split()[line.startswith("@")] for line in loop)
    if spilled := re.search(r"\.private_segment_fixed_size:\s+([1-9]\d*)", assembly):
        notes = [*notes, f"Each lane spills {spilled[1]} bytes to memory, which is slow; use fewer tiles."]
    if instruction and instruction.arithmetic:
        notes = [*notes, f"{instruction.name} {instruction.arithmetic}."]
    if instruction and not (arithmetic := model(instruction, target)).bit_verified:
        notes = [*notes, f"{instruction.name} is emulated by {arithmetic}."]
    shape = (instruction.m, instruction.n, instruction.k) if instruction else (0, 0, 0)
    return Report(
        target.name,
        name,
        shape,
        schedule,
        registers,
        spills,
        shared_memory,
        dict(mix.most_common()),
        tuple(notes),
    )
