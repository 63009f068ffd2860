"""IR to LLVM text to machine code. The only user of llvmlite."""

from tilery.codegen.emitter import to_llvm
from tilery.codegen.machine import LLVM_VERSION, host_processor, load, to_assembly, to_object
from tilery.codegen.platforms import launch_scratch
from tilery.codegen.tools import run_ptxas, to_binary

__all__ = [
    "LLVM_VERSION",
    "host_processor",
    "launch_scratch",
    "load",
    "run_ptxas",
    "to_assembly",
    "to_binary",
    "to_llvm",
    "to_object",
]
