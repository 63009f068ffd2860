"""The `tilery` command. A failed check exits 1, and a refusal exits 2."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from tilery.errors import TileryError

if TYPE_CHECKING:
    import typer

# Each command, and the module that has it.
COMMANDS = {
    "run": "run",
    "compile": "compile",
    "tune": "tune",
    "targets": "targets",
    "instructions": "instructions",
    "explain": "explain",
    "asm": "assembly",
    "disasm": "assembly",
}


def application(commands: Iterable[str] = COMMANDS) -> "typer.Typer":
    import typer

    app = typer.Typer(
        help="A compiler for matrix engines.",
        callback=lambda: None,  # without one, a lone command would not be called by its name
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        app.command()(getattr(import_module(f"tilery.cli.{COMMANDS[name]}"), name))
    return app


def main() -> None:
    # Only the command that was asked for is imported: some need NumPy and LLVM, which are slow to load.
    asked = [name for name in sys.argv[1:2] if name in COMMANDS]
    try:
        if asked == ["explain"]:
            import_module("tilery.cli.explain").explain()
            sys.stdout.flush()
            sys.exit(0)
        application(asked or COMMANDS)()
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except TileryError as error:
        print(f"tilery: {error}", file=sys.stderr)
        sys.exit(2)
