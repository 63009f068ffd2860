"""Random tile programs give NumPy's results as machine code, and in the emulator for CPUs and GPUs.

Their operands touch an unmapped page, and their windows start anywhere, so a stray access ends the process.
"""

import operator
from functools import partial
from math import prod
from random import Random

import numpy as np
import pytest
from helpers import at_page_edge, rounded, seeds

import tilery
from tilery import lang as tl
from tilery.formats import SIGNED, element
from tilery.runtime.arrays import numpy_dtype

INTEGERS = [tl.i8, tl.u8, tl.i16, tl.u16, tl.i32, tl.u32, tl.i64, tl.u64]
NUMBERS = [*INTEGERS, *[tl.f32, tl.f64] * 3]
STORED = [*NUMBERS, tl.f16, tl.bf16, tl.f16, tl.bf16]
GPUS = ["gfx942", "gfx1100", "gfx1201:wave64", "sm_80"]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
FAR = [2**63 - 1, 2**63 - 3, -(2**63), 2 - 2**63, 2**62, -(2**62), 2**61, 2**32, -(2**32)]
RESULTS = 3


class Tiles:
    """Each step of a program, in the tile language. Layouts change at random."""

    sqrt = staticmethod(tl.sqrt)

    def __init__(self, shape, seed):
        self.shape, self.rng = shape, Random(seed)

    def layout(self, shape):
        rng, digits = self.rng, []
        for axis, extent in enumerate(shape):
            factors = [prime for prime in (2, 3, 5) for power in range(1, 7) if extent % prime**power == 0]
            rng.shuffle(factors)
            digits[:0] = [(size, axis, prod(factors[:at])) for at, size in enumerate(factors)]
        if rng.random() < 0.6:  # or else vectors run along rows, as most do
            rng.shuffle(digits)
        bits = tl.target().wave.bit_length() - 1
        twos = [each for each in digits if each[0] == 2][::-1]
        lanes = rng.sample([*twos[:bits], *[(2, 0, 0)] * (bits - len(twos))], bits)
        own, cut = [each for each in digits if each not in lanes], rng.randint(0, 5)
        return tl.Layout.of(shape, lane=lanes, element=own[:cut], register=own[cut:])

    def load(self, x, windows, masked):
        for starts, steps in windows:
            x = x[tuple(tl.span(0, size) * step + at for at, size, step in zip(starts, self.shape, steps, strict=True))]
        return tl.load(x, self.layout(self.shape), masked)

    def together(self, first, *others):
        return first, *(tl.relayout(each, first.layout) if isinstance(each, tl.Tile) else each for each in others)

    def format(self, x):
        return x.format

    def to(self, x, format):
        return x.to(format)

    def bitcast(self, x, format):
        return x.bitcast(format)

    def where(self, *operands):
        return tl.where(*self.together(*operands))

    def extreme(self, name, x, y):
        return getattr(tl, name)(x, y)

    def reduce(self, name, x, axis):
        return getattr(tl, name)(x, axis).relayout(x.layout)

    def indices(self, x, axis):
        return tl.indices(x, axis)

    def moved(self, x):
        return tl.relayout(x, self.layout(x.shape))

    def carrying(self, rounds, body, *firsts):
        carried = [tl.Variable(each) for each in firsts]
        for index in rounds:
            for variable, new in zip(carried, body(index, *(each.value for each in carried)), strict=True):
                variable.value = new
        return [each.value for each in carried]

    def loop(self, start, stop, step):
        return tl.range(start, stop, step)

    def branch(self, condition):
        with tl.when(condition):
            yield tl.scalar(0)

    def repeat(self, rounds):
        count = tl.Variable(0)
        for _ in tl.while_(lambda: count.value < rounds):
            yield count.value
            count.value += 1


class Arrays:
    """The same steps in NumPy, for one program."""

    where, sqrt = staticmethod(np.where), staticmethod(np.sqrt)
    loop = repeat = range

    def __init__(self, shape):
        self.shape = shape

    def load(self, x, windows, masked):
        for starts, steps in windows:
            whole, x = x, np.zeros(self.shape, x.dtype)
            mine, theirs = inside(whole.shape, self.shape, starts, steps)
            x[mine] = whole[theirs]
        return x

    def together(self, *operands):
        return operands

    def format(self, x):
        return element(x.dtype)

    def to(self, x, format):
        dtype = numpy_dtype(format)
        if x.dtype.kind in "iub":
            return rounded(x, format).astype(dtype) if format.is_float else x.astype(dtype)
        x = x.astype(float)
        if format.is_float:
            return rounded(x, format).astype(dtype)
        cut = [0 if each != each else int(min(max(each, format.min), format.max)) for each in x.ravel().tolist()]
        return np.array(cut, dtype).reshape(x.shape)

    def bitcast(self, x, format):
        return x.view(numpy_dtype(format))

    def extreme(self, name, x, y):
        return np.where(x < y if name == "minimum" else x > y, x, y)

    def reduce(self, name, x, axis):
        return np.broadcast_to(getattr(np, name)(x, axis, keepdims=True).astype(x.dtype), x.shape)

    def indices(self, x, axis):
        return np.indices(x.shape, np.int32)[axis]

    def moved(self, x):
        return x

    def carrying(self, rounds, body, *carried):
        for index in rounds:
            carried = body(np.array([[index]]), *carried)
        return carried

    def branch(self, condition):
        return range(int(condition))


def inside(extents, sizes, starts, steps=(1, 1)):
    """The elements of a window that lie in an array, as an index of each."""
    axes = zip(extents, sizes, starts, steps, strict=True)
    pairs = [
        {at: start + at * step for at in range(size) if 0 <= start + at * step < n} for n, size, start, step in axes
    ]
    return np.ix_(*(list(each) for each in pairs)), np.ix_(*([*each.values()] for each in pairs))


def expression(rng, on, values):
    def number():
        x = rng.choice(values[-3:] if rng.random() < 0.6 else values)
        return on.to(x, tl.f32) if on.format(x) not in NUMBERS else x

    x = number()
    format, axis = on.format(x), rng.choice([0, 1, -1, -2])
    if rng.random() < 0.3:
        numbers = [0, 1, 2, 3, 7, 8, 100, -1, -4, format.max, format.min, *[0.5, -0.0] * format.is_float]
        y = rng.choice([each for each in numbers if format.min <= each])
    else:
        y = on.together(x, on.to(number(), format))[1]

    def without_nans():
        return on.where(x == x, x, 1) + 0  # nor a zero's sign, which would depend on a reduction's order

    def either_way(*functions):
        return rng.choice(functions)(*rng.sample([x, y], 2))

    def flags():
        first, second = either_way(*COMPARISONS), either_way(*COMPARISONS)
        return rng.choice([first, ~first, first & second, first | second, first ^ second])

    steps = [
        *[lambda: either_way(operator.add, operator.sub, operator.mul)] * 2,
        *[lambda: on.to(x, rng.choice(STORED))] * 3,
        lambda: rng.choice([abs, operator.neg])(x),
        lambda: on.extreme(rng.choice(["minimum", "maximum"]), x, y),
        lambda: on.where(on.moved(flags()), x, y),
        lambda: on.to(flags(), rng.choice(STORED)),
        lambda: on.reduce(rng.choice(["max", "min"]), without_nans(), axis),
        lambda: on.bitcast(without_nans(), SIGNED[format.bits]),
        lambda: on.indices(x, axis),
        lambda: on.moved(x),
        lambda: x.T if on.shape[0] == on.shape[1] else on.moved(x.T).T,
    ]
    if format.is_float:
        return rng.choice([*steps, lambda: either_way(operator.truediv), lambda: on.sqrt(x)])()
    steps += [
        *[lambda: either_way(operator.floordiv, operator.mod)] * 2,
        lambda: either_way(operator.and_, operator.or_, operator.xor),
        lambda: rng.choice([operator.lshift, operator.rshift])(~x, y & format.bits - 1),
        lambda: on.reduce("sum", x, axis),
    ]
    return rng.choice(steps)()


def block(rng, on, values, scalars, depth=0):
    """`values`, and more that are made from them."""
    values = list(values)
    for _ in range(rng.randint(1, 3 if depth else 7)):
        if depth == 2 or rng.random() < 0.8:
            values.append(expression(rng, on, values))
            continue

        body = partial(round_of, rng.random(), on, values, scalars, depth + 1)

        first, second = (rng.choice(scalars) % rng.randint(1, 5) for _ in range(2))
        kinds = on.loop(first - 1, second, rng.randint(1, 2)), on.branch(first >= second), on.repeat(second)
        values += on.carrying(rng.choice(kinds), body, *rng.choices(values[-3:], k=2))
    return values


def round_of(seed, on, values, scalars, depth, index, *carried):
    """The body of a loop or branch. It is written from its seed, anew each time that it runs."""
    rng = Random(seed)
    made = block(rng, on, [*values, *carried], scalars, depth)[-1]
    counted = on.to(carried[1], tl.i32) + on.to(index, tl.i32)
    pair = rng.sample([made, rng.choice([*carried, counted])], 2)
    return [on.together(old, on.to(new, on.format(old)))[1] for old, new in zip(carried, pair, strict=True)]


def program(seed, on, x, y, starts, number):
    """What one program stores. It is in f64, so the halves of a 64-bit integer are mixed first."""
    rng = Random(seed)

    def windows():
        def start():
            return rng.choice([0, 0, 1, -2, rng.choice(starts), rng.choice(starts), number])

        return [([start(), start()], rng.choices([1, 1, 1, 2], k=2)) for _ in range(rng.choice([1, 1, 1, 2]))]

    loaded = [on.load(each, windows(), rng.random() < 0.5) for each in (x, y)]
    values = block(rng, on, loaded, [number, number + starts[0] % 7, 2, 3])
    results = []
    for each in (*values[-2:], rng.choice(values[:-2] or values)):
        if on.format(each).bits == 64 and on.format(each).is_integer:
            each = on.to(each + (each >> 32) * 3, tl.i32)
        results.append(on.to(each, tl.f64))
    return results


def operand(rng, format, shape):
    numbers = np.random.default_rng(rng.getrandbits(32))
    dtype = numpy_dtype(format)
    bits = numbers.integers(0, 256, prod(shape) * format.bytes, np.uint8).view(dtype).reshape(shape)
    small = (numbers.integers(-40, 40, shape) / 4 if format.is_float else numbers.integers(-9, 9, shape)).astype(dtype)
    mixed = np.where(numbers.random(shape) < 0.3, bits, small)
    array = at_page_edge(np.asfortranarray(mixed) if rng.random() < 0.3 else mixed, end=rng.random() < 0.6)
    return array[:: rng.choice([1, 1, 1, -1]), :: rng.choice([1, 1, 1, 1, -1, 2])]


@np.errstate(all="ignore")
def check(seed, chips):
    rng = Random(f"operands {seed}")
    shape = rng.choice([(1, 8), (4, 4), (2, 16), (3, 6), (8, 8), (6, 6), (5, 12), (1, 32), (4, 1), (2, 24)])
    x, y = (operand(rng, rng.choice(STORED), [rng.randint(1, 2 * size + 2) for size in shape]) for _ in range(2))
    starts = np.array([rng.choice(FAR) if rng.random() < 0.15 else rng.randint(-4, 5) for _ in range(3)])
    programs, edges = rng.randint(1, 3), [rng.randint(max(size - 2, 1), size + 2) for size in shape]
    corner = rng.choice([(0, 0), (0, 0), (0, -1), (starts[2], 1), (-1, starts[2])])

    @tilery.kernel("a b, c d, e, f -> programs results m n")
    def kernel(x, y, starts, corner, out):
        (number,), on = tl.grid(out.shape[0]), Tiles(shape, seed)
        at = (0, 0) if is_aligned else [tl.load(corner[axis]) for axis in range(2)]
        for slot, tile in enumerate(program(seed, on, x, y, [tl.load(starts[at]) for at in range(3)], number)):
            tl.store(out[number, slot, *map(tl.span, at, shape, strict=False)], tile)

    is_aligned = corner == (0, 0)
    expected = np.full((programs, RESULTS, *edges), 77.0)
    mine, theirs = inside(edges, shape, [*map(int, corner)])
    for number in range(programs):
        for slot, tile in enumerate(program(seed, Arrays(shape), x, y, starts.tolist(), number)):
            expected[number, slot][theirs] = tile[mine]
    for chip in chips:
        out = at_page_edge(np.full_like(expected, 77), end=seed % 2)
        kernel(x, y, starts, np.array(corner), out, emulate=chip)
        np.testing.assert_array_equal(out, expected, f"seed {seed} on {chip}")
        assert (np.signbit(out) == np.signbit(expected))[out == 0].all(), f"a zero's sign, for seed {seed} on {chip}"


@pytest.mark.parametrize("seed", seeds(24))
def test_a_random_program_gives_numpys_result(seed):
    check(seed, [None, "host", GPUS[seed % len(GPUS)]])


@tilery.kernel("m k, j n -> p q")
def windowed_product(a, b, c, row, column, first, *, along_k):
    engine = tilery.engine(a.format, along_k=along_k)
    rows, columns = tl.span(row, engine.rows), tl.span(column, engine.columns)
    total = engine.dot(a[rows, tl.span(first, 40)], b[tl.span(first, 40), columns])
    tl.store(c[rows, columns], total.to(c.format))


@pytest.mark.parametrize(("format", "along_k"), [(tl.bf16, False), (tl.i8, True)])
def test_a_product_of_any_windows_stays_inside_its_arrays(format, along_k):
    for seed in seeds(150):
        rng = Random(seed)
        m, n, k, j = (rng.randint(1, 50) for _ in range(4))
        a, b = (np.random.default_rng(seed).integers(-3, 4, shape) for shape in ((m, k), (j, n)))
        row, column, first = (rng.choice(FAR[6:]) if rng.random() < 0.05 else rng.randint(-3, 6) for _ in range(3))
        ks = slice(max(first, 0), max(min(first + 40, k, j), 0))
        given = a.astype(numpy_dtype(format)), b.astype(numpy_dtype(format), "F" if along_k else "C")
        placed = [at_page_edge(each, seed % 2) for each in (*given, np.full((m, n), np.inf, np.float32))]
        c = windowed_product(*placed, row, column, first, along_k=along_k)
        written = np.isfinite(c)
        np.testing.assert_array_equal(c[written], (a[:, ks] @ b[ks])[written], f"seed {seed}")
        assert not (0 <= row < m and 0 <= column < n) or written[row, column]
        assert not (written[: max(row, 0)].any() or written[:, : max(column, 0)].any())
