"""The output that several commands share."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    """JSON has no NaN or infinity, so they are null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    if not sys.stdout.isatty():  # each row stays on one line, for grep
        from tilery.api.places import table

        print(table([headings, *rows]))
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    fitted = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        fitted.add_row(*map(Text, row))
    Console().print(fitted)
