"""Simplifications that the builder applies as each operation is made."""

import operator
from collections.abc import Callable
from math import gcd
from typing import Any

from tilery.ir.nodes import Type, Value, constant

INTEGER: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"div": operator.floordiv, "and": operator.and_, "or": operator.or_},
    **{"shl": operator.lshift, "shr": operator.rshift, "min": min, "max": max},
}
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "offset": 0, "mul": 1, "div": 1}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def fold(name: str, operands: tuple[Value, ...], detail: Any, type: Type) -> Value | None:
    """A value that the operation is known to equal. Float arithmetic is left alone."""
    if not operands:
        return None
    first = operands[0]
    if name == "select":
        return _select(*operands)
    if name in ("convert", "bitcast"):
        return _cast(name, first, type)
    if name == "shuffle":
        return _shuffle(operands, detail, type)
    if len(operands) != 2 or first.type.format.is_float:
        return None
    second = operands[1]
    if name in _COMMUTATIVE and isinstance(first.literal, int):
        first, second = second, first
    if not isinstance(second.literal, int) or (name in ("div", "mod") and not second.literal):
        return None
    if second.literal == _NEUTRAL.get(name):
        return first
    if name != "offset" and isinstance(first.literal, int):
        return constant(type, INTEGER[detail if name == "compare" else name](first.literal, second.literal))
    if name in ("mul", "and") and not second.literal:
        return second
    if name == "and" and type.format.bits == 1:
        return first
    if name == "mod" and first.multiple % second.literal == 0:
        return constant(type, 0)
    return None


def known_multiple(name: str, operands: tuple[Value, ...]) -> int:
    """A power of two that divides an integer result. Only those survive wrapping."""
    if name == "mul":
        product = operands[0].multiple * operands[1].multiple
    elif name in ("add", "sub", "min", "max", "mod", "select", "or", "xor"):
        product = gcd(operands[-2].multiple, operands[-1].multiple)
    else:
        return 1
    return product & -product


def _select(condition: Value, yes: Value, no: Value) -> Value | None:
    if isinstance(condition.literal, int):
        return yes if condition.literal else no
    return yes if yes is no else None


def _cast(name: str, value: Value, type: Type) -> Value | None:
    if value.type == type:
        return value
    if isinstance(value.literal, int) and value.literal == 0:
        return constant(type, 0)
    if name == "convert" and isinstance(value.literal, int) and type.format.is_integer:
        return constant(type, value.literal)
    return None


def _shuffle(operands: tuple[Value, ...], indices: tuple[int, ...], type: Type) -> Value | None:
    if all(value.literal is not None for value in operands):
        elements = [each for value in operands for each in elements_of(value)]
        return constant(type, tuple(elements[index] for index in indices))
    return operands[0] if indices == tuple(range(operands[0].type.width)) else None


def elements_of(value: Value) -> tuple[Any, ...]:
    """A constant's elements, one by one."""
    return value.literal if isinstance(value.literal, tuple) else (value.literal,) * value.type.width
