"""Options and output that several commands share."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

from typer import Option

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
