"""`tilery explain`. It reads its own options, because loading Typer would take longer than the answer does."""

import json
import re
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tilery.api import explain as explaining
from tilery.api import places
from tilery.cli.files import write
from tilery.errors import TileryError

_OPTIONS = {
    "a": ("TYPE", "A's element type, where the instruction has a choice."),
    "b": ("TYPE", "B's element type."),
    "matrix": ("OPERAND", "Show where each element is."),
    "registers": ("OPERAND", "Show what each lane's registers hold."),
    "element": ("A,ROW,COL[,BLOCK]", "Show where one element is."),
    "lane": ("A,LANE[,REG]", "Show what one lane holds."),
    "inputs": ("ROW,COL[,BLOCK]", "Show what feeds one element of D."),
    "svg": ("FILE", "Draw the lane map in this file."),
}


def explain() -> None:
    """Describe an instruction: shape, types, registers, rate, layouts, and what its modifiers do."""
    options = _options()
    found = explaining.explain(" ".join(options.words), options.target, a=options.a, b=options.b)
    answers = _answers(found, options)
    if options.svg is not None:
        write(Path(options.svg), found.svg().encode())
    if options.json:
        print(json.dumps(_data(found, answers)))
        return
    tables = {"matrix": places.matrix_table, "registers": places.register_table}
    shown = [tables[x](each) if x in tables else "\n".join(map(repr, each)) for x, each in answers.items()]
    print("\n\n".join(shown) or found)


def _options() -> Namespace:
    usage = "tilery explain NAME-OR-LINE --target NAME [options]"
    parser = ArgumentParser("tilery explain", usage, explain.__doc__, allow_abbrev=False)
    parser.add_argument(
        "words", nargs="+", metavar="NAME-OR-LINE", help="A name, with any modifiers after it, or a line of assembly."
    )
    parser.add_argument("--target", default="host", metavar="NAME", help="A chip from `tilery targets`.")
    for name, (value, meaning) in _OPTIONS.items():
        parser.add_argument(f"--{name}", metavar=value, help=meaning)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    return parser.parse_intermixed_args(sys.argv[2:])


def _answers(found: explaining.Explanation, options: Namespace) -> dict[str, list[places.Place]]:
    whole = {"matrix": options.matrix, "registers": options.registers}
    answers = {option: found.places(operand) for option, operand in whole.items() if operand is not None}
    if options.element is not None:
        answers["element"] = found.where(*_query("--element", options.element, "A,3,5", 2, 3))
    if options.lane is not None:
        answers["lane"] = found.held(*_query("--lane", options.lane, "A,17", 1, 2))
    if options.inputs is not None:
        feeding = found.inputs(*_query("--inputs", options.inputs, "3,5", 2, 3))
        answers["inputs"] = [place for each in feeding.values() for place in each]
    return answers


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
