"""Bit patterns that show an engine's rounding: wide-ranging, cancelling, subnormal and non-finite."""

import numpy as np

from tilery import numerics

KINDS = ("near one", "wide", "cancelling", "tiny", "any bits", "special")


def hard_operands(record, seed=0, each=2):
    """Codes for every input of `record`: a batch with `each` products of each kind."""
    rng = np.random.default_rng(seed)
    batches = [_batch(record, kind, rng, each) for kind in KINDS]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in record.inputs}


def _batch(record, kind, rng, count):
    shapes = {name: (count, *numerics.operand_shape(record, name)) for name in record.inputs}
    codes = {name: _codes(record.inputs[name], name, kind, rng, shape) for name, shape in shapes.items()}
    if kind == "cancelling" and record.k > 1 and record.a.format.is_float:
        a, b = codes["a"], codes["b"]
        nudge = (rng.random(b[:, ::2].shape) < 0.1).astype(b.dtype) << (13 if record.b.format.name == "tf32" else 0)
        a[:, :, 1::2], b[:, 1::2] = a[:, :, ::2] ^ 1 << record.a.format.bits - 1, b[:, ::2] ^ nudge
    return codes


def _codes(fragment, name, kind, rng, shape):
    format, dtype = fragment.format, numerics.bits_dtype(fragment)
    bits = rng.integers(0, 1 << format.bits, shape, np.uint64)
    if not format.is_float:
        ends = rng.integers(-9, 9, shape) + (1 << format.bits - 1)
        return (ends if kind == "special" else bits).astype(dtype)
    is_scale = name.startswith("scale")
    fraction_bits, top = format.mantissa if is_scale else format.bits - 1 - format.exponent, (1 << format.exponent) - 1
    # Products of tiny factors are near the smallest normal sum, and so is C.
    tiny = 1 if name == "c" or format.exponent < 8 else format.bias // 2 if not is_scale else 64
    middle, spread = {"wide": (format.bias, 24), "tiny": (tiny, 4)}.get(kind, (format.bias, 3))
    fields = np.clip(middle + rng.integers(-spread, spread + 1, shape), 0, top - 1).astype(np.uint64)
    shaped = bits & ~np.uint64(top << fraction_bits) | fields << fraction_bits
    sign, infinity = (0 if is_scale else 1 << format.bits - 1), top << fraction_bits
    if kind == "special":
        odd_ones = [0, 0, 1, infinity, infinity - 1, infinity | (1 << fraction_bits) - 1, infinity | 1]
        special = rng.choice(np.array(odd_ones, np.uint64), shape) | bits & np.uint64(sign)
        shaped = np.where(
            rng.random(shape) < (0.3 if name == "c" else 1 / shape[1 + (name[-1] == "a")]), special, shaped
        )
    if kind in ("wide", "tiny") and not is_scale:
        shaped = np.where(rng.random(shape) < 0.3, shaped & np.uint64(sign | (kind == "tiny") * 3), shaped)
    return (bits if kind == "any bits" else shaped).astype(dtype)
