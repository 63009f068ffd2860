"""The models: how each engine adds one block of products to C. docs/numerics.md gives them in words."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from tilery import lang as tl
from tilery.catalog.models import Kind, Model
from tilery.formats import Format, bf16, f16, f32
from tilery.numerics import rounding as r
from tilery.numerics.values import Term, nan, term

Pairs = Sequence[tuple[Term, Term]]

_X86_NAN, _ARM_NAN = 0xFFC00000, 0x7FC00000
_RDNA_FACTOR_NAN = {f32: 0xFFC00A3D, f16: 0xFE3D, bf16: 0xFFFD}


class Step(NamedTuple):
    model: Model
    a: Format
    b: Format
    c: Format
    d: Format
    product: str = "multiply"
    scale: Format | None = None

    @property
    def working(self) -> Format:
        """The format that the model computes in."""
        return {"integer": tl.i32, "fused": self.d, "cdna2": f32}.get(self.model.kind, tl.f64)

    def read(self, value: tl.Tile, format: Format) -> tl.Tile:
        """An input as the engine sees it."""
        if self.model.kind == "cdna2":
            return r.flushed(value, format) + 0.0  # even -0 is read as +0
        flushes = self.model.kind in ("arm", "x86", "amx", "rdna3") and format.exponent == 8
        return r.flushed(value, format) if flushes else value

    def factor(self, value: tl.Tile, format: Format, scale: Term | None) -> Term:
        value = self.read(value, format)
        if self.working is not tl.f64 or self.model.kind == "fused":
            return Term(value, value)  # nothing is aligned
        if scale and self.model.kind == "aligned" and self.model.group:
            return Term(value * scale.value, tl.where(value == 0, 0, scale.power))
        own = term(value, f16 if self.model.kind == "two_pass" else format)
        return own.times(scale) if scale else own

    def __call__(self, pairs: Pairs, c: tl.Tile) -> tl.Tile:
        return _MODELS[self.model.kind](self, pairs, c)


def _products(pairs: Pairs) -> list[Term]:
    return [a.times(b) for a, b in pairs]


def _groups(terms: Sequence[Term], size: int) -> list[Sequence[Term]]:
    return [terms[at : at + size] for at in range(0, len(terms), size)]


def _top(terms: Sequence[Term]) -> tl.Tile:
    return r.largest(each.power for each in terms)


def _one_nan(x: tl.Tile, code: int, format: Format) -> tl.Tile:
    return tl.where(r.is_nan(x), nan(x, code, format), x)


def _fused(_: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    return reduce(lambda total, pair: tl.fma(pair[0].value, pair[1].value, total), pairs, c)


def _integer(step: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    # On single bits, a product is an and.
    total = r.total(a.value ^ b.value if step.product == "xor" else a.value * b.value for a, b in pairs)
    low, high = int(step.d.min), int(step.d.max)
    if step.model.saturates == "products":
        total = tl.minimum(tl.maximum(total, low), high)
    if step.model.saturates == "sum":
        c = tl.minimum(tl.maximum(c, low - tl.minimum(total, 0)), high - tl.maximum(total, 0))
    return c + total


def _aligned(step: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """NVIDIA: align the products and C to the largest exponent, cut each toward zero, add exactly, round once."""
    model, products = step.model, _products(pairs)
    unit = tl.maximum(_top([*products, term(c, step.c)]), 2.0**model.lowest) * 2.0**-model.bits
    if model.group:
        sums = (r.total(each.value for each in group) for group in _groups(products, model.group))
        total = r.total(r.toward_zero(each, unit) for each in sums)
    else:
        total = r.sum_toward_zero((each.value for each in products), unit)
    total += r.toward_zero(c, unit)
    result = r.to_nearest(total, f16) if step.d is f16 else r.to_zero(total, f32, model.result_bits)
    return _nvidia_nan(step, result + 0.0)  # a zero is +0


def _nvidia_nan(step: Step, x: tl.Tile) -> tl.Tile:
    return _one_nan(x, (1 << step.d.bits - 1) - 1, step.d)


def _two_pass(step: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """What ptxas makes of an fp8 mma.sync on Hopper: two f16 instructions, and then an ordinary addition."""
    total = tl.full(c.layout, 0, tl.f64)
    for half in range(2):
        total = _aligned(step, [pair for k, pair in enumerate(pairs) if k // 2 % 2 == half], total)
    return _nvidia_nan(step, r.to_nearest(total + c, step.d))


def _cdna1(_: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """The exact sum, rounded once. An f64 usually holds it."""
    terms, plain, losses = [each.value for each in _products(pairs)], c, []
    for each in terms:
        plain, lost = r.two_sum(plain, each)
        losses.append(abs(lost))
    total = tl.Variable(plain)
    with tl.when(tl.reduce(r.total(losses), 0, tl.Tile.__add__).relabel(tl.Layout(())) != 0):
        total.value = tl.where(abs(plain) < math.inf, r.sum_to_odd([c, *terms]), plain)
    return _one_nan(r.to_nearest(total.value + 0.0, f32), _X86_NAN, f32)


def _cdna2(step: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """f32 products, added as a tree and then to C, with each result flushed."""

    def flushed(x: tl.Tile) -> tl.Tile:
        return x if step.a is f16 else r.flushed(x, f32)  # f16's are too large to become subnormal

    terms = [flushed(each.value) for each in _products(pairs)]
    while len(terms) > 1:
        terms = [*terms[2:], flushed(terms[0] + terms[1])]
    return _one_nan(flushed(c + terms[0]), _X86_NAN, f32)


def _arm(_: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """Two f32 products, their sum, and its sum with C are each rounded to odd."""
    first, second = (r.to_odd(each.value, f32) for each in _products(pairs))
    both = r.to_odd(r.add_to_odd(first, second), f32)
    return _one_nan(r.to_odd(r.add_to_odd(c, both), f32), _ARM_NAN, f32)


def _cdna3(step: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """The products are aligned and summed without C. From there on, every cut is toward minus infinity."""
    products, fine = _products(pairs), 2.0**-step.model.bits
    if step.scale or step.a.exponent == 8:
        products = [each._replace(value=r.overflowed(each.value, f32)) for each in products]
    count = -(-len(products) // step.model.group)
    groups = [products[at::count] for at in range(count)]
    sums = [r.sum_toward_zero((each.value for each in group), _top(group) * fine) for group in groups]
    own = r.largest(map(_top, groups))
    dot = sums[0] if count == 1 else r.total(r.down(each, own * fine) for each in sums)
    power = r.binade(c, r.smallest_normal(f32))
    top = tl.maximum(own, power)
    kept = r.down(c, top * fine)
    total = r.down(dot, top * 2.0**-32) + (kept if count == 1 else tl.where(power * 2.0**25 < top, 0, kept))
    total = r.down(total, r.binade(total, r.smallest_normal(f32)) * 2.0**-31)
    return _one_nan(r.to_nearest(total, f32), _X86_NAN, f32)


def _rdna3(step: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """A term whose sign is not C's enters as a ones' complement, and so is one unit short."""
    products = _products(pairs)
    terms = [c, *(each.value for each in products)]
    leading = r.binade(r.largest(map(abs, terms)), r.smallest_normal(f16) if step.d is f16 else 0)
    unit = tl.maximum(_top(products) * 2.0**-step.model.bits, leading * 2.0**-26)
    turned = [r.times_sign(each, c) for each in terms]
    total = r.total(r.toward_zero(each, unit) - tl.where(r.is_negative(each), unit, 0) for each in turned)
    return _rdna_result(step, pairs, c, r.times_sign(total, c), flush=step.d is not f16)


def _rdna4(step: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    """Small groups of products are aligned apart, and then with C. Every cut is toward minus infinity."""
    groups, fine = _groups(_products(pairs), step.model.group), 2.0**-step.model.bits
    least = r.smallest_normal(step.d)
    sums = [r.total(r.down(each.value, _top(group) * fine) for each in group) for group in groups]
    unit = tl.maximum(r.largest(map(_top, groups)) * fine, r.binade(c, least) * 2.0**-26)
    kept = tl.where((abs(c) < unit) & (unit > least), 0, r.down(c, unit))
    return _rdna_result(step, pairs, c, r.total((kept, *(r.down(each, unit) for each in sums))), flush=False)


def _rdna_result(step: Step, pairs: Pairs, c: tl.Tile, total: tl.Tile, flush: bool) -> tl.Tile:
    d = step.d
    result = r.to_nearest(total, f16 if d is f16 else f32, flush) + 0.0
    result = r.to_zero(result, d) if d is bf16 else result
    # A NaN factor comes first, then an invalid product or opposite infinite ones, and only then a NaN C.
    invalid = _RDNA_FACTOR_NAN[d] if step.a.bits == 8 else -1 << d.mantissa - 1 & (1 << d.bits) - 1
    result = tl.where(r.is_nan(c), c, _one_nan(result, invalid, d))
    result = tl.where(r.is_nan(r.total(each.value for each in _products(pairs))), nan(c, invalid, d), result)
    factors = r.total(r.total(abs(pair[side].value) for pair in pairs) for side in range(2))
    return tl.where(r.is_nan(factors), nan(c, _RDNA_FACTOR_NAN[d], d), result)


def _x86_operation(result: tl.Tile, *operands: tl.Tile) -> tl.Tile:
    """Rounded and flushed whatever MXCSR says. The first NaN among the operands is the result."""
    result = _one_nan(r.to_nearest(result, f32, flush=True), _X86_NAN, f32)
    return reduce(lambda later, each: tl.where(r.is_nan(each), each, later), operands[::-1], result)


def _x86_chain(pairs: Pairs, total: tl.Tile) -> tl.Tile:
    for a, b in pairs:
        total = _x86_operation(a.value * b.value + total, a.value, b.value, total)
    return total


def _x86(_: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    return _x86_chain(pairs[::-1], c)


def _amx(_: Step, pairs: Pairs, c: tl.Tile) -> tl.Tile:
    even, odd = (_x86_chain(pairs[first::2], tl.full(c.layout, 0, tl.f64)) for first in range(2))
    both = _x86_operation(even + odd, even, odd)
    return _x86_operation(c + both, c, both)


_MODELS: dict[Kind, Callable[[Step, Pairs, tl.Tile], tl.Tile]] = {
    "fused": _fused,
    "integer": _integer,
    "aligned": _aligned,
    "two_pass": _two_pass,
    "cdna1": _cdna1,
    "cdna2": _cdna2,
    "cdna3": _cdna3,
    "rdna3": _rdna3,
    "rdna4": _rdna4,
    "arm": _arm,
    "x86": _x86,
    "amx": _amx,
}
