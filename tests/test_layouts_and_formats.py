"""Layouts against their definition at every coordinate, and formats against ml_dtypes."""

from itertools import product
from math import prod

import ml_dtypes
import numpy as np
import pytest
from helpers import elementwise, rounded, run_kernel, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

from tilery import TileryError, formats
from tilery import lang as tl
from tilery.kernels import codes
from tilery.layout import Layout
from tilery.runtime.arrays import numpy_dtype

HARDWARE = ("lane", "register", "element")
NARROW = [each for each in (*formats.BY_DTYPE.values(), formats.e8m0) if each.bits <= 8]
CODED = [each for each in NARROW if codes.is_coded(each)]


@st.composite
def layouts(draw, hardware=HARDWARE):
    factors = draw(st.lists(st.lists(st.sampled_from([1, 2, 2, 3, 4]), max_size=2), min_size=1, max_size=3))
    digits = [(size, axis, prod(own[:at])) for axis, own in enumerate(factors) for at, size in enumerate(own)]
    owners = {name: [] for name in hardware}
    for digit in draw(st.permutations(digits + [(2, 0, 0)] * draw(st.integers(0, 1)))):
        owners[draw(st.sampled_from(hardware))].append(digit)
    return Layout.of(tuple(map(prod, factors)), **owners)


def held(layout):
    """The coordinates at each (lane, register, element), digit by digit as the module's text defines them."""
    table = np.zeros((*map(layout.size, HARDWARE), len(layout.shape)), int)
    for place in np.ndindex(table.shape[:3]):
        rest = dict(zip(HARDWARE, place, strict=True))
        for hardware, size, axis, stride in layout.dims:
            rest[hardware], digit = divmod(rest[hardware], size)
            table[place][axis] += digit * stride
    return table


def rows(table):
    return [*map(tuple, table.reshape(-1, table.shape[-1]).tolist())]


@settings(max_examples=len(seeds(60)))
@given(layouts(), st.data())
def test_each_operation_on_a_layout_follows_its_definition(layout, data):
    table, rank = held(layout), len(layout.shape)
    assert set(rows(table)) == set(np.ndindex(layout.shape))
    assert (np.array(layout.offsets("lane"))[:, None, None] + np.array(layout.points()) == table).all()
    assert (held(layout.transposed()) == table[..., ::-1]).all()

    counts = data.draw(st.tuples(*[st.integers(1, 2)] * rank))
    copies = [table + np.multiply(corner, layout.shape) for corner in np.ndindex(counts)]
    assert (held(layout.tiled(np.multiply(counts, layout.shape))) == np.concatenate(copies, 1)).all()

    axis = data.draw(st.integers(-rank, rank - 1))
    reduced, firsts = (
        layout.reduced(axis).checked(),
        table[:, table[0, :, 0, axis] == 0][:, :, table[0, 0, :, axis] == 0],
    )
    firsts[..., axis] = 0
    assert reduced.shape[axis] == 1 and (held(reduced) == firsts).all()

    width = data.draw(st.sampled_from([each for each in range(1, 20) if layout.shape[axis] % each == 0]))
    vectors = held(Layout.vectors(layout.shape, width, axis))[0]
    assert sorted(rows(vectors)) == [*np.ndindex(layout.shape)] and rows(vectors[:, 0]) == sorted(rows(vectors[:, 0]))
    assert (vectors - vectors[:, :1] == np.outer(range(width), np.eye(rank)[axis])).all()


@settings(max_examples=len(seeds(25)))
@given(layouts(HARDWARE[1:]), st.data())
def test_tiles_of_any_layout_are_cut_joined_and_summed_as_arrays_are(layout, data):
    x = np.random.default_rng(0).integers(0, 1 << 16, layout.shape, np.uint16)
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    picks = data.draw(st.lists(st.integers(0, x.shape[axis] - 1), min_size=x.shape[axis], max_size=x.shape[axis]))
    halves = np.moveaxis(np.moveaxis(x, axis, -1).copy().view(np.uint8), -1, axis)
    total = x.sum(axis, np.uint16, keepdims=True)
    expected = [x.take(picks, axis), np.concatenate([x, ~x], axis), halves, x, total, total.squeeze(axis).reshape(-1)]
    got = [np.zeros(each.shape, each.dtype) for each in expected]

    def body(source, *places):
        tile = tl.load(source, layout)
        split, lacking = tl.reinterpret(tile, tl.u8, axis), Layout.of(()) if x.ndim == 1 else None
        lacking = lacking or Layout.vectors(total.squeeze(axis).shape, 1)
        results = [tl.take(tile, axis, picks), tl.concatenate([tile, ~tile], axis), split]
        results += [tl.reinterpret(split, tl.u16, axis), tl.sum(tile, axis)]
        results += [tl.sum(tile, axis, lacking).relabel(Layout.vectors((total.size,), 1))]
        for place, result in zip(places, results, strict=True):
            tl.store(place, result)

    run_kernel(body, x, *got)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout.of((4,), element=[(2, 0, 1), (2, 0, 1)]), "exactly once"),
        (lambda: Layout.of((2,), element=[(2, 0, 1), (2, 1, 1)]), "an axis below 1"),
        (lambda: Layout.of((0,)), "must be positive"),
        (lambda: Layout.vectors((6,), 4), "whole number"),
        (lambda: Layout.vectors((4,), 4, 1), "no axis 1"),
        (lambda: Layout.vectors((4.0,), 4), "must be ints"),
        (lambda: Layout.vectors((1 << 40, 8), 8), "too large"),
    ],
)
def test_bad_layouts_are_refused(make, message):
    with pytest.raises(TileryError, match=message):
        make()


def values_of(format):
    dtype = getattr(ml_dtypes, format.dtype, format.dtype)
    with np.errstate(all="ignore"):
        return np.arange(1 << format.bits, dtype=f"u{format.bytes}").view(dtype).astype(np.float64)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("format", [each for each in formats.BY_DTYPE.values() if each.is_float])
def test_format_records_agree_with_ml_dtypes(format):
    info = ml_dtypes.finfo(np.dtype(format.dtype))
    assert (format.bits, format.max, format.quantum) == (info.bits, float(info.max), float(info.smallest_subnormal))


@pytest.mark.parametrize("format", NARROW)
def test_every_code_has_its_value(format):
    values = values_of(format)
    assert_same(np.array(format.values(), float), values)
    finite = values[np.isfinite(values)]
    assert (format.min, format.max, format.quantum) == (finite.min(), finite.max(), finite[finite > 0].min())
    if format in CODED:  # with any bits above the code
        decoded = elementwise(lambda x: codes.decode(x, format, tl.f32), np.float32, np.arange(256, dtype=np.uint8))
        assert_same(decoded, np.resize(values, 256))


def test_a_format_holds_another_just_if_it_has_all_its_values():
    some = (*NARROW, tl.f16, tl.bf16, tl.i16, tl.u16)
    sets = {each: {x if x == x else "NaN" for x in values_of(each).tolist()} for each in some}
    for wide, narrow in product(sets, repeat=2):
        assert wide.holds(narrow) == (sets[narrow] <= sets[wide]), (wide, narrow)
        assert all(map(formats.promote(wide, narrow).holds, (wide, narrow)))


@pytest.mark.parametrize("format", [each for each in CODED if each is not formats.e8m0])
def test_encoding_rounds_to_nearest_even_and_saturates(format):
    values = np.unique(values_of(format)[np.isfinite(values_of(format))]).astype(np.float32)
    ties, rng = (values[1:] + values[:-1]) / 2, np.random.default_rng(0)
    anywhere = rng.choice(values, len(seeds(2000))) * rng.uniform(0.4, 2.5, len(seeds(2000)))
    x = np.concatenate(
        [values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), anywhere, [np.inf, -0.0]]
    )
    x = x.astype(np.float32)
    inside = np.clip(x, format.min, format.max)
    expected = (inside if format.is_float else np.rint(inside)).astype(numpy_dtype(format)).view(np.uint8)
    np.testing.assert_array_equal(elementwise(lambda x: codes.encode(x, format), np.int32, x), expected)


@pytest.mark.parametrize("source", [tl.i64, tl.u64, tl.i32, tl.u32])
@pytest.mark.parametrize("format", [tl.bf16, tl.f32])
def test_an_integer_beside_a_tie_rounds_once(source, format):
    ties = [(1 << top) + (odd << top - format.mantissa - 1) for top in range(25, 64) for odd in (1, 3)]
    near = [sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    x = np.array([each for each in near if source.min <= each <= source.max] + [source.min, source.max], source.dtype)
    got = elementwise(lambda x: x.to(format), numpy_dtype(format), x)
    np.testing.assert_array_equal(got.astype(float), rounded(x, format))
