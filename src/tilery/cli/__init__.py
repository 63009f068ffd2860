"""The `tilery` command. A failed check exits 1, and a refusal exits 2."""

import sys

import typer

from tilery.cli import compile, run, targets
from tilery.errors import TileryError

app = typer.Typer(
    help="A compiler for matrix engines.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(compile.compile)
app.command()(targets.targets)


def main() -> None:
    try:
        app()
    except TileryError as error:
        print(f"tilery: {error}", file=sys.stderr)
        sys.exit(2)
