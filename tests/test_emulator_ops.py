"""Every operation of the IR gives the same bits in the emulator as in the host's machine code."""

from itertools import product

import numpy as np
import pytest

from tilery import TileryError, catalog, codegen, emulator
from tilery import lang as tl
from tilery.emulator.arithmetic import CASES
from tilery.emulator.control import BODIES
from tilery.emulator.steps import EFFECTS
from tilery.formats import BY_DTYPE, UNSIGNED
from tilery.ir import nvidia_rules
from tilery.ir.matrix_rules import TILE_OPERATIONS
from tilery.ir.rules import CONTROL, PREDICATES, RULES
from tilery.runtime.arrays import numpy_dtype
from tilery.runtime.entry import door, function_address
from tilery.runtime.host import libc, real_host

INTEGERS = [tl.i8, tl.u8, tl.i16, tl.u16, tl.i32, tl.u32, tl.i64, tl.u64]
NUMBERS = [*INTEGERS, tl.f32, tl.f64]
CONVERTIBLE = [*NUMBERS, tl.f16, tl.bf16]
WIDTH, PROGRAMS, SLOT = 4, 1024, 64  # each program takes one vector of each operand, and stores each result in a slot


def hard_values(format):
    """Three operands in which every pair of edge cases meets, followed by random bits and random small numbers."""
    dtype, rng, count = numpy_dtype(format), np.random.default_rng(format.bits), WIDTH * PROGRAMS
    if format.is_float:
        edges = [0, 0.5, 1, 1.5, 2.5, 1 + 2**-8, 1 + 2**-8 + 2**-30, 1 + 2**-11 + 2**-40, 128, 256, 65520, 2**31, 2**63]
        edges += [2**64, format.max, format.quantum, 2**-25, 2**-134, np.inf]
        edges = [*edges, *(-each for each in map(float, edges)), np.nan]
    else:
        edges = [0, 1, 2, 3, 7, -1, -2, -7, 257, 2**24 + 1, 2**40 + 2**32 + 1, format.min, format.max, format.max - 1]
        edges = [each for each in edges if format.min <= each <= format.max]
    values = rng.integers(0, 256, (3, count * format.bytes), np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        values[:, -count // 4 :] = (rng.standard_normal((3, count // 4)) * 40).astype(dtype)
        pairs = np.array(list(product(edges, repeat=2)), dtype).T
        values[:2, : pairs.shape[1]] = pairs
        if format in (tl.f32, tl.f64):  # so that only a fused product leaves anything
            values[2, ::2] = -(values[0] * values[1])[::2]
    return values


def arithmetic(x, y, z):
    format = x.format
    results = [x + y, x - y, x * y, tl.minimum(x, y), tl.maximum(x, y), tl.where(x < y, y, z)]
    results += [getattr(x, f"__{name}__")(y).to(tl.u8) for name in PREDICATES]
    results += [((x < y) & (y < z) | (x == z) ^ (x > 1)).to(tl.f32)]
    if format.is_float:
        return [*results, x / y, tl.fma(x, y, z), abs(x), -x, tl.sqrt(x)]
    amount = y & format.bits - 1
    return [*results, x // y, x % y, x // 4, x % 4, x // 7, x % 7, x & y, x | y, x ^ y, x << amount, x >> amount]


def conversions(x, *_):
    return [x.to(format) for format in CONVERTIBLE]


def shaping(x, y, _):
    pair = tl.concatenate([x, y], 0)
    results = [tl.take(x, 0, [3, 0, 0, 2]), tl.take(pair, 0, [7, 0, 5, 2], x.layout), tl.reinterpret(x, tl.u32, 0)]
    results += [tl.lookup(x, [(37 * at + 5) % 251 for at in range(size)]) for size in (2, 16, 256)]
    return [*results, tl.reinterpret(x, tl.u8, 0), tl.exchange(x, 0)]


def control(x, y, _):
    """Each program takes its own way, so the emulator's masks differ."""
    me, total, other = tl.program_id() + tl.lane_id() + tl.wave_id(), tl.Variable(x), tl.Variable(y)
    for at in tl.range(me % 5, me % 13, me % 3 + 1):
        total.value, other.value = other.value + at.to(x.format), total.value
        with tl.when((at + me) % 3 == 0):
            for _ in tl.range(at % 4):
                total.value *= 3
    rest, steps = tl.Variable(me % 37 + 1), tl.Variable(0)
    for _ in tl.while_(lambda: rest.value != 1):
        rest.value = tl.where(rest.value % 2 == 0, rest.value // 2, 3 * rest.value + 1)
        steps.value += 1
        tl.pause()
    return [total.value, other.value, steps.value]


def memory(x, y, _):
    me, shared = tl.program_id(), tl.scratch(64)
    whole = tl.View(shared, x.format, (WIDTH,), (x.format.bytes,))
    tl.store(whole, x)
    tl.prefetch(shared + (1 << 40))
    tl.store(whole[: me % 7 - 1], y, masked=True)
    tl.barrier()
    results = [tl.load(whole, x.layout), tl.load(whole[: me % 5], x.layout, masked=True)]
    tl.keep_order()
    offsets = (each.to(tl.u32) * x.format.bytes for each in (me % 2, me % 3))
    results.append(tl.load_near(tl.View(shared, tl.u8, (1,), (1,)), *offsets))
    for format in (tl.i32, tl.i64):
        tl.poke(shared, (me % 3).to(format))
        actions = [("compare_swap", 1, 9), ("add", int(format.max)), ("load",), ("swap", -4), ("load",)]
        results += [tl.atomic(action, shared, *values, format=format) for action, *values in actions]
    return results


def both_ways(body, values, function=None):
    """The results' formats, their bytes from machine code and from the emulator, and the operations used."""
    formats, format = [], BY_DTYPE[values.dtype.name]

    def kernel(source, out, callee):
        source, layout = source + tl.program_id() * WIDTH * format.bytes, tl.Layout.vectors((WIDTH,), WIDTH)
        views = (tl.View(source + at * values.strides[0], format, (WIDTH,), (format.bytes,)) for at in range(3))
        results = body(*(tl.load(view, layout) for view in views), *[callee, source] * bool(function))
        for at, result in enumerate(results):
            formats.append(result.format)
            tl.poke(out + (at * PROGRAMS + tl.program_id()) * SLOT, tl.Tile(tl.Layout(()), result.values[:1]))

    target = real_host()
    traced = tl.trace(kernel, target, dict.fromkeys(("source", "out", "callee"), tl.pointer), "both")
    native, emulated = np.zeros((2, len(formats), PROGRAMS * SLOT), np.uint8)
    address = codegen.load(codegen.to_object(codegen.to_llvm(traced), target), "both", target)
    door(address, 0, PROGRAMS, range(3), [])(values, native, function_address(libc, function) if function else 0)
    emulator.run(traced, [values, emulated, function and libc[function]], PROGRAMS)
    for at, each in enumerate(formats):
        assert native[at].any(), at
        ours, theirs = (side[at].view(numpy_dtype(UNSIGNED[each.bits])) for side in (emulated, native))
        with np.errstate(all="ignore"):  # a NaN's sign and payload are not defined
            nans = np.isnan(ours.view(numpy_dtype(each))) & np.isnan(theirs.view(numpy_dtype(each)))
        np.testing.assert_array_equal(ours[~nans], theirs[~nans], f"result {at}, of type {each}")
    return {op.name for op in traced.body.walk()}


def calls(x, y, z, callee, _):
    return [tl.call(callee, (tl.program_id() - 500).to(tl.i32))]


def products(x, y, z, callee, source):
    """Each of the host's instructions, on whatever bits follow in memory."""
    results = []
    for record in catalog.instructions(real_host()):
        if record.unit != "tiles":
            operands = []
            for at, fragment in enumerate(record.inputs.values()):
                shape = fragment.layout.shape
                strides = [fragment.format.bytes * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
                view = tl.View(source + 8000 * at, fragment.format, shape, tuple(strides))
                operands.append(tl.load(view, fragment.layout))
            results.append(tl.issue(record, *operands))
    return results


CHECKS = {
    arithmetic: NUMBERS,
    conversions: CONVERTIBLE,
    shaping: [tl.u8, tl.u16],
    control: [tl.i32, tl.f32],
    memory: [tl.u8, tl.f16, tl.f64],
    calls: [tl.i32],
    products: [tl.f32],
}


def check(body, format):
    return both_ways(body, hard_values(format), "abs" if body in (calls, products) else None)


@pytest.mark.parametrize(("body", "format"), [(body, each) for body, formats in CHECKS.items() for each in formats])
def test_the_emulator_and_the_host_agree(body, format):
    assert check(body, format)


def test_every_operation_has_a_case_and_is_compared():
    assert {*CASES, *EFFECTS, *BODIES, "mma"} == {*RULES, *CONTROL}
    compared = set().union(*(check(body, formats[at]) for body, formats in CHECKS.items() for at in {0, -1}))
    # A host has one wave, and few have AMX. The tests of checks, of instructions and of NVIDIA's run those.
    assert {*RULES, *CONTROL} - compared == {"wave", "programs", *TILE_OPERATIONS, *nvidia_rules.RULES}


def test_a_call_cannot_pass_an_emulated_pointer():
    traced = tl.trace(lambda f: [tl.call(f, f)], real_host(), {"f": tl.pointer}, "calls")
    with pytest.raises(TileryError, match="only integers"):
        emulator.run(traced, [libc.strlen])
