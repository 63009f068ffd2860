"""Options and output that several commands share."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from tilery.errors import TileryError

M = Annotated[int | None, Option("-m", help="Rows of A.", show_default=False)]
N = Annotated[int | None, Option("-n", help="Columns of B.", show_default=False)]
K = Annotated[int | None, Option("-k", help="Columns of A and rows of B.", show_default=False)]
A = Annotated[str | None, Option("--a", metavar="TYPE", help="A's element type.", show_default=False)]
B = Annotated[str | None, Option("--b", metavar="TYPE", help="B's element type; A's if left out.", show_default=False)]
Out = Annotated[str | None, Option("--out", metavar="TYPE", help="The result's element type.", show_default=False)]
Bias = Annotated[bool, Option("--bias", help="Add a bias to each column.")]
Activation = Annotated[str | None, Option(metavar="NAME", help="relu, gelu, gelu_tanh or silu.", show_default=False)]
Precision = Annotated[str, Option(metavar="NAME", help="exact, or the rounding to permit: tf32, bf16 or int8.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
BLayout = Annotated[str, Option(help="How B is stored: kn, nk or packed.")]
KernelName = Annotated[str | None, Argument(metavar="[FILE.py:KERNEL]", help="Your kernel.", show_default=False)]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE,...", help="Your kernel's sizes, constants and types.", show_default=False),
]


def fields(texts: Iterable[str] | None) -> dict[str, Any]:
    """The values of lists such as tiles_m=4,stages=2."""
    found: dict[str, Any] = {}
    for part in (part for text in texts or () for part in text.split(",")):
        name, _, value = map(str.strip, part.partition("="))
        if not (name and value) or name in found:
            raise TileryError(f"a list gives each field once, as in tiles_m=4,stages=2; {part[:40]!r} does not")
        found[name] = _value(value)
    return found


def _value(text: str) -> object:
    for kind in (int, float) if len(text) < 30 else ():
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def require_apart(kernel: str | None, settings: object, is_for_matmul: bool) -> None:
    if kernel and is_for_matmul:
        raise TileryError("some of these options are the matmul's; your kernel takes -m -n -k, --a --b --out and --set")
    if settings and not kernel:
        raise TileryError("--set is for your own kernel; name one as FILE.py:KERNEL")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    # Piped output keeps each row on one line, for grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
