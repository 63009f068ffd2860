"""Results of `tilery.matmul` against a float64 reference."""

import copy
import mmap
import pickle

import numpy as np
import pytest
from helpers import ACTIVATIONS, BYTES, FLOATS, assert_product, at_page_edge, bfloat16, random, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import tilery
from tilery.catalog import TARGETS
from tilery.runtime.host import can_run, standing_in_for

PAIRS = [(each, each) for each in FLOATS] + [(a, b) for a in BYTES for b in BYTES]
MIXED = [(np.float32, bfloat16), (np.float32, np.float16), (bfloat16, np.float16), (np.float16, np.float64)]
MIXED += [(np.float64, np.float32), (bfloat16, np.float32), (np.float32, np.int8), (np.uint8, bfloat16)]
STORAGES = ["rows", "columns", "strided", "reversed", "misaligned", "padded"]
sizes = st.one_of(st.integers(0, 9), st.integers(1, 70), st.sampled_from([127, 129, 257, 530, 1100]))


def stored(array, how):
    """The same values, laid out in another way."""
    if how == "packed":
        return tilery.pack(array)
    if how == "columns":
        return np.ascontiguousarray(array.mT).mT
    if how == "strided":
        return np.repeat(np.repeat(array, 2, -1), 3, -2)[..., ::3, ::2]
    if how == "reversed":
        return array[..., ::-1, ::-1].copy()[..., ::-1, ::-1]
    if how == "rows":
        return array.copy()
    # Each row is followed by a stray byte, or by a whole element, of all ones: a NaN in any float.
    extra = 1 if how == "misaligned" else array.itemsize
    raw = np.full((*array.shape[:-1], array.shape[-1] * array.itemsize + extra), 0xFF, np.uint8)
    view = raw[..., extra:].view(array.dtype) if array.size else array.copy()
    view[...] = array
    return view


@settings(max_examples=150)
@given(
    sizes,
    sizes,
    sizes,
    st.sampled_from(PAIRS + MIXED),
    st.sampled_from(STORAGES),
    st.sampled_from([*STORAGES, "packed", "packed", "packed"]),
    st.integers(1, 5),
)
def test_any_shape_strides_types_and_threads(m, n, k, types, a_storage, b_storage, threads):
    tilery.set_num_threads(threads)
    a, b = random((m, k), types[0]), random((k, n), types[1], 1)
    assert_product(tilery.matmul(stored(a, a_storage), stored(b, b_storage)), a, b)


@settings(max_examples=60)
@given(
    sizes,
    sizes,
    sizes,
    st.sampled_from(PAIRS[:5]),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from(["columns", "rows", "all", "one", None]),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from(STORAGES),
    st.sampled_from(["rows", "columns", "packed"]),
)
def test_any_epilogue_into_any_out(m, n, k, types, activation, bias_kind, out_type, out_storage, b_storage):
    a, b = random((m, k), types[0]), random((k, n), types[1], 1)
    shape = {"columns": (n,), "rows": (m, 1), "all": (m, n), "one": (), None: None}[bias_kind]
    bias = None if shape is None else random(shape, types[0], 2)
    out = stored(np.full((m, n), np.nan, out_type), out_storage)
    result = tilery.matmul(a, stored(b, b_storage), bias=bias, activation=activation, out=out, out_dtype=out_type)
    assert result is out
    assert_product(out, a, b, bias, activation)


@settings(max_examples=120)
@given(mutually_broadcastable_shapes(signature="(m?,k),(k,n?)->(m?,n?)", max_dims=4, min_side=0, max_side=5), st.data())
def test_batches_and_vectors_follow_numpy(shapes, data):
    a, b = (random(shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    bias = random(shapes.result_shape[data.draw(st.integers(0, len(shapes.result_shape))) :], seed=2)
    right = tilery.pack(b) if b.ndim > 1 and data.draw(st.booleans()) else b
    result = tilery.matmul(a, right, bias=bias)
    assert type(result) is type(a @ b)
    assert_product(result, a, b, bias)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("storage", ["rows", "packed"])
def test_batches_of_larger_matrices(threads, storage):
    tilery.set_num_threads(threads)
    a, b = random((3, 1, 50, 600)), random((2, 600, 70), seed=1)
    assert_product(tilery.matmul(a, stored(b, storage)), a, b)
    assert_product(tilery.matmul(a[:, :, ::2], stored(b[0], storage)), a[:, :, ::2], b[0])


@pytest.mark.parametrize(("m", "n", "k"), [(2200, 40, 520), (20, 70_000, 30), (1100, 1200, 1030), (3, 5, 300_000)])
@pytest.mark.parametrize("storage", ["rows", "columns", "packed"])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_sizes_beyond_one_task(m, n, k, storage, dtype):
    a, b = random((m, k), dtype), random((k, n), dtype, 1)
    assert_product(tilery.matmul(a, stored(b, storage)), a, b)


@settings(max_examples=25)
@given(
    sizes, sizes, sizes, st.integers(1, 6), st.sampled_from([None, 16, 32]), st.integers(1, 200), st.integers(1, 200)
)
def test_any_schedule(m, n, k, rows, columns, block, block_k):
    a, b = random((m, k)), random((k, n), seed=1)
    schedule = tilery.Schedule(rows, columns if rows < 3 and k < 8 else None, block, block, block_k)
    assert_product(tilery.matmul(a, b, schedule=schedule), a, b)


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if can_run(target)][:1])
def test_an_older_cpu_by_environment(name):
    code = """
        from tilery.runtime.host import host_target
        print(host_target().name, tilery.matmul(np.full((9, 70), -128, "i1"), np.full((70, 33), -128, "i1")).min())
    """
    assert run_python(code, TILERY_TARGET=name.upper()) == f"{name} {70 * 128 * 128}"


def test_weights_packed_for_another_cpu_still_multiply():
    a, b = random((9, 100), bfloat16), random((100, 90), bfloat16, 1)
    with standing_in_for(next(target for target in TARGETS.values() if can_run(target))):
        packed = tilery.pack(b)
    assert_product(tilery.matmul(a, packed), a, b)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (np.float16, np.float16, np.float16),
        (bfloat16, np.float16, np.float32),
        (np.float32, bfloat16, np.float32),
        (bfloat16, np.float32, np.float32),
        (np.float32, np.float64, np.float64),
        (bfloat16, np.int8, bfloat16),
        (np.uint8, np.uint8, np.int32),
    ],
)
def test_result_type(a, b, result):
    assert tilery.matmul(np.ones((0, 2), a), np.ones((2, 3), b)).dtype == result


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", bfloat16, np.dtype(bfloat16)])
def test_out_dtype_spellings(spelling):
    a, b = random((5, 40)), random((40, 30))
    result = tilery.matmul(a, b, out_dtype=spelling)
    assert result.dtype == bfloat16
    assert_product(result, a, b)


def test_integer_bias_and_relu_are_exact():
    a, b, bias = random((20, 3000), np.uint8), random((3000, 21), np.int8), random((21,), np.int32) * 100_001
    assert_product(tilery.matmul(a, b, bias=bias, activation="relu"), a, b, bias, "relu")


@pytest.mark.parametrize("bias", [3, -100_001, 0.5, 0.1])
def test_a_python_number_as_bias(bias):
    a, b = random((5, 40), np.int8), random((40, 30), np.int8)
    out_dtype = None if isinstance(bias, int) else "f64"
    np.testing.assert_array_equal(tilery.matmul(a, b, bias=bias, out_dtype=out_dtype), a.astype(int) @ b + bias)


def test_a_function_as_activation_is_traced_anew_each_call():
    a, b, scale = random((7, 20)), random((20, 30)), [2.0]

    def scaled(x):
        return x * scale[0]

    assert_product(tilery.matmul(a, b, activation=scaled), a * 2, b)
    scale[0] = 4.0
    assert_product(tilery.matmul(a, b, activation=scaled), a * 4, b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_over_their_whole_range(name, dtype):
    x = np.concatenate([np.linspace(-12, 12, 4001), [-1e30, -800, -90, 90, 800, 1e30]]).astype(dtype)
    one = np.ones((1, 1), dtype)
    got = tilery.matmul(one, x[None], activation=name)[0]
    error = np.abs(got - ACTIVATIONS[name](x.astype(np.float64)))
    assert (error <= 4 * np.finfo(dtype).eps * np.abs(x)).all()
    special = tilery.matmul(one, np.array([[np.nan, np.inf, -np.inf]], dtype), activation=name)[0]
    np.testing.assert_array_equal(special, [np.nan, np.inf, 0])


def test_gelu_keeps_its_digits_in_the_lower_tail():
    x = np.linspace(-10, -3, 100, dtype=np.float32)
    got = tilery.matmul(np.ones((1, 1), np.float32), x[None], activation="gelu")[0]
    np.testing.assert_allclose(got, ACTIVATIONS["gelu"](x.astype(np.float64)), rtol=2e-5)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "int8"])
def test_precision_permits_no_more_than_its_rounding(precision):
    a, b = random((100, 200)), random((200, 90), seed=1)
    for right in (b, tilery.pack(b)):
        assert (np.abs(tilery.matmul(a, right, precision=precision) - a @ b) <= 2**-7 * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize("which", ["a", "b", "bias", "shifted"])
def test_out_may_overlap_an_input(which):
    whole = random((601, 600))
    a, b, bias = whole[:600], random((600, 600), seed=1), random((600, 600), seed=2)
    before = a.copy(), b.copy(), bias.copy()
    out = {"a": a, "b": b, "bias": bias, "shifted": whole[1:]}[which]
    assert_product(tilery.matmul(a, b, bias=bias, out=out), *before)


@pytest.mark.parametrize("dtype", [*FLOATS, *BYTES])
@pytest.mark.parametrize("shape", [(0, 9), (9, 0), (1, 1), (700, 3), (2, 1, 33, 70), (1100, 300)])
def test_packing_loses_nothing(shape, dtype):
    b = np.random.default_rng(0).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    packed = tilery.pack(stored(b, "columns"))
    for each in (packed, tilery.pack(b), pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
        assert (each.shape, each.dtype) == (b.shape, b.dtype)
        assert each.unpack().tobytes() == b.tobytes()


class TestPitfalls:
    @pytest.mark.parametrize("m", [1, 9])
    @pytest.mark.parametrize("storage", ["rows", "columns", "packed"])
    @pytest.mark.parametrize(("a", "b"), [(np.uint8(255), np.int8(127)), (np.int8(-128), np.int8(-128))])
    def test_no_16_bit_saturation(self, a, b, storage, m):
        for k in (2, 256):
            result = tilery.matmul(np.full((m, k), a), stored(np.full((k, 20), b), storage))
            assert (result == k * int(a) * int(b)).all()

    @pytest.mark.parametrize("storage", ["rows", "columns", "packed"])
    def test_a_tail_of_k_does_not_read_its_neighbour(self, storage):
        a = np.ones((32, 33), bfloat16)
        a[1] = np.nan
        assert (tilery.matmul(a, stored(np.ones((33, 20), bfloat16), storage))[0] == 33).all()

    def test_old_output_is_not_read(self):
        ones = np.ones((3, 3), np.float32)
        assert (tilery.matmul(ones, ones, out=np.full((3, 3), np.nan, np.float32)) == 3).all()

    def test_f32_is_not_rounded_by_default(self):
        assert (tilery.matmul(np.full((300, 1), 2049, np.float32), np.ones((1, 300), np.float32)) == 2049).all()

    def test_offsets_beyond_32_bits(self):
        memory = mmap.mmap(-1, 2**32 + 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
        a = np.ndarray((3, 32), np.int8, memory, strides=(2**31, 1))
        a[:] = [[1], [2], [3]]
        assert tilery.matmul(a, np.ones((32, 9), np.int8))[:, 0].tolist() == [32, 64, 96]
        assert (tilery.matmul(np.ones((9, 3), np.int8), a) == 6).all()
        assert (tilery.matmul(np.ones((9, 3), np.int8), tilery.pack(a)) == 6).all()

    def test_no_alignment_is_assumed(self):
        assert (tilery.matmul(np.ones((64, 72), np.float16)[:, 1:65], np.ones((64, 64), np.float16)) == 64).all()
        assert (tilery.matmul(np.ones((16, 16), np.float16), np.ones((16, 17), np.float16)) == 16).all()

    def test_a_batch_of_65537(self):
        a = np.arange(65537, dtype=np.float32).reshape(-1, 1, 1)
        np.testing.assert_array_equal(tilery.matmul(a, a), a * a)

    @pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8])
    @pytest.mark.parametrize("order", ["C", "F"])
    @pytest.mark.parametrize("end", [True, False])
    def test_nothing_is_touched_beyond_an_operand(self, dtype, order, end):
        for m, n, k in [(1, 67, 131), (5, 19, 64), (13, 33, 35), (31, 3, 77), (12, 64, 64)]:
            a, b = (at_page_edge(np.asarray(random(shape, dtype), order=order), end) for shape in ((m, k), (k, n)))
            bias, out = at_page_edge(random((n,), dtype), end), at_page_edge(tilery.matmul(a, b), end)
            for right in (b, tilery.pack(b)):
                assert_product(tilery.matmul(a, right, bias=bias, out=out), a, b, bias)
