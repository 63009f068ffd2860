"""LLVM's spelling of types and constants, and the text of a function as it is written."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.formats import Format, f32, f64, pointer
from tilery.ir import Type, Value

_SCALARS = {f64: "double", f32: "float", pointer: "ptr"}
_MANGLED = {"double": "f64", "float": "f32"}
# LLVM can crash on a null that it can see: on NVIDIA as it infers address spaces, and on Arm as it folds null + x + x.
_HIDDEN_NULL = {"nvidia": "freeze ptr null", "arm": 'call ptr asm "", "=r,0"(ptr null)'}


class Operand(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def scalar_type(format: Format) -> str:
    # Narrow floats travel as integers: LLVM would widen them, element by element, on many CPUs.
    return _SCALARS.get(format) or ("x86_amx" if format.kind == "opaque" else f"i{format.bits}")


def vector_type(scalar: str, width: int) -> str:
    return scalar if width == 1 else f"<{width} x {scalar}>"


def llvm_type(type: Type) -> str:
    return vector_type(scalar_type(type.format), type.width)


def mangled(type: Type, always_vector: bool = False) -> str:
    """The suffix that picks an overload of an intrinsic."""
    scalar = scalar_type(type.format)
    return (f"v{type.width}" if type.width > 1 or always_vector else "") + _MANGLED.get(scalar, scalar)


def literal(type: Type, value: Any) -> Operand:
    scalar = scalar_type(type.format)

    def spell(number: Any) -> str:
        if scalar in _MANGLED:
            return "0x" + struct.pack(">d", number).hex()
        return "null" if scalar == "ptr" else str(int(number))

    if isinstance(value, tuple):
        return Operand(llvm_type(type), "<" + ", ".join(f"{scalar} {spell(each)}" for each in value) + ">")
    return Operand(llvm_type(type), spell(value) if type.width == 1 else f"splat ({scalar} {spell(value)})")


def int32(number: int) -> Operand:
    return Operand("i32", str(number))


def require_one_space(first: Operand, second: Operand) -> None:
    if first.type != second.type:
        raise TileryError("on an AMD GPU a pointer is either global or into scratch; use a branch to choose")


class Writer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.entry: dict[str, str] = {}
        self.module: dict[str, str] = {}  # declarations and helpers, by name
        self.operands: dict[Value, Operand] = {}
        self.label = "entry"
        # LLVM does not infer AMD's address spaces here, and a flat access is slow, so pointers carry theirs.
        self.global_pointer = "ptr addrspace(1)" if target.architecture == "amd" else "ptr"
        self.ptx_version = 0  # the newest that an instruction has needed
        self.types: dict[str, str] = {}  # named types, which must come before their uses
        self.tensor_maps: dict[tuple[Value, Any], str] = {}  # the parameter that holds each
        self.uses_agprs = False
        self.cluster = 1  # workgroups
        self.stop_flag: Value | None = None
        self._count = 0

    def __getitem__(self, value: Value) -> Operand:
        if value.literal is None:
            return self.operands[value]
        if value.type.format is not pointer:
            return literal(value.type, value.literal)
        if (hidden := _HIDDEN_NULL.get(self.target.architecture)) is None:
            return Operand(self.global_pointer, "null")
        return self.at_entry("ptr", "%null", hidden)

    def at_entry(self, type: str, name: str, instruction: str) -> Operand:
        """A value that is made once, in the first block."""
        self.entry[name] = f"  {name} = {instruction}"
        return Operand(type, name)

    def type_of(self, type: Type) -> str:
        """How a parameter or a loaded value of this type is spelled."""
        return self.global_pointer if type.format is pointer and type.width == 1 else llvm_type(type)

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, type: str, instruction: str) -> Operand:
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return Operand(type, name)

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def binary(self, opcode: str, left: Operand, right: Operand) -> Operand:
        return self.let(left.type, f"{opcode} {left}, {right.name}")

    def compare(self, test: str, left: Operand, right: Operand, width: int) -> Operand:
        require_one_space(left, right)
        return self.let(vector_type("i1", width), f"{test} {left}, {right.name}")

    def select(self, condition: Operand, yes: Operand, no: Operand) -> Operand:
        require_one_space(yes, no)
        return self.let(yes.type, f"select {condition}, {yes}, {no}")

    def cast(self, opcode: str, value: Operand, type: str) -> Operand:
        return value if value.type == type else self.let(type, f"{opcode} {value} to {type}")

    def call(self, type: str, function: str, *arguments: Operand) -> Operand:
        self.module.setdefault(function, f"declare {type} @{function}({', '.join(each.type for each in arguments)})")
        instruction = f"call {type} @{function}({', '.join(map(str, arguments))})"
        if type != "void":
            return self.let(type, instruction)
        self.do(instruction)
        return Operand(type, "")

    def shuffle(self, scalar: str, sources: Sequence[tuple[Operand, int]], indices: Sequence[int]) -> Operand:
        """Pick elements from one or two (operand, width) sources, which may be scalars or differ in width."""
        if len(indices) == 1 and len(sources) == 1:
            source, width = sources[0]
            return source if width == 1 else self.let(scalar, f"extractelement {source}, i32 {indices[0]}")
        widest = max(width for _, width in sources)
        padded = [self._padded(scalar, source, width, widest) for source, width in sources]
        first = sources[0][1]
        picked = self._pick(scalar, padded, [i if i < first else i - first + widest for i in indices])
        return picked if len(indices) > 1 else self.let(scalar, f"extractelement {picked}, i32 0")

    def _padded(self, scalar: str, source: Operand, width: int, widest: int) -> Operand:
        if width == 1:
            type = f"<{widest} x {scalar}>"
            return self.let(type, f"insertelement {type} poison, {source}, i32 0")
        return source if width == widest else self._pick(scalar, [source], [*range(width), *[-1] * (widest - width)])

    def _pick(self, scalar: str, sources: Sequence[Operand], indices: Sequence[int]) -> Operand:
        second = sources[1] if len(sources) > 1 else Operand(sources[0].type, "poison")
        mask = ", ".join(f"i32 {index if index >= 0 else 'poison'}" for index in indices)
        count = len(indices)
        return self.let(f"<{count} x {scalar}>", f"shufflevector {sources[0]}, {second}, <{count} x i32> <{mask}>")
