"""Tilery: a compiler for matrix engines."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilery.errors import TileryError as TileryError

if TYPE_CHECKING:
    from tilery.api.checkpoints import load as load
    from tilery.api.compile import CompiledMatmul as CompiledMatmul
    from tilery.api.compile import compile_matmul as compile_matmul
    from tilery.api.explain import explain as explain
    from tilery.api.export import export as export
    from tilery.api.export import export_operand as export_operand
    from tilery.api.instructions import assemble as assemble
    from tilery.api.instructions import disassemble as disassemble
    from tilery.api.instructions import instruction as instruction
    from tilery.api.instructions import instructions as instructions
    from tilery.api.matmul import matmul as matmul
    from tilery.api.mma import mma as mma
    from tilery.api.packed import Packed as Packed
    from tilery.api.packed import pack as pack
    from tilery.api.quantize import quantize as quantize
    from tilery.api.quantized import Quantized as Quantized
    from tilery.api.tuning.matmul import tune as tune
    from tilery.api.user import Kernel as Kernel
    from tilery.api.user import kernel as kernel
    from tilery.emulator import Finding as Finding
    from tilery.kernels.cpu.recipe import Schedule as Schedule
    from tilery.kernels.gpu.schedule import GpuSchedule as GpuSchedule
    from tilery.kernels.multiplier import engine as engine
    from tilery.runtime.threads import get_num_threads as get_num_threads
    from tilery.runtime.threads import set_num_threads as set_num_threads

__version__ = "0.1.0"

# Each name is imported when it is first used, so that looking up an instruction loads neither NumPy nor LLVM.
_EXPORTS = {
    "api.checkpoints": ("load",),
    "api.compile": ("CompiledMatmul", "compile_matmul"),
    "api.explain": ("explain",),
    "api.export": ("export", "export_operand"),
    "api.instructions": ("assemble", "disassemble", "instruction", "instructions"),
    "api.matmul": ("matmul",),
    "api.mma": ("mma",),
    "api.packed": ("Packed", "pack"),
    "api.quantize": ("quantize",),
    "api.quantized": ("Quantized",),
    "api.tuning.matmul": ("tune",),
    "api.user": ("Kernel", "kernel"),
    "emulator": ("Finding",),
    "kernels.cpu.recipe": ("Schedule",),
    "kernels.gpu.schedule": ("GpuSchedule",),
    "kernels.multiplier": ("engine",),
    "runtime.threads": ("get_num_threads", "set_num_threads"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = ["TileryError", *_HOMES]


def __getattr__(name: str) -> object:
    if name == "torch":
        return import_module("tilery.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilery' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"tilery.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
