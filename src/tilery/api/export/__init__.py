"""`tilery.export`: a kernel as a C header and an object, which need neither Python nor Tilery."""

import ctypes
import os
from pathlib import Path

from tilery import codegen
from tilery.api.compile import CompiledMatmul
from tilery.api.export import header
from tilery.api.export.interface import describe
from tilery.api.export.names import require_free_symbol, require_identifier
from tilery.api.gpu_operands import laid_out
from tilery.api.output import write
from tilery.api.packed import Packed, PackedForm
from tilery.api.quantized import CodedForm, Quantized
from tilery.api.user import CompiledKernel
from tilery.codegen import exporting
from tilery.errors import TileryError
from tilery.formats import i64
from tilery.ir import Type, constant
from tilery.runtime import amx
from tilery.runtime.host import real_host, resolve_target


def export(kernel: CompiledMatmul | CompiledKernel, name: str, folder: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Write NAME.h and NAME.o in `folder`, and give their paths."""
    if not isinstance(kernel, CompiledMatmul | CompiledKernel):
        raise TileryError(f"export takes what compile_matmul or a kernel's .compile gives, not {type(kernel).__name__}")
    if not isinstance(folder, str | os.PathLike):
        raise TileryError(f"export takes the path of a folder, not {type(folder).__name__}")
    require_identifier(name)
    function, interface = kernel.function, describe(kernel)
    programs = function.programs or constant(Type(i64), interface.programs or 0)
    if function.target.is_cpu:
        require_free_symbol(name)
        request = (amx.ARCH_PRCTL, amx.REQUEST_PERMISSION, amx.TILE_DATA) if kernel.uses_amx else ()
        code = codegen.to_object(exporting.for_cpu(function, name, programs, request), function.target)
        text = header.for_cpu(name, function, interface, kernel.uses_amx)
    else:
        code = codegen.to_object(exporting.for_gpu(function, name, programs, kernel.binary, real_host()), real_host())
        text = header.for_gpu(name, function, interface, len(kernel.binary))
    paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.o")
    write(dict(zip(paths, (text.encode(), code), strict=True)), make_folders=True)
    return paths


def export_operand(operand: Packed | Quantized, target: str) -> bytes:
    """What `pack`, `quantize` or `load` made, as the bytes that an exported matmul for `target` reads."""
    chip = resolve_target(target)
    if not isinstance(operand, Quantized) and not (isinstance(operand, Packed) and chip.is_cpu):
        raise TileryError(f"{chip.name} has no layout of its own for {type(operand).__name__}; pass the plain array")
    placed = laid_out(operand) if isinstance(operand, Quantized) and not chip.is_cpu else operand.on(chip)
    form, address, _ = placed.operand
    assert isinstance(form, CodedForm | PackedForm)
    # matmul sees such codes and picks a slower decoder. A kernel that was compiled ahead cannot.
    if isinstance(form, CodedForm) and form.coding.special:
        raise TileryError(
            f"this {form.coding.format} operand holds a NaN, or an element of 2^15 or more, "
            "which an exported CPU kernel would misread; remove those, or pass a plain array"
        )
    return (ctypes.c_char * form.nbytes).from_address(address).raw  # string_at stops at 2 GiB
