"""Random products under random schedules, on every GPU: right in the emulator with no finding, or refused."""

from math import prod
from random import Random

import numpy as np
import pytest
from helpers import ACTIVATIONS, FORMATS, assert_product, bfloat16

import tilery
from tilery import TileryError
from tilery.formats import ELEMENTS
from tilery.runtime.arrays import numpy_dtype

TARGETS = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1100:wave64", "gfx1201:wave64"]
TARGETS += ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90", "sm_90", "sm_100", "sm_120"]
INTEGERS, NARROW = ["i8", "u8", "i4", "u4"], ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "e2m3", "e3m2"]
COUNTS = dict.fromkeys(("waves_m", "waves_n", "waves_k", "tiles_m", "tiles_n", "tiles_k"), (1, 2, 4))
COUNTS |= {"tiles_m": (1, 2, 4, 8), "tiles_n": (1, 2, 4, 8), "stages": (1, 2, 3, 5), "split_k": (1, 2, 3, 7)}
REFUSALS = "does not fit|has no instruction|cannot multiply|cannot use"


def any_types(rng):
    wide, dense = rng.choice(["f16", "bf16"]), rng.choice(["f16", "bf16", "f32", "f64", "i8", "e4m3"])
    pairs = (INTEGERS, INTEGERS), (NARROW, NARROW), (FORMATS, FORMATS), (FORMATS, [wide]), (["f32"], [wide, *FORMATS])
    pairs += ([wide], FORMATS), ([wide], FORMATS), ([wide], NARROW + INTEGERS), *[([dense], [dense])] * 4
    return [*map(rng.choice, rng.choice(pairs))]


def any_size(rng, most):
    return rng.choice([rng.randint(1, 9), rng.randint(1, most), *[16 * rng.randint(1, most // 16)] * 2])


def scattered(rng, values, may_repeat=False):
    """The same values, at other strides and another alignment, with other things between them."""
    if rng.random() < 0.4:
        return values
    if values.ndim > 1 and rng.random() < 0.5:
        return scattered(rng, values.mT.copy(), may_repeat).mT
    steps = [rng.choice([1, 1, 1, 1, 2, -1]) for _ in values.shape]
    first, after = rng.choice([0, 0, 1, 4, 16]), rng.choice([0, 3, 16])
    shape = [size * abs(step) for size, step in zip(values.shape, steps, strict=True)]
    whole = np.full((*shape[:-1], first + shape[-1] + after), 5, values.dtype)
    view = whole[..., first : first + shape[-1]][tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return np.broadcast_to(view[:1], view.shape) if may_repeat and rng.random() < 0.1 else view


def any_operand(rng, name, shape, axis):
    """And its values. Dense ones are small integers, whose sums even an engine that keeps 13 bits gets right."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    values = numbers.integers(0 if name[0] == "u" else -3, 4, shape).astype(np.float32)
    if name in FORMATS:
        if name == "fp8":  # a largest element of 3.5 makes the scale a power of two
            np.moveaxis(values, axis, 0)[0] = 3.5
        spread = 2.0 ** numbers.integers(-2, 3, (shape[-2], 1) if axis == -1 else shape[-1])
        quantized = tilery.quantize((values * spread).astype(np.float32), name, len(shape) + axis)
        return quantized, quantized.dequantize()
    dense = scattered(rng, values.astype(numpy_dtype(ELEMENTS[name])), may_repeat=True)
    return dense, dense


def any_schedule(rng, target, a, b):
    if rng.random() < 0.35:
        return None
    if target == "sm_90" and a == b in ("f16", "bf16") and rng.random() < 0.7:
        name = f"wgmma.mma_async.sync.aligned.m64n{rng.choice([64, 128, 256])}k16.f32.{a}.{b}"
        return {"instruction": name, "waves_m": rng.choice([4, 8]), "stages": rng.randint(2, 4)}
    schedule = {name: rng.choice(choices) for name, choices in COUNTS.items() if rng.random() < 0.4}
    takers = [each.name for each in tilery.instructions(target) if (each.a.format.name, each.b.format.name) == (a, b)]
    return schedule | ({"instruction": rng.choice(takers)} if takers and rng.random() < 0.4 else {})


def check_any_product(seed):
    """Whether it ran."""
    rng = Random(seed)
    target, (a_type, b_type) = TARGETS[seed % len(TARGETS)], any_types(rng)
    batch = rng.choice([(), (), (), (), (3,), (2, 2)])
    m, n, k = (any_size(rng, most // prod(batch)) for most in (160, 288, 704))
    a_batch, b_batch = (tuple(rng.choice([size, size, 1]) for size in batch) for _ in "ab")
    (a, left), (b, right) = (
        any_operand(rng, a_type, (*a_batch, m, k), -1),
        any_operand(rng, b_type, (*b_batch, k, n), -2),
    )
    shape, is_integer = (*np.broadcast_shapes(a_batch, b_batch), m, n), {a_type, b_type} <= {*INTEGERS}
    dtype = np.int32 if is_integer else rng.choice([np.float32, np.float32, np.float16, bfloat16])
    bias_shape = rng.choice([None, None, (n,), (m, 1), shape])
    bias = bias_shape and any_operand(rng, "i8" if is_integer else rng.choice(["f32", "bf16"]), bias_shape, 0)[0]
    activation = rng.choice([None, None, *(["relu"] if is_integer else ACTIVATIONS)])
    out, schedule = scattered(rng, np.full(shape, 77, dtype)), any_schedule(rng, target, a_type, b_type)
    precision = rng.choice(["exact", "tf32", "bf16"]) if a_type == "f32" else "exact"
    options = {"bias": bias, "activation": activation, "precision": precision, "schedule": schedule}
    print(target, a_type, b_type, left.shape, right.shape, left.strides, right.strides, out.strides, schedule)
    try:
        tilery.matmul(a, b, out=out, out_dtype=dtype, emulate=target, **options)
    except TileryError as error:
        if not any(words in str(error) for words in REFUSALS.split("|")):
            raise
        assert (out == 77).all()
        return False
    assert_product(out, left, right, bias, activation)
    return True


@pytest.mark.parametrize("first", range(0, 3 * len(TARGETS), len(TARGETS)))
def test_any_product_under_any_schedule(first):
    assert sum(map(check_any_product, range(first, first + len(TARGETS)))) > len(TARGETS) // 2
