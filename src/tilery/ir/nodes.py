"""The IR's data structures. `rules` says which operations exist and what they mean."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.formats import Format, boolean, f32, f64

Line = tuple[str, int]  # a Python file, and a line of it


class Type(NamedTuple):
    format: Format
    width: int = 1  # vector elements; 1 is a scalar

    @property
    def bytes(self) -> int:
        return self.format.bytes * self.width

    def __repr__(self) -> str:
        return self.format.name if self.width == 1 else f"{self.format}x{self.width}"


class Access(NamedTuple):
    """What a load or store moves, and a power of two that its address is promised to be a multiple of."""

    type: Type
    promised: int = 1

    def alignment(self, target: Target) -> int:
        """A GPU needs each element aligned in any case."""
        return max(self.promised, 1 if target.is_cpu else self.type.format.bytes)

    def __repr__(self) -> str:
        return f"{self.type} align {self.promised}" if self.promised > 1 else repr(self.type)


class Value:
    """A parameter, an operation's result, or a constant."""

    __slots__ = ("literal", "multiple", "source", "type")

    def __init__(self, type: Type, source: Op | None = None) -> None:
        self.type = type
        self.source = source
        self.literal: Any = None  # a constant's number, or a tuple where its elements differ
        self.multiple = 1  # an integer is known to be a multiple of this; 0 means that it is zero


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: tuple[Value, ...]
    detail: Any = None  # what is fixed at compile time: a predicate, indices, an instruction
    results: tuple[Value, ...] = ()
    body: Block | None = None
    line: Line | None = None  # where it was traced; pure operations have none


@dataclass(eq=False, slots=True)
class Block:
    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            if op.body:
                yield from op.body.walk()


@dataclass(eq=False)
class Function:
    """A kernel runs once for each program of a grid. Any other function follows the C convention."""

    name: str
    target: Target
    param_names: tuple[str, ...]
    body: Block
    is_kernel: bool = True
    scratch_bytes: int = 0
    waves: int = 1  # in each program
    programs: Value | None = None  # how many to launch, if the kernel says: arithmetic on its parameters
    stop_flag: Value | None = None  # a CPU kernel's parameter: once the i64 there is not zero, any loop ends the call

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave


def constant(type: Type, literal: Any) -> Value:
    """A constant with `literal` in every element, or with a tuple's elements."""
    value = Value(type)
    if isinstance(literal, tuple):
        elements = tuple(_representable(type.format, each) for each in literal)
        value.literal = elements if len(set(map(repr, elements))) > 1 else elements[0]
    else:
        value.literal = _representable(type.format, literal)
        if type.format.is_integer:
            value.multiple = abs(value.literal)
    return value


def _representable(format: Format, number: Any) -> float:
    if format is f64:
        return float(number)
    if format is f32:
        finite = abs(number) < 2.0**128 - 2.0**103
        return float(struct.unpack("f", struct.pack("f", number))[0] if finite else number * float("inf"))
    if format is boolean:
        return int(bool(number))
    if format.is_integer and isinstance(number, int):
        low = -(1 << format.bits - 1) if format.kind == "signed" else 0
        return (number - low) % (1 << format.bits) + low
    if number == 0 and not (format.is_float and math.copysign(1, number) < 0):
        return 0
    raise TileryError(f"{number!r} cannot be a constant of type {format}; make it in f32 and convert it")
