"""A small typed SSA form that describes what one lane does, with structured control flow."""

from tilery.ir.builder import Builder, Slot
from tilery.ir.nodes import Access, Block, Function, Op, Type, Value, constant
from tilery.ir.printer import format_function
from tilery.ir.verifier import verify

__all__ = [
    "Access", "Block", "Builder", "Function", "Op", "Slot", "Type", "Value", "constant", "format_function", "verify",
]  # fmt: skip
