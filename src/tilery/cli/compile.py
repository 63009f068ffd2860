"""`tilery compile`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from tilery.api.compile import CompiledMatmul, compile_matmul
from tilery.api.export import export
from tilery.api.user import CompiledKernel
from tilery.cli import common, kernels
from tilery.errors import TileryError


class Emit(StrEnum):
    ir = "ir"
    llvm = "llvm"
    asm = "asm"
    object = "object"
    report = "report"
    c = "c"


def compile(
    kernel: common.KernelName = None,
    target: Annotated[str, Option(help="A chip from `tilery targets`.")] = "host",
    m: common.M = None,
    n: common.N = None,
    k: common.K = None,
    a: common.A = None,
    b: common.B = None,
    out: common.Out = None,
    b_layout: common.BLayout = "kn",
    bias: common.Bias = False,
    activation: common.Activation = None,
    precision: common.Precision = "exact",
    instruction: Annotated[str | None, Option(help="Use this instruction.", show_default=False)] = None,
    schedule: Annotated[
        str | None, Option(metavar="NAME=N,...", help="Such as tiles_m=4,stages=2.", show_default=False)
    ] = None,
    settings: common.Settings = None,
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
    is_for_matmul = b_layout != "kn" or bias or precision != "exact" or any((activation, instruction, schedule))
    common.require_apart(kernel, settings, is_for_matmul)
    compiled: CompiledMatmul | CompiledKernel
    if kernel:
        loaded = kernels.load(kernel)
        types, values = kernels.arguments(loaded, (m, n, k), (a, b, out), common.fields(settings))
        compiled = loaded.compile(target, types, **values)
    else:
        compiled = compile_matmul(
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
            schedule=None if schedule is None else common.fields([schedule]),
        )
    if name is not None:
        print(*export(compiled, name, output or Path()), sep="\n")
        return
    data = compiled.binary if emit is Emit.object else f"{getattr(compiled, emit)}".rstrip().encode() + b"\n"
    if output is None:
        sys.stdout.buffer.write(data)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise TileryError(f"cannot write {output}: {error.strerror}") from None
