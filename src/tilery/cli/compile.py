"""`tilery compile`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from tilery.api.compile import compile_matmul
from tilery.cli import common
from tilery.errors import TileryError


class Emit(StrEnum):
    ir = "ir"
    llvm = "llvm"
    asm = "asm"
    object = "object"
    report = "report"


def _fields(text: str) -> dict[str, int | str]:
    fields: dict[str, int | str] = {}
    for part in text.split(","):
        name, _, value = map(str.strip, part.partition("="))
        if not (name and value) or name in fields:
            raise TileryError(f"a schedule gives each field once, as in tiles_m=4,stages=2; {part[:40]!r} does not")
        fields[name] = int(value) if value.isdecimal() and len(value) < 20 else value
    return fields


def compile(
    target: Annotated[str, Option(help="A chip from `tilery targets`.")] = "host",
    m: common.M = None,
    n: common.N = None,
    k: common.K = None,
    a: common.A = None,
    b: common.B = None,
    out: common.Out = None,
    b_layout: Annotated[str, Option(help="How B is stored: kn, nk or packed.")] = "kn",
    bias: common.Bias = False,
    activation: common.Activation = None,
    precision: common.Precision = "exact",
    instruction: Annotated[str | None, Option(help="Use this instruction.", show_default=False)] = None,
    schedule: Annotated[
        str | None, Option(metavar="NAME=N,...", help="Such as tiles_m=4,stages=2.", show_default=False)
    ] = None,
    emit: Annotated[Emit, Option(help="Which stage to show.")] = Emit.report,
    output: Annotated[Path | None, Option("-o", "--output", help="Write here.", show_default=False)] = None,
) -> None:
    """Compile a matmul, 4096 each way unless you say otherwise, for any target."""
    if emit is Emit.object and output is None and sys.stdout.isatty():
        raise TileryError("an object is not text; name a file with -o")
    kernel = compile_matmul(
        target,
        *(4096 if size is None else size for size in (m, n, k)),
        a=a,
        b=b,
        out=out,
        b_layout=b_layout,
        bias=bias,
        activation=activation,
        precision=precision,
        instruction=instruction,
        schedule=None if schedule is None else _fields(schedule),
    )
    data = kernel.binary if emit is Emit.object else f"{getattr(kernel, emit)}".rstrip().encode() + b"\n"
    if output is None:
        sys.stdout.buffer.write(data)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise TileryError(f"cannot write {output}: {error.strerror}") from None
