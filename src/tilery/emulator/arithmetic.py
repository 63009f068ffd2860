"""The interpreter's case for each operation that computes on one lane's registers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from tilery import lang as tl
from tilery.catalog import Target
from tilery.emulator.values import Lanes, dtype_of, reinterpreted
from tilery.formats import Format, bf16, element, f16, f32, f64
from tilery.ir import Function, Op
from tilery.runtime.entry import Door, door
from tilery.runtime.host import real_host
from tilery.runtime.jit import compiled

Case = Callable[..., Lanes]

_where: Callable[..., Any] = np.where
_PLAIN: dict[str, Case] = {
    **{"add": np.add, "offset": np.add, "sub": np.subtract, "mul": np.multiply, "mod": np.mod},
    **{"abs": np.abs, "neg": np.negative, "sqrt": np.sqrt},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift},
    "select": _where,
    "min": lambda a, b: _where(a < b, a, b),
    "max": lambda a, b: _where(a > b, a, b),
}
_PREDICATES: dict[str, Case] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}


def _shuffle(op: Op) -> Case:
    indices = np.array(op.detail)

    def from_two(first: Lanes, second: Lanes) -> Lanes:
        outer, split = tuple(map(max, first.shape[:2], second.shape[:2], strict=True)), first.shape[2]
        both = np.empty((*outer, split + second.shape[2]), first.dtype)
        both[..., :split], both[..., split:] = first, second
        return both.take(indices, 2)

    return from_two if len(op.operands) == 2 else lambda lanes: lanes.take(indices, 2)


def _lookup(op: Op) -> Case:
    table = np.array(op.detail, dtype_of(op.results[0].type.format))
    return lambda indices: table.take(indices & len(table) - 1)


def _convert(format: Format, to: Format, lanes: Lanes) -> Lanes:
    if format is bf16:
        lanes = (lanes.astype(np.uint32) << 16).view(np.float32)
    elif format is f16:
        lanes = lanes.view(np.float16).astype(np.float32)
    if to is f16:
        return (lanes if format.is_float else lanes.astype(np.float64)).astype(np.float16).view(np.uint16)
    if to is bf16:
        if format.is_integer and format.bits == 64:  # rounded to odd first, wherever f64 might round it
            large = np.abs(lanes.astype(np.float64)) >= 2.0**53
            lanes = np.where(large, (lanes | (lanes & 0x7FF) + 0x7FF) >> 11 << 11, lanes)
        return _to_bf16(lanes.astype(np.float64))
    if format.is_float and to.is_integer:
        wide = lanes.astype(np.float64)
        high = wide >= to.max + 1
        inside = np.where(high | np.isnan(wide), 0, np.maximum(wide, to.min)).astype(dtype_of(to))
        return np.where(high, np.array(to.max, inside.dtype), inside)
    return lanes.astype(dtype_of(to))


def _to_bf16(wide: Lanes) -> Lanes:
    step = np.maximum(np.frexp(wide)[1] - 1, 1 - bf16.bias) - bf16.mantissa
    rounded = np.ldexp(np.rint(np.ldexp(wide, -step)), step).astype(np.float32)
    return np.where(np.isnan(wide), 0x7FC0, rounded.view(np.uint32) >> 16).astype(np.uint16)


def _trace_fma(format: Format, target: Target) -> Function:
    def fma(a: tl.Tile, b: tl.Tile, c: tl.Tile, size: tl.Tile) -> None:
        for at in tl.range(0, size, format.bytes):
            tl.poke(a + at, tl.fma(*(tl.peek(each + at, format) for each in (a, b, c))))

    return tl.trace(fma, target, {**dict.fromkeys("abc", tl.pointer), "size": tl.i64}, "fma_in_place")


@cache
def _fma_door(format: Format) -> Door:
    return door(compiled("fma_in_place", _trace_fma, format, real_host()), 0, 1, range(4), ())


def _fma(*operands: Lanes) -> Lanes:
    """NumPy has no fused multiply-add, so this is the host's own."""
    a, b, c = (np.array(each, order="C") for each in np.broadcast_arrays(*operands))
    _fma_door(element(a.dtype))(a, b, c, a.nbytes)
    return a


def _fma_pairs(format: Format, *words: Lanes) -> Lanes:
    a, b, c = (_convert(format, f64, reinterpreted(each, np.uint16)) for each in words)
    product = a * b  # exact
    total = product + c
    # The sum's own error, by Knuth's two-sum. Stepping toward it keeps a second rounding off any false tie.
    lost = np.nan_to_num((product - (total - (total - product))) + (c - (total - product)), posinf=0, neginf=0)
    odd = np.where((lost != 0) & (total.view(np.uint64) % 2 == 0), np.nextafter(total, lost * np.inf), total)
    return np.where(np.isnan(total), np.uint16(0x7FFF), _convert(f64, format, odd)).view(np.uint32)


CASES: dict[str, Callable[[Op], Case]] = {
    **dict.fromkeys(_PLAIN, lambda op: _PLAIN[op.name]),
    "div": lambda op: np.divide if op.results[0].type.format in (f32, f64) else np.floor_divide,
    "fma": lambda _: _fma,
    "fma_pairs": lambda op: partial(_fma_pairs, op.detail),
    "compare": lambda op: _PREDICATES[op.detail],
    "convert": lambda op: partial(_convert, op.operands[0].type.format, op.detail),
    "bitcast": lambda op: partial(reinterpreted, dtype=dtype_of(op.detail)),
    "shuffle": _shuffle,
    "lookup": _lookup,
}
