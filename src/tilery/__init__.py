"""Tilery: a compiler for matrix engines."""

from tilery.api.compile import CompiledMatmul, compile_matmul
from tilery.api.matmul import matmul
from tilery.api.packed import Packed, pack
from tilery.errors import TileryError
from tilery.kernels.cpu.schedule import Schedule
from tilery.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "CompiledMatmul",
    "Packed",
    "Schedule",
    "TileryError",
    "compile_matmul",
    "get_num_threads",
    "matmul",
    "pack",
    "set_num_threads",
]
