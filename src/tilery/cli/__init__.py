"""The `tilery` command. A failed check exits 1, and a refusal exits 2.

NumPy and LLVM are slow to load, so a command imports them only once its options have been read.
"""

import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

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


def application(commands: Iterable[str] = COMMANDS) -> typer.Typer:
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
    sys.stdout = sys.stdout or io.TextIOWrapper(io.BytesIO())  # it may be closed
    try:
        try:
            _dispatch()
        finally:
            sys.stdout.flush()  # here, so that a failure to write is handled below
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as head, has had enough
        _discard_output()
        sys.exit(1)
    except OSError as error:
        _discard_output()
        _refuse(f"input or output failed: {error}")
    except MemoryError as error:
        _refuse(f"out of memory; use smaller sizes. {error}".strip())
    except TileryError as error:
        _refuse(str(error))


def _dispatch() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names need not fit the locale
    asked = [name for name in sys.argv[1:2] if name in COMMANDS]  # only that one is imported
    if asked == ["explain"]:
        import_module("tilery.cli.explain").explain()
        sys.exit(0)
    application(asked or COMMANDS)()


def _discard_output() -> None:
    """Python would try to write it again as it exits."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse(message: str) -> NoReturn:
    print(f"tilery: {message}", file=sys.stderr)
    sys.exit(2)
