"""`tilery instructions` and `tilery explain`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilery.api import description, places
from tilery.api import explain as explaining
from tilery.api import instructions as listing
from tilery.catalog import Target
from tilery.cli import common
from tilery.cli.assembly import TargetName, write
from tilery.errors import TileryError

Query = str | None


def instructions(target: TargetName = "host", as_json: common.Json = False) -> None:
    """List a target's matrix instructions and its limits."""
    chip = listing.target_from(target)
    rows = [description.summary(record, chip) for record in listing.instructions(target)]
    if as_json:
        common.print_json(rows)
        return
    print(f"{chip.name}: {len(rows)} instructions; {_limits(chip)}\n")
    print(places.table([("instruction", "MxNxK", "A", "B", "D", "cycles", ""), *map(_row, rows)]))


def _limits(chip: Target) -> str:
    if chip.is_cpu:
        tiles = ", 8 tile registers of 16 rows of 64 bytes" * ("amx-tile" in chip.features)
        return f"{chip.registers} vector registers of {chip.vector_bytes} bytes{tiles}"
    return (
        f"waves of {' or '.join(map(str, chip.waves))}; {chip.registers} registers for a lane, "
        f"of {chip.register_file_bytes >> 10} KiB in a compute unit; a workgroup has up to "
        f"{chip.workgroup_threads} threads and {chip.scratch_bytes >> 10} KiB of shared memory"
    )


def _row(facts: dict[str, Any]) -> tuple[object, ...]:
    kinds = [f"{facts['blocks']} blocks"] * (facts["blocks"] > 1) + [x for x in ("sparse", "scaled") if facts[x]]
    shape, types = "x".join(str(facts[x]) for x in "mnk"), ("/".join(facts[f"{x}_types"]) for x in "ab")
    return facts["name"], shape, *types, facts["d"], facts["cycles"] or "", ", ".join(kinds)


def explain(
    words: Annotated[
        list[str], Argument(metavar="NAME-OR-LINE", help="A name, with any modifiers after it, or a line of assembly.")
    ],
    target: TargetName = "host",
    a: common.A = None,
    b: Annotated[str | None, Option("--b", metavar="TYPE", help="B's element type.")] = None,
    matrix: Annotated[Query, Option(metavar="OPERAND", help="Show where each element is.")] = None,
    registers: Annotated[Query, Option(metavar="OPERAND", help="Show what each lane's registers hold.")] = None,
    element: Annotated[Query, Option(metavar="A,ROW,COL[,BLOCK]", help="Show where one element is.")] = None,
    lane: Annotated[Query, Option(metavar="A,LANE[,REG]", help="Show what one lane holds.")] = None,
    inputs: Annotated[Query, Option(metavar="ROW,COL[,BLOCK]", help="Show what feeds one element of D.")] = None,
    svg: Annotated[Path | None, Option(metavar="FILE", help="Draw the lane map in this file.")] = None,
    as_json: common.Json = False,
) -> None:
    """Describe an instruction: shape, types, registers, rate, layouts, and what its modifiers do."""
    found = explaining.explain(" ".join(words), target, a=a, b=b)
    answers = {
        option: found.places(operand)
        for option, operand in (("matrix", matrix), ("registers", registers))
        if operand is not None
    }
    if element is not None:
        answers["element"] = found.where(*_query("--element", element, "A,3,5", 2, 3))
    if lane is not None:
        answers["lane"] = found.held(*_query("--lane", lane, "A,17", 1, 2))
    if inputs is not None:
        feeding = found.inputs(*_query("--inputs", inputs, "3,5", 2, 3))
        answers["inputs"] = [place for each in feeding.values() for place in each]
    if svg is not None:
        write(svg, found.svg().encode())
    if as_json:
        print(json.dumps(_data(found, answers)))
        return
    tables = {"matrix": places.matrix_table, "registers": places.register_table}
    shown = [tables[x](each) if x in tables else "\n".join(map(repr, each)) for x, each in answers.items()]
    print("\n\n".join(shown) or found)


def _query(option: str, text: str, example: str, least: int, most: int) -> list[Any]:
    """An option's numbers, after its operand if the example has one."""
    parts = re.split(r"[,:\s]+", text.strip())
    operand, numbers = (parts[:1], parts[1:]) if example[0].isalpha() else ([], parts)
    if not least <= len(numbers) <= most or not all(re.fullmatch(r"[0-9]{1,9}", each) for each in numbers):
        raise TileryError(f"{option} takes something like {example}, not {text[:40]!r}")
    return [*operand, *map(int, numbers)]


def _data(found: explaining.Explanation, answers: dict[str, list[places.Place]]) -> dict[str, Any]:
    facts = found.facts()
    for name, operand in facts.get("operands", {}).items():
        operand["cells"] = found.instruction.cells(name) if operand["registers"] else None
    for option, each in answers.items():
        facts[option] = [{"element": x.element, "location": x.location, **x.cell._asdict()} for x in each]
    return facts
