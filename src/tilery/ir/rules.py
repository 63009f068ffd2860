"""Every operation of the IR: its meaning, and its type rule.

A rule takes the operands' types and the operation's detail, and returns the result's type
(None for no result) or raises. Narrow floats are for storage, `convert` and `mma` only.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilery.errors import TileryError
from tilery.formats import Format, boolean, f32, f64, i32, i64, pointer, u8, u16, u32
from tilery.ir import matrix_rules, nvidia_rules
from tilery.ir.folding import elements_of
from tilery.ir.nodes import Access, Type, Value

Types = Sequence[Type]
Rule = Callable[[Types, Any], Type | None]

POINTER, INDEX, FLAG = Type(pointer), Type(i64), Type(boolean)
NEAR = 1 << 31
PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge")
ATOMICS = {"load": 0, "swap": 1, "add": 1, "compare_swap": 2}  # how many values each takes


def need(holds: bool, what: str) -> None:
    if not holds:
        raise TileryError(f"needs {what}")


def _is_real(format: Format) -> bool:
    return format is f32 or format is f64


def _is_integer(format: Format) -> bool:
    return format.is_integer and format.bits >= 8


def _is_number(format: Format) -> bool:
    return _is_real(format) or _is_integer(format)


def _is_bits(format: Format) -> bool:
    return _is_integer(format) or format is boolean


def _is_storable(format: Format) -> bool:
    return isinstance(format, Format) and format.bits % 8 == 0


def _are_ints(numbers: Any) -> bool:
    return isinstance(numbers, tuple) and all(isinstance(each, int) for each in numbers)


def _is_pair(detail: Any) -> bool:
    return isinstance(detail, tuple) and len(detail) == 2


def _alike(count: int, accepts: Callable[[Format], bool], kinds: str) -> Rule:
    what = f"{count} operands of one type: {kinds}"

    def rule(types: Types, _: Any) -> Type:
        need(len(types) == count and len(set(types)) == 1 and accepts(types[0].format), what)
        return types[0]

    return rule


def _fixed(operands: Types, result: Type | None) -> Rule:
    what = f"operands {list(operands)}"

    def rule(types: Types, _: Any) -> Type | None:
        need(list(types) == list(operands), what)
        return result

    return rule


_numbers = _alike(2, _is_number, "f32, f64 or an integer")


def _compare(types: Types, predicate: str) -> Type:
    if list(types) != [POINTER, POINTER]:
        _numbers(types, None)
    need(predicate in PREDICATES, "a known predicate")
    return Type(boolean, types[0].width)


def _select(types: Types, _: Any) -> Type:
    need(len(types) == 3 and types[1] == types[2], "a condition and two values of one type")
    need(types[0] in (FLAG, Type(boolean, types[1].width)), "a bool condition, scalar or as wide as the values")
    need(types[1].format.kind != "opaque", "values that are not in a matrix engine")
    return types[1]


def _convert(types: Types, to: Format) -> Type:
    def convertible(format: Format) -> bool:
        return _is_number(format) or (format.is_float and format.bits == 16)

    need(len(types) == 1 and (convertible(types[0].format) or types[0].format is boolean), "an integer or float")
    need(_is_storable(to) and convertible(to), "an integer or a float of 16 bits or more to convert to, as tl.f16 is")
    return Type(to, types[0].width)


def _bitcast(types: Types, to: Format) -> Type:
    need(len(types) == 1 and _is_storable(types[0].format) and _is_storable(to), "formats of whole bytes")
    need(pointer not in (to, types[0].format), "numbers, not pointers")
    width, rest = divmod(types[0].format.bits * types[0].width, to.bits)
    need(not rest, "bits that fill a whole number of elements")
    return Type(to, width)


def _shuffle(types: Types, indices: tuple[int, ...]) -> Type:
    need(len(types) in (1, 2) and types[0].format is types[-1].format, "one or two operands of one format")
    need(types[0].format.kind != "opaque", "values that are not in a matrix engine")
    need(_are_ints(indices) and min(indices, default=-1) >= 0, "indices from 0")
    need(max(indices) < sum(type.width for type in types), "indices within the operands")
    return Type(types[0].format, len(indices))


def _lookup(types: Types, table: tuple[int, ...]) -> Type:
    need(len(types) == 1 and types[0].format in (u8, u16), "u8 or u16 indices")
    need(_are_ints(table) and all(0 <= each <= types[0].format.max for each in table), "entries of that type")
    need(len(table).bit_count() == 1 and 2 <= len(table) <= 256, "a table of 2, 4, 8 and so on to 256 entries")
    return types[0]


def _load(types: Types, access: Access) -> Type:
    need(isinstance(access, Access), "an Access")
    loaded, promised = access
    need(
        isinstance(promised, int) and 0 < promised <= 128 and promised.bit_count() == 1, "an alignment of 1, 2, 4..128"
    )
    need(list(types) in ([POINTER], [POINTER, INDEX]), "a pointer and an optional i64 count")
    need(_is_storable(loaded.format), "a format of whole bytes")
    need(loaded.format is not pointer or len(types) == 1, "numbers, not pointers, to take a count")
    return loaded


def _load_near(types: Types, access: Access) -> Type:
    need(list(types) == [POINTER, Type(u32), Type(u32)], "a pointer and two u32 offsets")
    size = _load([POINTER], access).bytes
    need(_is_number(access.type.format) and size in (1, 2, 4, 8, 16), "numbers that take 1, 2, 4, 8 or 16 bytes")
    need(access.promised >= min(size, 4), "an alignment of 4, or of its size")
    return access.type


def _store(types: Types, access: Access) -> None:
    stored = _load(types[1:], access)
    need(types[0] == stored, f"a value of type {stored}")


def _scratch(types: Types, place: tuple[int, int]) -> Type:
    need(not types and _is_pair(place) and _are_ints(place) and min(place) >= 0, "a start and a size, in bytes")
    return POINTER


def _prefetch(types: Types, level: int) -> None:
    need(list(types) == [POINTER] and type(level) is int and 1 <= level <= 3, "a pointer, and cache level 1, 2 or 3")


def _barrier(types: Types, detail: tuple[str, str]) -> None:
    need(not types and _is_pair(detail) and detail[0] in ("workgroup", "wave"), "the scope 'workgroup' or 'wave'")
    need(detail[1] in ("all", "scratch"), "the memory 'all' or 'scratch'")


def _atomic(types: Types, detail: tuple[str, Format]) -> Type:
    action, format = detail if _is_pair(detail) else ("", i32)
    need(action in [*ATOMICS] and format in (i32, i64), f"i32 or i64, and one of {', '.join(ATOMICS)}")
    need(list(types) == [POINTER, *[Type(format)] * ATOMICS[action]], "a pointer and values of its format")
    return Type(format)


def _call(types: Types, result: Format) -> Type:
    need(list(types[:1]) == [POINTER], "a function pointer")
    need(all(type in (POINTER, INDEX, Type(i32)) for type in types), "pointer, i32 or i64 arguments")
    need(result in (pointer, i32, i64), "a pointer, i32 or i64 result")
    return Type(result)


# Operations without effects, which the builder shares between their uses.
PURE: dict[str, Rule] = {
    # Integers wrap. min and max give their second operand if either is NaN.
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), _numbers),
    "div": _numbers,  # integers round toward minus infinity, and give 0 for a divisor of 0, as in NumPy
    "mod": _alike(2, _is_integer, "an integer"),
    "fma": _alike(3, _is_real, "f32 or f64"),
    **dict.fromkeys(("abs", "neg", "sqrt"), _alike(1, _is_real, "f32 or f64")),
    **dict.fromkeys(("and", "or", "xor"), _alike(2, _is_bits, "bool or an integer")),
    **dict.fromkeys(("shl", "shr"), _alike(2, _is_integer, "an integer")),  # by less than the width
    "compare": _compare,  # only ne is true of a NaN
    "select": _select,
    "convert": _convert,  # floats round once, to nearest even; float to integer cuts and saturates
    "bitcast": _bitcast,
    "shuffle": _shuffle,  # picks elements of the operands laid end to end
    "lookup": _lookup,  # table[index % len(table)]
    "offset": _fixed([POINTER, INDEX], POINTER),  # in bytes
    "program": _fixed([], INDEX),
    "programs": _fixed([], INDEX),  # in a GPU's grid
    "lane": _fixed([], INDEX),  # counted through all the program's waves
    "wave": _fixed([], INDEX),
    "scratch": _scratch,  # to the (start, size) of the program's scratch memory that its detail gives
}

RULES: dict[str, Rule] = {
    **PURE,
    "mma": matrix_rules.mma,  # never shared: on a GPU the whole wave must reach it together
    # An AMX tile register is up to 16 rows of 64 bytes. Loops and branches carry it. Only these and mma take it.
    "tile_zero": matrix_rules.tile_zero,
    "tile_load": matrix_rules.tile_load,
    "tile_store": matrix_rules.tile_store,
    # Lanes are ordered only by barriers, even within a wave. Every lane of the scope must reach one together.
    "barrier": _barrier,
    # The first operand as another lane of this wave has it, counted modulo the wave. The whole wave takes part.
    "exchange": _fixed([Type(u32), INDEX], Type(u32)),
    "keep_order": _fixed([], None),  # a hint that no instruction should be scheduled across this point
    # With a count, only that many leading elements are touched; the rest load as zero.
    "load": _load,
    # At a pointer and an offset that the wave shares, plus the lane's own. The offsets' sum is below NEAR.
    "load_near": _load_near,
    "store": _store,
    "prefetch": _prefetch,  # into the cache level given; any address is safe
    "atomic": _atomic,  # sequentially consistent; gives the old value
    "call": _call,
    "pause": _fixed([], None),  # a hint that this is a spin loop
    **nvidia_rules.RULES,
}

CPU_ONLY = ("prefetch", "call", "pause")

# Operations with a body. Their trailing operands are the values carried in, and their results those carried out.
#   for     operands: start, stop, positive step.  Body: takes the index and the carried values, yields new ones.
#   repeat  Body: takes the carried values, yields whether to go again, then new ones.
#   when    operands: a condition.  Body: yields the values that replace the carried ones if it runs.
CONTROL: dict[str, Types] = {"for": [INDEX] * 3, "repeat": [], "when": [FLAG]}


def result_type(name: str, types: Types, detail: Any) -> Type | None:
    if name not in RULES:
        raise TileryError(f"the IR has no operation {name!r}")
    try:
        return RULES[name](types, detail)
    except TileryError as error:
        raise TileryError(f"{name} {error}, but got {list(types)}") from None


def verify_shift(name: str, operands: tuple[Value, ...]) -> None:
    """LLVM would delete whatever depends on a shift that it knows to be too far, guards included."""
    if name in ("shl", "shr") and operands[1].literal is not None:
        format = operands[1].type.format
        for amount in elements_of(operands[1]):
            if not 0 <= amount < format.bits:
                raise TileryError(f"{format} shifts by 0 to {format.bits - 1} bits, not {amount}; widen it with .to()")
