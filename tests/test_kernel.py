"""`@tilery.kernel`: the language's guarded tensors and reductions, launches, and what is refused."""

import math

import numpy as np
import pytest
from helpers import at_page_edge, bfloat16, example, random

import tilery
from tilery import TileryError
from tilery import lang as tl
from tilery.api import amx
from tilery.api.user import places
from tilery.catalog import named_target
from tilery.runtime import threads
from tilery.runtime.host import standing_in_for

on_each_chip = pytest.mark.parametrize("chip", [None, "neoverse-v2", "gfx942", "gfx1100", "sm_90"])


@tilery.kernel("m n -> m n")
def mapped(x, out, *, function):
    (rows,) = tl.grid((x.shape[0], 4))
    tl.apply(function, out[rows], x[rows])


@tilery.kernel("m n -> m n")
def scaled(x, out, factor=1.0, shift=0):
    tl.apply(lambda tile: tile * factor + shift.to(x.format), out, x)


@on_each_chip
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_cross_lanes_and_broadcast_back(chip, axis):
    @tilery.kernel("M N -> M N, M N, M N")
    def centre(x, sums, largest, smallest):
        tile = tl.load(x, tilery.engine(tl.bf16).layout(*x.shape) if chip else tl.spread(*x.shape))
        for out, reduce in ((sums, tl.sum), (largest, tl.max), (smallest, tl.min)):
            tl.store(out, tile - reduce(tile, axis))

    x = np.random.default_rng(axis).integers(-99, 99, (32, 32) if chip else (3, 24)).astype(np.float32)
    for got, reduce in zip(centre(x, emulate=chip), (np.sum, np.max, np.min), strict=True):
        np.testing.assert_array_equal(got, x - reduce(x, axis, keepdims=True))


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100", "sm_90"])
def test_a_product_becomes_the_next_ones_operand(chip):
    @tilery.kernel("w N N -> w N N", waves=2)
    def cube(x, out):
        instruction = tilery.engine(x.format).instruction
        left, right = (each.layout.tiled((32, 32)) for each in (instruction.a, instruction.b))
        for index in tl.range(tl.wave_id(), x.shape[0], 2):
            a, b = (tl.load(x[index], layout).to(instruction.a.format) for layout in (left, right))
            square = tl.mma(a, b, tl.accumulator(instruction, 32, 32), instruction)
            a = tl.relayout(square.to(a.format), left)
            tl.store(out[index], tl.mma(a, b, tl.accumulator(instruction, 32, 32), instruction))

    x = np.random.default_rng(0).integers(-2, 3, (3, 32, 32)).astype(np.float16)
    got = cube(x, np.empty(x.shape, np.float32), emulate=chip)
    np.testing.assert_allclose(got, np.linalg.matrix_power(x.astype(float), 3), atol=1e-3)


@on_each_chip
@pytest.mark.parametrize("transposed", [False, True])
def test_whatever_lies_outside_a_tensor_reads_as_zero(chip, transposed):
    @tilery.kernel("b m n -> M N")
    def window(x, out, batch, row, column):
        part = x[batch, tl.span(row, 8), tl.span(0, 8) * 2 + column if transposed else tl.span(column, 8)]
        tl.store(out, tl.load(part, tl.spread(8, 8)))

    x, out = at_page_edge(random((2, 9, 11))), np.empty((8, 8), np.float32)
    padded = np.pad(x, 30)
    for batch, row, column in ((1, 1, 2), (1, 4, 7), (0, -3, -5), (2, 0, 0), (-1, 0, 0), (1, 9, 0), (0, 0, -20)):
        expected = padded[batch + 30, row + 30 :, column + 30 :: 1 + transposed][:8, :8]
        np.testing.assert_array_equal(window(x, out, batch, row, column, emulate=chip), expected)
    for far in (2**61, -(2**61)):
        assert not window(x, out, 0, far, far, emulate=chip).any()


@pytest.mark.parametrize("chip", [None, "gfx942"])
def test_no_start_is_far_enough_to_wrap_past_the_guards(chip):
    @tilery.kernel("m n, t -> t M N")
    def windows(x, starts, out):
        (at,) = tl.grid(starts.shape[0])
        start = tl.load(starts[at])
        parts = x[:, tl.span(start, 32)], x[tl.span(start, 4)], x[:, 9:][:, start:], x[:, 0:0][:, tl.span(start, 32)]
        parts += (x[:, tl.span(start, 32)][:, tl.span(-start, 32)],)
        tl.store(out[at], sum(tl.load(part, tl.spread(4, 32)) for part in parts))

    starts = np.array([2**63 - 1, 2**63 - 2, 2**63 - 9, -(2**63), 1 - 2**63, 2**62, -(2**62)])
    for end in (False, True):
        x = at_page_edge(np.ones((2, 3), np.float32), end)
        assert not windows(x, starts, np.ones((7, 4, 32), np.float32), emulate=chip).any()


def test_constants_that_only_compare_equal_are_kept_apart():
    kernel = tilery.kernel("n -> n")(lambda x, out, *, by: tl.store(out[0], 1 / (tl.load(x[0]) * by[0])))
    assert [kernel(np.ones(1), by=(zero,))[0] for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_a_loops_bounds_may_be_any_integers():
    @tilery.kernel("n -> m")
    def mark(bounds, out):
        for at in tl.range(tl.load(bounds[0]), tl.load(bounds[1])):
            tl.store(out[at], at.to("f32"))

    assert mark(np.array([1, 3], np.uint8), np.zeros(4, np.float32)).tolist() == [0, 1, 2, 0]


def test_returning_from_a_branch_is_refused():
    def early(x, out):
        with tl.when(tl.program_id() >= x.shape[0]):
            return
        tl.store(out[0], tl.load(x[0]))

    with pytest.raises(TileryError, match=r"opposite condition\n.*: return"):
        tilery.kernel("n -> n")(early)(np.ones(1))


def test_indices_that_come_from_memory_are_guarded_too():
    @tilery.kernel("t, v d -> t d")
    def embed(tokens, table, out):
        at, columns = tl.grid(tokens.shape[0], (table.shape[1], 16))
        row = tl.span(tl.load(tokens[at]), 1)
        tl.copy(out[tl.span(at, 1), columns], table[row, columns])

    table, tokens = at_page_edge(random((5, 21))), np.array([4, 0, 5, -1, 2**31 - 1], np.int32)
    got = embed(tokens, table, np.ones((5, 21), np.float32))
    np.testing.assert_array_equal(got, [table[4], table[0], *np.zeros((3, 21))])


def test_stores_stop_at_the_edges():
    @tilery.kernel("-> m n")
    def number(out, start):
        part = out[tl.span(start, 4), 1:9]
        tl.store(part, tl.indices(tl.full(tl.spread(4, 8), 0, tl.i32), 0, start))

    for start, rows in ((-2, [0, 1]), (3, [3, 4])):
        frame, expected = np.full((2, 9, 9), -7, np.int32)
        expected[2:7, 1:7][rows, 1:] = np.array(rows)[:, None]
        number(frame[2:7, 1:7], start)
        np.testing.assert_array_equal(frame, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("function", "reference"), [(tl.exp2, np.exp2), (tl.log, np.log), (tl.tanh, np.tanh)])
def test_elementary_functions(dtype, function, reference):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    special = [0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, limits.smallest_subnormal, limits.max, limits.min]
    x = np.array([[*special, *rng.uniform(-2, 2, 900), *rng.uniform(-120, 120, 900), *10 ** rng.uniform(-37, 1, 900)]])
    x = x.astype(dtype)
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(mapped(x, function=function), expected, 6 * limits.eps)


def test_sizes_and_scalars_are_passed_at_run_time():
    traces = []

    @tilery.kernel("m N -> m N")
    def counted(x, out, factor: float, *, offset=0):
        traces.append((x.shape[1], offset))
        tl.apply(lambda tile: tile * factor + offset, out, x)

    for rows, columns, factor, offset in ((3, 5, 2, 0), (90, 5, -0.5, 0), (3, 6, 2, 0), (3, 6, 2, 1), (0, 6, 2, 1)):
        x = random((rows, columns))
        np.testing.assert_array_equal(counted(x, factor=factor, offset=offset), x * np.float32(factor) + offset)
    assert traces == [(5, 0), (6, 0), (6, 1)]
    np.testing.assert_array_equal(scaled(np.ones((1, 2)), None, 0.1, -3), [[0.1 - 3] * 2])


def test_the_cache_knows_a_kernel_by_what_it_computes():
    def adding(number):
        return tilery.kernel("m n -> m n")(lambda x, out: tl.apply(lambda tile: tile + number, out, x))

    assert [adding(number)(np.zeros((1, 1), np.float32)).item() for number in (1, 2)] == [1, 2]


def test_threads_share_a_launch():
    a, b = random((300, 200)), random((200, 300))
    results = []
    for count in (1, 3):
        tilery.set_num_threads(count)
        results.append(example("matmul").matmul(a, b))
    np.testing.assert_array_equal(*results)


def test_an_expert_names_the_instruction():
    def product(a, b, c, *, name):
        tl.store(c, tilery.engine(a.format, instruction=name).dot(a, b))

    kernel = tilery.kernel("M k, k N -> M N", sizes={"M": 16, "N": 16})(product)
    name = "v_mfma_f32_16x16x16_f16"
    assert kernel.compile("gfx942", {"a": "f16", "c": "f32"}, name=name).report.instruction == name
    with pytest.raises(TileryError, match=r"these can: .*v_wmma"):
        kernel.compile("gfx1100", name=name)


def test_the_matmul_takes_a_users_activation_and_quotes_its_mistakes():
    a, b = random((9, 20), np.float16), random((20, 33), np.float16)
    sums = a.astype(float) @ b
    for chip in (None, "gfx942"):
        got = tilery.matmul(a, b, activation=lambda x: x * tl.tanh(tl.log(1 + tl.exp(x))), emulate=chip)
        np.testing.assert_allclose(got, sums * np.tanh(np.logaddexp(0, sums)), 2e-3, 1e-4)
    with pytest.raises(TileryError, match=r"tl's functions.*\n.*test_kernel.py:\d+: tilery.matmul"):
        tilery.matmul(a, b, activation=lambda x: math.exp(x))


def test_a_kernel_falls_back_to_vectors_if_amx_is_refused(monkeypatch):
    launched = []
    monkeypatch.setattr(amx, "_refusal", lambda _: "no AMX today")
    monkeypatch.setattr(places, "compiled", lambda name, trace, code, target: launched.append(code.function))
    monkeypatch.setattr(threads, "launcher", lambda *_: lambda *_: None)
    kernel, ones = tilery.kernel("m k, k n -> m n")(example("matmul").matmul.body), np.ones((8, 8), bfloat16)
    with standing_in_for(named_target("sapphirerapids")), pytest.warns(RuntimeWarning, match="no AMX today"):
        kernel(ones, ones)
    assert {op.detail.name for op in launched[0].body.walk() if op.name == "mma"} == {"vdpbf16ps"}


def test_a_report_says_when_there_is_no_matrix_instruction():
    assert "no matrix instruction" in str(scaled.compile("gfx942", "f32").report)


def _read_only(array):
    array.flags.writeable = False
    return array


X = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        ((X, X[:3].copy()), {}, "axis m of scaled is 4 in x, but 3 in out"),
        ((X[0],), {}, r"axes \(m n\), not the shape \(4,\)"),
        ((), {}, "needs a value for x"),
        ((X, None, 1, 2, 3), {}, "takes 4 arguments"),
        ((X,), {"facter": 2}, "Did you mean 'factor'"),
        ((X,), {"x": X}, "given x twice"),
        ((X,), {"factor": "2"}, "an int or a float"),
        ((X,), {"shift": 10**30}, r"below 2\^62"),
        ((None,), {}, "must be a NumPy array"),
        ((X.astype(object),), {}, "no number format"),
        ((X.astype(">f4"),), {}, "byte order"),
        ((tilery.pack(X),), {}, "plain array"),
        ((X, X), {}, "out overlaps x"),
        ((X, _read_only(X.copy())), {}, "out is read-only"),
        ((X, X.tolist()), {}, "out must be a NumPy array"),
        ((X, np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 4))), {}, "several elements in one place"),
        ((np.broadcast_to(X[0, 0], (1 << 30, 1 << 30)),), {}, "cannot be allocated"),
        ((X,), {"emulate": "gfx9"}, "unknown target"),
        ((X,), {"emulate": True}, "target's name"),
    ],
)
def test_bad_arguments_are_refused(arguments, named, message):
    with pytest.raises(TileryError, match=message):
        scaled(*arguments, **named)


def test_launches_that_would_never_end_are_refused():
    @tilery.kernel("-> n")
    def spin(out, programs, step):
        tl.grid(programs)
        for _ in tl.range(0, 10, step):
            tl.store(out[0], tl.scalar(1.0))

    with pytest.raises(TileryError, match="a step of 0"):
        spin(np.ones(1, np.float32), 1, 0)
    with pytest.raises(TileryError, match="programs; the most is"):
        spin(np.ones(1, np.float32), 1 << 40, 1)
    assert spin(np.zeros(1, np.float32), -5, 1) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, out: tl.copy(x, out), "x is an input"),
        (lambda x, out: tl.buffer(tl.f32, x.shape[0]), "name that axis in capitals"),
        (lambda x, out: [*range(x.shape[0])], "tl.range or tl.spans"),
        (lambda x, out: [*x], "x cannot be iterated"),
        (lambda x, out: 1 if tl.when(x.shape[0] > 1) else None, "not with if"),
        (lambda x, out: x[tl.grid((x.shape[0], 4)), :], "unpack it"),
        (lambda x, out: tl.store(out, tl.Variable(1.0)), "read its .value"),
        (lambda x, out: x + 1, "a tensor is memory"),
        (lambda x, out: x[0, 0, 0], "x has 2 axes here, but was given 3"),
        (lambda x, out: x[-1], "do not count from the end"),
        (lambda x, out: x[0.5], "an int or an integer scalar"),
        (lambda x, out: tl.load(x[:4, :4], tl.spread(8, 8)), "does not match a span of 4"),
        (lambda x, out: abs(tl.load(x[0, 0])), r"f16 is only stored and multiplied; use .to\(tl.f32\)"),
        (lambda x, out: tl.store(out[0, 0], tl.scalar(1.0)), "convert it"),
        (lambda x, out: tl.max(x, 0), "load it first"),
        (lambda x, out: tilery.engine(x.format).dot(x, x), "axis 0 of x has a run-time size"),
        (lambda x, out: tilery.engine(tl.i8).dot(x[:32], x[:, :32]), "would round x from f16"),
        (lambda x, out: tl.grid(tl.load(x[0, 0]).to(tl.i64)), "sizes and int arguments"),
        (lambda x, out: tl.grid(tl.where(tl.scalar(0.5) > 0, 2, 1)), "sizes and int arguments"),
        (lambda x, out: tl.spread(*x.shape), "name those axes in capitals"),
        (lambda x, out: (tl.grid(1), tl.grid(1)), "one grid"),
        (lambda x, out: tl.buffer(tl.f32, 1 << 30) and None, "bytes of scratch memory"),
        (lambda x, out: x, "returns nothing"),
        (lambda x, out: missing, "NameError"),  # noqa: F821
    ],
)
def test_a_mistake_is_reported_at_its_own_line(body, message):
    with pytest.raises(TileryError, match=message) as caught:
        tilery.kernel("m n -> m n")(body).compile("gfx942")
    assert f"{__file__}:{body.__code__.co_firstlineno}: (lambda x, out:" in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tilery.kernel(lambda x: None), "name the axes"),
        (lambda: tilery.kernel("m k")(lambda x: None), "inputs and outputs"),
        (lambda: tilery.kernel("m, 3 -> m")(lambda x, y, z: None), "inputs and outputs"),
        (lambda: tilery.kernel("m -> m")(lambda x: None), "has 2 arrays"),
        (lambda: tilery.kernel("m -> m")(lambda x, y, m: None), "both an axis and a parameter"),
        (lambda: tilery.kernel("m -> m")(lambda *x: None), r"\*args"),
        (lambda: tilery.kernel("m -> m", choices={"y": (1,)})(lambda x, y: None), "keyword-only"),
        (lambda: tilery.kernel("m -> n")(lambda x, y: None)(X[0]), "gives the size of n; pass y"),
        (lambda: tilery.kernel("M -> M")(lambda x, y: None).compile(), "one value of M"),
        (lambda: mapped(X, function=[]), "must be hashable"),
        (lambda: scaled.compile(m=0), "from 1 to"),
        (lambda: scaled.compile(types={"y": "f32"}), "unknown array"),
    ],
)
def test_bad_kernels_are_refused(make, message):
    with pytest.raises(TileryError, match=message):
        make()
