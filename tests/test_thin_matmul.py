"""Products that run without panels, whose tiles overlap where others would be masked."""

import numpy as np
import pytest
from helpers import assert_product, at_page_edge, bfloat16, keep_to_path, random, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

import tilery

TYPES = [(np.float32,) * 2] * 3 + [(np.float64,) * 2, (bfloat16,) * 2, (np.float32, np.float16)]
TYPES += [(np.int8, np.int8), (np.uint8, np.int8)]
sizes = st.one_of(st.integers(1, 9), st.integers(1, 70), st.sampled_from([129, 530]))
schedules = st.fixed_dictionaries(
    {}, optional={"rows": st.integers(1, 3), **dict.fromkeys(("block_m", "block_n", "block_k"), st.integers(1, 50))}
)


@settings(max_examples=len(seeds(80)))
@given(
    st.tuples(sizes, sizes, sizes),
    st.sampled_from(TYPES),
    st.tuples(*[st.sampled_from("CF")] * 3),
    st.sampled_from(["in place", "copied", "dot", "packed"]),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([None, None, "relu", "silu"]),
    schedules,
    st.integers(1, 4),
)
def test_every_way_stays_inside_its_operands(shape, types, orders, path, flags, activation, schedule, threads):
    (m, n, k), (transposed, at_end) = shape, flags
    tilery.set_num_threads(threads)
    out_type = np.float64 if np.float64 in types else np.float32
    arrays = random((m, k), types[0]), random((k, n), types[1], 1), np.full((m, n), np.nan, out_type)
    a, b, out = (at_page_edge(np.asarray(x, order=order), at_end) for x, order in zip(arrays, orders, strict=True))
    bias = at_page_edge(random((n,)), at_end) if activation else None
    right = b
    if path == "packed":
        right, path, schedule = tilery.pack(b), "copied", {**schedule, "block_k": None}
    with pytest.MonkeyPatch.context() as patch:
        keep_to_path(patch, path, transposed)
        tilery.matmul(a, right, bias=bias, activation=activation, out=out, out_dtype=out_type, schedule=schedule)
    assert_product(out, a, b, bias, activation)


@pytest.mark.parametrize("n", [1, 3, 7, 13, 37])
def test_the_gaps_between_rows_of_out_are_left_alone(n):
    a, b, whole = random((29, 20)), random((20, n), seed=1), np.full((29, n + 9), 7, np.float32)
    assert_product(tilery.matmul(a, b, out=whole[:, 4 : 4 + n]), a, b)
    assert (np.delete(whole, slice(4, 4 + n), 1) == 7).all()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("left", "right"), [((2001,), (2001,)), ((3, 700), (700,)), ((900, 2), (900, 1)), ((1,), (70,))]
)
def test_a_task_takes_a_run_of_small_batches(left, right, threads, plans):
    tilery.set_num_threads(threads)
    a, b, bias = random((*left, 4, 5)), random((*right, 5, 3), seed=1), random((*right, 1, 3), seed=2)
    assert_product(tilery.matmul(a, b, bias=bias), a, b, bias)
    assert plans[-1].geometry.task_batch > 1


@pytest.mark.parametrize(("m", "n", "k"), [(5001, 3, 300), (3, 5001, 300), (20, 19, 40_000), (700, 900, 2)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_bits_do_not_depend_on_threads(m, n, k, order):
    a, b, results = random((m, k)), np.asarray(random((k, n), seed=1), order=order), set()
    for threads in (1, 2, 7):
        tilery.set_num_threads(threads)
        results.add(tilery.matmul(a, b).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("target", ["haswell", "znver5", "neoverse-v2"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 1301, 150), (1301, 13, 40), (1301, 1, 3), (13, 13, 2100)])
def test_tasks_do_not_overlap_though_their_tiles_do(target, m, n, k):
    """The emulator would report two tasks that write one element."""
    a, b = random((m, k)), random((k, n), seed=1)
    assert_product(tilery.matmul(a, b, emulate=target), a, b)


@pytest.mark.parametrize(("m", "n", "k"), [(1000, 5, 50), (1000, 24, 50), (3, 1000, 1000)])
def test_a_reported_schedule_can_be_asked_for(m, n, k):
    usual = tilery.compile_matmul("haswell", m, n, k).schedule
    asked = {name: usual[name] for name in ("rows", "columns", "block_m", "block_n", "block_k")}
    assert tilery.compile_matmul("haswell", m, n, k, schedule=asked).schedule == usual


@pytest.mark.parametrize(
    ("left", "right", "dtype", "bias", "activation"),
    [
        ((1_500_011,), (1_500_011,), np.float32, None, None),
        ((3, 1_200_000), (1_200_000,), bfloat16, ((3,), bfloat16), "gelu"),
        ((20, 70_001), (70_001, 19), np.float32, ((19,), np.float64), "relu"),
        ((5, 262_144), (262_144, 7), np.float64, ((5, 1), np.int8), None),
        ((9, 600_003), (600_003, 4), np.int8, ((), np.int32), "relu"),
    ],
)
def test_threads_share_a_long_k(left, right, dtype, bias, activation, plans):
    tilery.set_num_threads(4)
    a, b, bias = random(left, dtype), random(right, dtype, 1), bias and random(*bias, 2)
    assert_product(np.asarray(tilery.matmul(a, b, bias=bias, activation=activation)), a, b, bias, activation)
    assert plans[0].threads == 4


def test_a_long_k_is_cut_alike_for_tensors_and_in_the_emulator():
    torch = pytest.importorskip("torch")
    a, b = random((5, 60_000)), random((60_000, 30), seed=1)
    a[0, 0], a[0, 30_000] = np.inf, -np.inf
    usual = tilery.matmul(a, b)
    assert np.isnan(usual[0]).any()
    np.testing.assert_array_equal(tilery.matmul(torch.from_numpy(a), torch.from_numpy(b)), usual)
    np.testing.assert_array_equal(tilery.matmul(a, b, emulate="host"), usual)
