"""A traced kernel at each stage of compilation."""

from dataclasses import dataclass, field
from functools import cached_property

from tilery import codegen
from tilery.ir import Function, format_function
from tilery.ir.matrix_rules import TILE_OPERATIONS


@dataclass(frozen=True)
class Stages:
    """Each stage is made when it is first read."""

    function: Function = field(repr=False)

    @cached_property
    def uses_amx(self) -> bool:
        return any(op.name in TILE_OPERATIONS for op in self.function.body.walk())

    @cached_property
    def ir(self) -> str:
        return format_function(self.function)

    @cached_property
    def llvm(self) -> str:
        return codegen.to_llvm(self.function)

    @cached_property
    def asm(self) -> str:
        """Assembly; PTX on NVIDIA."""
        return codegen.to_assembly(self.llvm, self.function.target)

    @cached_property
    def binary(self) -> bytes:
        """An ELF object, a loadable AMD code object, or a cubin."""
        return codegen.to_binary(self.llvm, self.function.target)
