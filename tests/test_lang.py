"""Layouts, the IR and the tile language."""

import operator
from pathlib import Path

import numpy as np
import pytest
from helpers import bfloat16, elementwise, random, run_kernel, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

from tilery import TileryError, catalog, formats
from tilery import lang as tl
from tilery.codegen import to_assembly, to_llvm
from tilery.codegen.emitter import EMITTERS
from tilery.ir import format_function, rules
from tilery.layout import Layout

HASWELL = catalog.named_target("haswell")


def traced(body, target=HASWELL):
    return tl.trace(body, target, {"p": tl.pointer, "n": tl.i64}, "test")


@st.composite
def layouts(draw, shape):
    digits = [(2, axis, 2**bit) for axis, extent in enumerate(shape) for bit in range(extent.bit_length() - 1)]
    digits = draw(st.permutations(digits))
    cut = draw(st.integers(0, 3))
    return Layout.of(shape, element=digits[:cut], register=digits[cut:])


@settings(max_examples=30)
@given(layouts((4, 8)), layouts((4, 8)), st.sampled_from([np.float32, np.int8, np.float16]), st.integers(0, 9))
def test_any_layout_loads_converts_and_stores(first, second, dtype, columns):
    source, out = np.asfortranarray(random((3, columns), dtype)), np.full((5, 9), 7, dtype)
    run_kernel(lambda x, y: tl.store(y[:4, :7], tl.load(x, first, True).relayout(second), True), source, out)
    expected = np.full((5, 9), 7, dtype)
    expected[:4, :7] = 0
    expected[:3, : min(columns, 7)] = source[:, :7]
    np.testing.assert_array_equal(out, expected)


def test_a_transpose_takes_n_log_n_shuffles():
    def body(p, n):
        view, layout = tl.View(p, tl.f32, (8, 8), (n, 4)), Layout.vectors((8, 8), 8)
        tl.store(view, tl.load(view, layout).T)

    assert sum(op.name == "shuffle" for op in traced(body).body.walk()) == 24


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int64])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor"])
def test_integer_operations_match_numpy_folded_or_not(name, dtype):
    function, x, y = getattr(operator, name), random((50,), dtype), random((50,), dtype, 1) | 1
    np.testing.assert_array_equal(elementwise(function, dtype, x, y), function(x, y))
    for constant in (1, 8, 7):
        np.testing.assert_array_equal(
            elementwise(lambda x, c=constant: function(x, c), dtype, x), function(x, constant)
        )
        folded = elementwise(lambda t, c=constant: function(tl.full(t.layout, int(x[0]), t.format), c), dtype, x)
        assert folded[0] == function(x, constant)[0]


@pytest.mark.parametrize("narrow", [bfloat16, np.float16])
def test_every_16_bit_code_widens_and_every_tie_rounds_to_even(narrow):
    codes = np.arange(65536, dtype=np.uint16).view(narrow)
    wide = elementwise(lambda x: x.to(tl.f32), np.float32, codes)
    np.testing.assert_array_equal(wide, codes.astype(np.float32))
    with np.errstate(all="ignore"):
        ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
        near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), wide])
        expected = near.astype(narrow)
    got = elementwise(lambda x: x.to(formats.element(narrow)), narrow, near)
    np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


def test_f64_rounds_to_16_bits_once():
    x = np.array([1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40, 1e300, -1e-300])
    assert elementwise(lambda x: x.to(tl.bf16), bfloat16, x).tolist() == [1 + 2**-7, 1 + 2**-7, np.inf, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp(dtype):
    reach = np.log(np.finfo(dtype).max)
    x = np.concatenate([np.linspace(-1.3 * reach, 1.1 * reach, 9999), [np.nan, np.inf, -np.inf]]).astype(dtype)
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(np.float64)).astype(dtype)
    info = np.finfo(dtype)
    np.testing.assert_allclose(elementwise(tl.exp, dtype, x), expected, 2 * info.eps, info.smallest_subnormal)


def test_variables_pass_through_nested_loops_and_branches():
    def collatz_steps(out):
        total = tl.Variable(0)
        for start in tl.range(1, 30):
            x = tl.Variable(start)
            for _ in tl.while_(lambda x=x: x.value != 1):
                odd = x.value % 2 == 1
                with tl.when(odd):
                    x.value = 3 * x.value + 1
                with tl.when(~odd):
                    x.value //= 2
                total.value += 1
        tl.poke(out.pointer, total.value)

    def steps(x):
        return 0 if x == 1 else 1 + steps(3 * x + 1 if x % 2 else x // 2)

    out = np.zeros(1, np.int64)
    run_kernel(collatz_steps, out)
    assert out[0] == sum(map(steps, range(1, 30)))


def test_the_printer_shows_folded_and_shared_operations():
    def body(p, n):
        with tl.when(tl.scalar(2) > 3):
            tl.poke(p, 1)
        for i in tl.range(n):
            tl.poke(p + (i * 8 + 0), i * 8 + (tl.scalar(2) + 3))

    assert format_function(traced(body)).splitlines() == [
        "kernel test(%p: ptr, %n: i64) on haswell {",
        "  for 0, %n, 1 (%2: i64) {",
        "    %3: i64 = mul %2, 8",
        "    %4: ptr = offset %p, %3",
        "    %5: i64 = add %3, 5",
        "    store %5, %4",
        "  }",
        "}",
    ]


def test_every_operation_has_a_rule_and_an_emitter():
    assert set(EMITTERS) == set(rules.RULES) | set(rules.CONTROL)


def _escapes(p, n):
    for i in tl.range(n):
        last = i + 1
    tl.poke(p, last)


def _breaks(p, n):
    for _ in tl.range(n):
        break


def _foreign_instruction(p, n):
    instruction = next(each for each in catalog.instructions(catalog.named_target("znver5")) if each.c.width == 16)
    a, b = (tl.full(each.layout, 0, each.format) for each in (instruction.a, instruction.b))
    tl.mma(a, b, tl.accumulator(instruction, 1, 16), instruction)


def _straddles(p, n):
    view = tl.View(p, tl.f32, (64,), (8,), (tl.Blocking(8, 4),))
    tl.load(view[n:], Layout.vectors((4,), 4))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_escapes, "carry it out in a Variable"),
        (_breaks, "break or return"),
        (_foreign_instruction, "haswell"),
        (_straddles, "straddle"),
        (lambda p, n: n + tl.scalar(1.0), "operands of one type"),
        (lambda p, n: n + 0.5, "cannot be a constant of type i64"),
        (lambda p, n: n.to(tl.u8) < 300, "u8 holds 0 to 255, not 300"),
        (lambda p, n: n.to(tl.u32) > -1, "not -1"),
        (lambda p, n: tl.minimum(n.to(tl.i8), 200), "not 200"),
        (lambda p, n: n.to(tl.i32) + 2**32, "widen the tile"),
        (lambda p, n: n << 64, "shifts by 0 to 63 bits"),
        (lambda p, n: tl.scalar(-0.0, tl.f16), "make it in f32"),
        (lambda p, n: tl.scratch(-128), "a number of bytes"),
        (lambda p, n: tl.load(tl.View(p, tl.f32, (4,), (4,)), Layout((4,))), "exactly once"),
        (lambda p, n: n / 2, "integers take //"),
        (lambda p, n: tl.scratch(1 << 30), "bytes of scratch memory"),
        (lambda p, n: [*tl.range(0, n, 0)], "step must be positive"),
        (lambda p, n: n, "a kernel returns nothing"),
        (lambda p, n: tl.store(tl.View(p, tl.f16, (1,), (2,)), tl.full(Layout((1,)), 1, tl.f32)), "convert it"),
    ],
)
def test_mistakes_never_reach_llvm(body, message):
    with pytest.raises(TileryError, match=message):
        to_llvm(traced(body))


def _looks_up_eight_bytes(p, n):
    view = tl.View(p, tl.u8, (8,), (1,))
    tl.store(view, tl.lookup(tl.load(view, Layout.vectors((8,), 8)), [at * at for at in range(16)]))


def _carries_a_null(p, n):
    place = tl.Variable(p)
    for _ in tl.range(1, tl.atomic("load", p), 3):
        place.value = tl.scalar(0, tl.pointer) + tl.lane_id() * 256
    tl.poke(p, tl.peek(place.value))


def _loads_part_of_an_aligned_vector(p, n):
    view = tl.View(p, tl.i16, (4,), (2,), alignment=16)
    tl.store(view, tl.load(view[:1], Layout.vectors((4,), 4), masked=True))


ABORTED = {_looks_up_eight_bytes: "cortex-a72", _carries_a_null: "sm_120", _loads_part_of_an_aligned_vector: "sm_89"}


def test_what_llvm_aborts_on_is_written_another_way():
    code = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_lang import ABORTED, catalog, to_llvm, traced
        for body, name in ABORTED.items():
            target = catalog.named_target(name)
            print("ret" in tilery.codegen.to_assembly(to_llvm(traced(body, target)), target))
    """
    assert run_python(code).split() == ["True"] * 3


def test_a_long_table_is_read_from_memory_on_amd():
    def body(p, n):
        view = tl.View(p + tl.lane_id(), tl.u8, (1,), (1,))
        tl.store(view, tl.lookup(tl.load(view, Layout((1,))), range(255, -1, -1)))

    target = catalog.named_target("gfx1201")
    assert to_assembly(to_llvm(traced(body, target)), target).count("global_load") == 2


def test_cpu_operations_are_refused_on_a_gpu():
    with pytest.raises(TileryError, match="only on CPUs"):
        to_llvm(traced(lambda p, n: tl.prefetch(p), catalog.named_target("gfx942")))
