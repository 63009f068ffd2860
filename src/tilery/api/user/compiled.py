"""Tracing a user's function for one chip and one kind of arguments."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tilery import lang as tl
from tilery.api.mistakes import at_the_authors_line, refuse_early_exits
from tilery.api.report import Report, measure
from tilery.api.stages import Stages
from tilery.api.user.signature import Signature
from tilery.catalog import Instruction, Target
from tilery.errors import TileryError
from tilery.formats import Format
from tilery.ir import Function, verify
from tilery.ir.evaluation import count_programs, grid_operations

Constants = tuple[tuple[str, object, Any], ...]  # with their kinds, since 1 == 1.0


class Operand(NamedTuple):
    format: Format
    units: tuple[bool, ...] | None = None  # which axes have a stride of one element; None if it is row-major


class Variant(NamedTuple):
    """Everything that a kernel's code depends on."""

    target: Target
    operands: tuple[Operand, ...]
    fixed: tuple[tuple[str, int | float], ...]  # the sizes and scalars that are compiled in
    scalars: tuple[Format, ...]
    constants: Constants


@dataclass(frozen=True)
class CompiledKernel(Stages):
    """A user's kernel for one chip. Its parameters are its arrays, run-time sizes, strides and scalars, in order."""

    signature: Signature = field(repr=False)
    variant: Variant = field(repr=False)

    @cached_property
    def instructions(self) -> list[Instruction]:
        """Its matrix instructions, the most often issued first."""
        counts = Counter(op.detail for op in self.function.body.walk() if op.name == "mma")
        return [each for each, _ in counts.most_common()]

    @cached_property
    def report(self) -> Report:
        function = self.function
        programs = count_programs(function, {})
        schedule: dict[str, int | str] = {"waves": function.waves}
        schedule["programs"] = "by the arguments" if programs is None else programs
        instruction = next(iter(self.instructions), None)
        notes = [] if instruction else ["This kernel has no matrix instruction."]
        if instruction and "amx-tile" in function.target.features and not self.uses_amx:
            notes.append(f"This kernel does not use AMX: it multiplies with {instruction.name}.")
        return measure(self.asm, function.target, instruction, schedule, function.scratch_bytes, notes)

    @cached_property
    def code(self) -> Code:
        return Code(self.function, hashlib.sha256(self.llvm.encode()).hexdigest())


@dataclass(frozen=True)
class Code:
    """A function that the disk cache knows by what it computes, since what it closes over may differ in each run."""

    function: Function = field(compare=False, repr=False)
    digest: str

    def trace(self, target: Target) -> Function:
        return self.function


def trace(body: Callable[..., object], signature: Signature, variant: Variant, waves: int) -> CompiledKernel:
    fixed = dict(variant.fixed)
    params = dict.fromkeys(signature.arrays, tl.pointer)
    params |= {size_name(signature, axis): tl.i64 for axis in signature.axes if axis not in fixed}
    for name, operand in zip(signature.arrays, variant.operands, strict=True):
        params |= {stride_name(name, at): tl.i64 for at, is_unit in enumerate(operand.units or ()) if not is_unit}
    scalars = dict(zip(signature.scalars, variant.scalars, strict=True))
    params |= {name: format for name, format in scalars.items() if name not in fixed}

    def enter(**given: tl.Tile) -> None:
        sizes = {
            axis: int(fixed[axis]) if axis in fixed else given[size_name(signature, axis)] for axis in signature.axes
        }
        pairs = zip(signature.arrays, variant.operands, strict=True)
        tensors = [_tensor(signature, name, operand, sizes, given) for name, operand in pairs]
        numbers = [tl.scalar(fixed[name], format) if name in fixed else given[name] for name, format in scalars.items()]
        if body(*tensors, *numbers, **{name: value for name, _, value in variant.constants}) is not None:
            raise TileryError("a kernel returns nothing; store its results in the arrays after its signature's ->")

    refuse_early_exits(body)
    with at_the_authors_line(body, f"in {signature.name}, for {variant.target.name}"):
        function = tl.trace(enter, variant.target, params, _symbol(signature.name), waves=waves)
        grid_operations(function)
        verify(function)
    return CompiledKernel(function, signature, variant)


def size_name(signature: Signature, axis: str) -> str:
    return f"{axis}.size" if axis in signature.arrays else axis


def stride_name(array: str, axis: int) -> str:
    return f"{array}.stride{axis}"


def _symbol(name: str) -> str:
    """With a suffix, no function's name meets a helper's or a word that PTX reserves."""
    return f"{name}_kernel" if name.isascii() and name.isidentifier() else "kernel"


def _tensor(
    signature: Signature, name: str, operand: Operand, sizes: dict[str, tl.Index], given: dict[str, tl.Tile]
) -> tl.Tensor:
    axes: list[tl.Axis] = []
    stride: tl.Index = operand.format.bytes
    for at, axis in reversed(list(enumerate(signature.arrays[name]))):
        if operand.units:
            stride = operand.format.bytes if operand.units[at] else given[stride_name(name, at)]
        axes.insert(0, tl.Axis(sizes[axis], stride))
        if at and not operand.units:
            stride *= sizes[axis]
    return tl.Tensor(given[name], operand.format, tuple(axes), name, name in signature.outputs)
