"""Builds a function in order, folding constants, sharing subexpressions and turning slots into SSA values."""

import sys
from dataclasses import dataclass, field
from math import gcd
from typing import Any

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.formats import Format
from tilery.ir.folding import fold, known_multiple
from tilery.ir.limits import MOST_NESTING, MOST_OPERATIONS
from tilery.ir.nodes import Block, Function, Line, Op, Type, Value
from tilery.ir.rules import INDEX, PURE, result_type, verify_shift

_NOT_THE_AUTHORS = ("tilery.ir.", "tilery.lang.", "tilery.kernels.multiplier", "contextlib")


def _line() -> Line:
    """The innermost line being run that is the kernel's own. Finding it costs far less than making an operation."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_AUTHORS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@dataclass(eq=False)
class Scope:
    """A body that is still being built."""

    name: str
    operands: tuple[Value, ...]
    line: Line | None = None
    block: Block = field(default_factory=Block)
    carried: dict[Slot, Value] = field(default_factory=dict)  # each slot's value on entry
    shared: list[object] = field(default_factory=list)  # keys of the expressions first made here


@dataclass(eq=False)
class Slot:
    """A place that can be assigned again. Loops and branches carry it only if they use it."""

    value: Value
    scope: Scope


class Builder:
    def __init__(self, name: str, target: Target, params: dict[str, Format], is_kernel: bool = True) -> None:
        self._scopes = [Scope("function", ())]
        body = self._scopes[0].block
        body.params = [Value(Type(format)) for format in params.values()]
        self.function = Function(name, target, tuple(params), body, is_kernel)
        self._shared: dict[object, Value] = {}
        self._expired: set[Value] = set()
        self._spent = 0

    def value(self, name: str, *operands: Value, detail: Any = None) -> Value:
        """Add an operation that has a result."""
        type = self._check(name, operands, detail)
        if type is None:
            raise TileryError(f"{name} has no result")
        if name not in PURE:
            return self._append(name, operands, detail, type, _line())
        if folded := fold(name, operands, detail, type):
            return folded
        key = (name, detail, *(each if each.literal is None else (each.type, repr(each.literal)) for each in operands))
        if key not in self._shared:
            result = self._shared[key] = self._append(name, operands, detail, type)
            self._scopes[-1].shared.append(key)
            if type.format.is_integer:
                result.multiple = known_multiple(name, operands)
        return self._shared[key]

    def effect(self, name: str, *operands: Value, detail: Any = None) -> None:
        """Add an operation that has none."""
        self._check(name, operands, detail)
        self._scopes[-1].block.ops.append(Op(name, operands, detail, line=_line()))

    def open(self, name: str, *operands: Value) -> Scope:
        """Start the body of a `for`, `repeat` or `when`."""
        if len(self._scopes) > MOST_NESTING:
            raise TileryError(f"a kernel's loops and branches nest up to {MOST_NESTING} deep; join conditions with &")
        self._spend(1)
        scope = Scope(name, operands, _line())
        if name == "for":
            index = Value(INDEX)
            index.multiple = gcd(operands[0].multiple, operands[2].multiple)
            scope.block.params.append(index)
        self._scopes.append(scope)
        return scope

    def close(self, scope: Scope, *leading_yields: Value) -> None:
        self._require_innermost(scope)
        self._scopes.pop()
        block = scope.block
        if scope.name == "when":
            scope.carried = {slot: before for slot, before in scope.carried.items() if slot.value is not before}
        block.yields = (*leading_yields, *(slot.value for slot in scope.carried))
        decided = _runs(scope)
        outer = self._scopes[-1]
        if decided:
            outer.block.ops += block.ops
            outer.shared += scope.shared
            return
        for key in scope.shared:
            del self._shared[key]
        self._expired.update(block.params, *(op.results for op in block.ops))
        op = Op(scope.name, (*scope.operands, *scope.carried.values()), body=block, line=scope.line)
        for slot, before in scope.carried.items():
            slot.value = before if decided is False else Value(before.type, op)
        if decided is None:
            op.results = tuple(slot.value for slot in scope.carried)
            outer.block.ops.append(op)

    def slot(self, value: Value) -> Slot:
        return Slot(value, self._scopes[-1])

    def read(self, slot: Slot) -> Value:
        self._carry(slot)
        return slot.value

    def write(self, slot: Slot, value: Value) -> None:
        if value.type != slot.value.type:
            raise TileryError(f"a variable of type {slot.value.type} cannot take a value of type {value.type}")
        self._carry(slot)
        slot.value = value

    def finish(self) -> Function:
        self._require_innermost(self._scopes[0])
        return self.function

    def _require_innermost(self, scope: Scope) -> None:
        if self._scopes[-1] is not scope:
            raise TileryError("a traced loop was left with break or return; use while_ or when instead")

    def _carry(self, slot: Slot) -> None:
        if slot.scope not in self._scopes:
            raise TileryError("a variable is used after the loop or branch that made it; make it beforehand")
        for scope in self._scopes[self._scopes.index(slot.scope) + 1 :]:
            if slot not in scope.carried:
                scope.carried[slot] = slot.value
                if scope.name != "when":
                    slot.value = Value(slot.value.type)
                    scope.block.params.append(slot.value)

    def _check(self, name: str, operands: tuple[Value, ...], detail: Any) -> Type | None:
        if not self._expired.isdisjoint(operands):
            raise TileryError("a value is used after the loop or branch that made it; carry it out in a Variable")
        self._spend(1)
        type = result_type(name, [operand.type for operand in operands], detail)
        verify_shift(name, operands)
        return type

    def _spend(self, operations: int) -> None:
        """Those that fold away count too, so that a Python loop with no end is stopped."""
        self._spent += operations
        if self._spent > MOST_OPERATIONS:
            raise TileryError(
                f"a kernel has up to {MOST_OPERATIONS} operations, and Python's own loops and large tiles unroll; "
                "loop with tl.range, tl.spans or tl.while_, over smaller tiles"
            )

    def _append(
        self, name: str, operands: tuple[Value, ...], detail: Any, type: Type, line: Line | None = None
    ) -> Value:
        if name != "mma":
            self._spend((type.bytes - 1) // self.function.target.vector_bytes)
        op = Op(name, operands, detail, line=line)
        op.results = (Value(type, op),)
        self._scopes[-1].block.ops.append(op)
        return op.results[0]


def _runs(scope: Scope) -> bool | None:
    """True for a branch that is always taken, False for a body that never runs, else None."""
    literals = [operand.literal for operand in scope.operands]
    if scope.name == "when" and literals[0] is not None:
        return bool(literals[0])
    if scope.name == "for" and (
        scope.operands[0] is scope.operands[1] or (None not in literals[:2] and literals[0] >= literals[1])
    ):
        return False
    return None
