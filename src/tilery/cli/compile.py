"""`tilery compile`."""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilery.cli import options
from tilery.errors import TileryError

if TYPE_CHECKING:
    from tilery.api.compile import CompiledMatmul
    from tilery.api.user import CompiledKernel


class Emit(StrEnum):
    ir = "ir"
    llvm = "llvm"
    asm = "asm"
    object = "object"
    report = "report"
    c = "c"


@options.with_product
def compile(
    kernel: options.KernelName = None,
    *,
    target: options.TargetName = "host",
    product: options.Product,
    b_layout: options.BLayout = "kn",
    instruction: Annotated[str | None, Option(help="Use this instruction.", show_default=False)] = None,
    schedule: Annotated[
        str | None, Option(metavar="NAME=N,...", help="Such as tiles_m=4,stages=2.", show_default=False)
    ] = None,
    settings: options.Settings = None,
    emit: Annotated[Emit, Option(help="Which stage to show.")] = Emit.report,
    name: Annotated[str | None, Option(help="What to call it in C.", show_default=False)] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", help="Write this file, or with --emit c, in this folder.", show_default=False),
    ] = None,
) -> None:
    """Compile your kernel, or a matmul that is 4096 each way unless you say otherwise, for any target."""
    if emit is Emit.object and output is None and sys.stdout.isatty():
        raise TileryError("an object is not text; name a file with -o")
    if (emit is Emit.c) != (name is not None):
        raise TileryError("--emit c and --name NAME go together; they write NAME.h and NAME.o")
    options.require_apart(kernel, settings, product, b_layout != "kn", instruction, schedule)
    compiled: CompiledMatmul | CompiledKernel
    if kernel is not None:
        from tilery.cli import kernels

        with redirect_stdout(sys.stderr):  # what the file prints is no part of the output
            loaded = kernels.load(kernel)
            types, values = kernels.arguments(loaded, product, options.fields(settings))
            compiled = loaded.compile(target, types, **values)
    else:
        from tilery.api.compile import compile_matmul

        fields = None if schedule is None else options.fields([schedule])
        case = product.sized(4096)._asdict()
        compiled = compile_matmul(target, **case, b_layout=b_layout, instruction=instruction, schedule=fields)
    if name is not None:
        from tilery.api.export import export

        print(*export(compiled, name, output or Path()), sep="\n")
        return
    data = compiled.binary if emit is Emit.object else f"{getattr(compiled, emit)}".rstrip().encode() + b"\n"
    if output is None:
        sys.stdout.buffer.write(data)
    else:
        from tilery.cli.files import write

        write(output, data, None if kernel is None else kernels.split(kernel)[0])
