"""`tilery.export`: a kernel as a C header and an object, which need neither Python nor Tilery."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from tilery import codegen
from tilery.api.compile import CompiledMatmul
from tilery.api.export import header
from tilery.api.export.interface import describe
from tilery.api.export.names import require_identifier
from tilery.api.packed import Packed
from tilery.api.quantized import Quantized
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
    require_identifier(name)
    function, interface = kernel.function, describe(kernel)
    programs = function.programs or constant(Type(i64), interface.programs or 0)
    if function.target.is_cpu:
        request = (amx.ARCH_PRCTL, amx.REQUEST_PERMISSION, amx.TILE_DATA) if kernel.uses_amx else ()
        code = codegen.to_object(exporting.for_cpu(function, name, programs, request), function.target)
        text = header.for_cpu(name, function, interface, kernel.uses_amx)
    else:
        code = codegen.to_object(exporting.for_gpu(function, name, programs, kernel.binary, real_host()), real_host())
        text = header.for_gpu(name, function, interface, len(kernel.binary))
    return _write(folder, f"{name}.h", text.encode()), _write(folder, f"{name}.o", code)


def export_operand(operand: Packed | Quantized, target: str) -> bytes:
    """What `pack`, `quantize` or `load` made, as the bytes that an exported matmul for `target` reads."""
    from tilery.api.gpu_operands import laid_out

    chip = resolve_target(target)
    if not isinstance(operand, Quantized) and not (isinstance(operand, Packed) and chip.is_cpu):
        raise TileryError(f"{chip.name} has no layout of its own for {type(operand).__name__}; pass the plain array")
    placed = laid_out(operand) if isinstance(operand, Quantized) and not chip.is_cpu else operand.on(chip)
    form, address, _ = placed.operand
    return ctypes.string_at(address, form.nbytes)  # type: ignore[attr-defined]


def _write(folder: str | os.PathLike[str], name: str, data: bytes) -> Path:
    try:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except (OSError, TypeError, ValueError) as error:
        raise TileryError(f"cannot write {name} in {str(folder)!r}: {getattr(error, 'strerror', error)}") from None
    return path
