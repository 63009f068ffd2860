"""Every record's model on inputs whose sums are exact, and the rules that only special inputs show."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hard_inputs import KINDS, hard_operands
from simulators import simulated

import tilery
from tilery import TileryError, catalog, numerics
from tilery import lang as tl
from tilery.catalog.models import model
from tilery.catalog.operands import b1, ue4m3
from tilery.formats import e4m3, f32, tf32
from tilery.numerics import launch
from tilery.runtime import host, jit, threads
from tilery.runtime.arrays import numpy_dtype

TARGETS = [*catalog.TARGETS.values(), *map(catalog.named_target, ("gfx1100:wave64", "gfx1200:wave64"))]


def _dtype(format):
    return np.dtype(bool) if format is b1 else numpy_dtype({tf32: f32, ue4m3: e4m3}.get(format, format))


def _kinds():
    """One record for each way in which models, shapes and operands combine, with the formats taken in turn."""
    groups = {}
    for target in TARGETS:
        for record in catalog.instructions(target):
            job = launch.job_for(record, target)
            step = job.step._replace(a=record.a.format.bytes, b=None)
            groups.setdefault(job._replace(step=step, k=0, columns=0), []).append((record, target))
    return [members[at * 7 % len(members)] for at, members in enumerate(groups.values())]


def _small_operands(record, rng, batch=2):
    """Values that no model rounds: the sums are small integers or halves."""

    def draw(name, choices):
        shape = (batch, *numerics.operand_shape(record, name))
        if record.inputs[name].format.kind == "unsigned":
            choices = [each for each in choices if 0 <= each <= record.inputs[name].format.max]
        return rng.choice(choices, shape).astype(np.float64)

    values = {name: draw(name, [-1, 0, 1, 2]) for name in "abc"}
    values |= {name: draw(name, [0.5, 1, 2]) for name in ("scale_a", "scale_b") if record.scale_a}
    if record.sparse:
        span = record.index.span
        choices = min(span, 4)
        kept = rng.random((batch, record.m, record.k // span, choices)).argsort(-1) < choices // 2
        whole = rng.choice([1.0, 2.0], (batch, record.m, record.k))
        values["a"] = whole * kept.repeat(span // choices, -1).reshape(whole.shape)
    return values


def _exact(record, a, b, c, scale_a=None, scale_b=None):
    if record.scale_a:
        a, b = a * scale_a.repeat(record.scale_a.span, 2), b * scale_b.repeat(record.scale_b.span, 1)
    terms = a[:, :, None, :], b.transpose(0, 2, 1)[:, None]
    products = np.not_equal(*terms) if record.product == "xor" else np.multiply(*terms)
    return c + products.reshape(*c.shape, -1).sum(-1)


@pytest.mark.parametrize(("record", "target"), _kinds(), ids=lambda each: each.name)
def test_small_numbers_give_the_exact_product(record, target):
    values = _small_operands(record, np.random.default_rng(1))
    d = tilery.mma(record, target=target.name, **values)
    assert d.dtype == _dtype(record.result.format)
    # RDNA3 is a unit out at each step, which bf16 sums then round down.
    slack = 0 if model(record, target).kind != "rdna3" else 1e-4 if d.itemsize == 4 else 1
    np.testing.assert_allclose(d.astype(np.float64), _exact(record, **values), rtol=0, atol=slack)


def _issue_once(name, at, target):
    """A kernel whose programs each run one instruction, on operands in row-major order."""
    record = catalog.instructions(target)[at]

    def view(pointer, field):
        format, shape = record.inputs[field].format, numerics.operand_shape(record, field)
        strides = np.empty(shape, f"u{format.bytes}").strides
        return tl.View(pointer + tl.program_id() * shape[0] * strides[0], format, shape, strides)

    def kernel(a, b, c, d):
        views = [view(*each) for each in zip((a, b, c, d), "abcc", strict=True)]
        if record.unit == "tiles":
            run = 4 // record.b.format.bytes
            views[1] = tl.View(views[1].pointer, record.b.format, (16, 16 * run), (64, record.b.format.bytes))
            tl.tile_store(views[3], tl.issue(record, *map(tl.tile_load, views[:3])))
        else:
            tiles = (
                tl.load(each, fragment.layout) for each, fragment in zip(views, record.inputs.values(), strict=False)
            )
            tl.store(views[3], tl.issue(record, *tiles))

    return tl.trace(kernel, target, dict.fromkeys("abcd", tl.pointer), name)


def _cpu_records():
    """Each record once, but along K only where the result is not an integer or a plain FMA's."""
    seen = set()
    for name in ("haswell", "icelake-server", "sapphirerapids", "neoverse-v2"):
        for at, record in enumerate(catalog.instructions(catalog.named_target(name))):
            key = record.name, record.a.format, record.along_k
            if key not in seen and (not record.along_k or record.name in ("vdpbf16ps", "bfdot", "vpmaddwd")):
                seen.add(key)
                yield pytest.param(name, at, id=f"{record!r}")


def _spared_from_bochs(record, a, b, c):
    """Bochs 3.0 reads AMX's signed bytes as unsigned, and flushes some differences in the lowest normal binade."""
    if record.a.format.is_float:
        kept = np.repeat(KINDS, len(a) // len(KINDS)) != "tiny"
        return a[kept], b[kept], c[kept]
    return a & int(record.a.format.max), b & int(record.b.format.max), c


@pytest.mark.parametrize(("name", "at"), list(_cpu_records()))
def test_a_cpu_model_gives_what_the_machine_code_gives(name, at):
    with simulated(name) as target:
        record = catalog.instructions(target)[at]
        a, b, c = hard_operands(record, each=max(4, 2048 // (record.m * record.n))).values()
        if record.unit == "tiles" and not host.can_run(target):
            a, b, c = _spared_from_bochs(record, a, b, c)
        expected, d = numerics.multiply_add(record, target, a, b, c), np.empty_like(c)
        if record.unit == "tiles":
            b = b.reshape(len(b), 16, -1, 16).swapaxes(2, 3).copy()
        threads.launcher(jit.compiled("once", _issue_once, "once", at, target), len(a), 1, 1, range(4), [])(a, b, c, d)
    if record.a.format.is_float and record.name not in ("vdpbf16ps", "bfdot", "bfmmla"):  # NaNs' bits are unspecified
        d, expected = (np.where(np.isnan(each.view(f"f{each.itemsize}")), 1, each) for each in (d, expected))
    np.testing.assert_array_equal(d, expected)


@pytest.mark.parametrize("other", ["icelake-server", "neoverse-n1"])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16", "sm_80"),
        ("v_mfma_f32_16x16x8bf16", "gfx908"),
        ("v_mfma_f32_16x16x8bf16", "gfx90a"),
        ("v_mfma_scale_f32_32x32x64_f8f6f4", "gfx950"),
        ("v_wmma_bf16_16x16x16_bf16", "gfx1100"),
        ("v_wmma_f16_16x16x16_f16", "gfx1201"),
    ],
)
def test_another_host_computes_the_same_bits(name, target, other, monkeypatch):
    record, target = tilery.instruction(name, target), catalog.named_target(target)
    codes = hard_operands(record, each=1)
    here = numerics.multiply_add(record, target, **codes)
    with simulated(other) as cpu:
        monkeypatch.setattr(launch, "real_host", lambda: cpu)
        monkeypatch.setattr(launch, "_runner", launch._runner.__wrapped__)
        np.testing.assert_array_equal(numerics.multiply_add(record, target, **codes), here)


def _dot(name, target, a, b, c=0, **options):
    """One element of D, for a row and a column that are padded with zeros."""
    record = tilery.instruction(name, target, **options)
    left, right = np.zeros((record.m, record.k)), np.zeros((record.k, record.n))
    left[0, : len(a)], right[: len(b), 0] = a, b
    return tilery.mma(record, left, right, np.full((record.m, record.n), c), target)[0, 0]


def test_rdna3_is_inexact_on_small_integers():
    record = tilery.instruction("v_wmma_f32_16x16x16_f16", "gfx1100")
    # In the last step, so that no later one adds its own error. The zeros before it have C's sign.
    a, b = [-0.0] * 14 + [3, 8], [0] * 14 + [8, 4]
    assert _dot(record.name, "gfx1100", a, b, -1).view(np.uint32) == 0x425C0001
    assert _dot(record.name, "gfx1201", a, b, -1) == 55


def test_hoppers_fp8_sums_keep_13_bits():
    name = "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3"
    assert _dot(name, "sm_90", [256, 1], [256, 1]) == 65536
    assert _dot(name, "sm_90", [256, 8], [256, 1]) == 65544


@pytest.mark.parametrize(("target", "expected"), [("gfx942", [0.5, np.nan, 240]), ("gfx950", [1, 0, np.nan])])
def test_fp8_is_fnuz_only_on_gfx942(target, expected):
    record = tilery.instruction("v_mfma_f32_16x16x32_fp8_fp8", target)
    a = np.zeros((16, 32), np.uint8)
    a[:3, 0] = 0x38, 0x80, 0x7F
    d = tilery.mma(record.name, a.view(_dtype(record.a.format)), np.ones((32, 16)), target=target)
    np.testing.assert_array_equal(d[:3, 0], expected)


def test_the_end_codes_of_a_scale():
    name, ones = "v_mfma_scale_f32_16x16x128_f8f6f4", np.ones((16, 128), ml_dtypes.float4_e2m1fn)
    scales = np.zeros((16, 4), np.uint8)
    scales[1] = 255
    options = {"scale_a": scales.view(ml_dtypes.float8_e8m0fnu), "scale_b": np.full((4, 16), 2.0**120)}
    np.testing.assert_array_equal(tilery.mma(name, ones, ones.T, target="gfx950", **options)[:2, 0], [1, np.nan])


def test_integer_sums_wrap_or_saturate():
    top, name = 2**31 - 1, "mma.sync.aligned.m16n8k16.row.col{}.s32.s8.s8.s32"
    assert _dot(name.format(""), "sm_80", [2], [3], top) == -top + 4
    assert _dot(name.format(".satfinite"), "sm_80", [2], [3], top) == top
    assert _dot(name.format(".satfinite"), "sm_80", [2], [-3], -top) == -top - 1
    there_and_back = [1, 0, 1], [9, 0, -9], top
    assert _dot(name.format(".satfinite"), "sm_80", *there_and_back) == top
    assert _dot("v_wmma_i32_16x16x16_iu8", "gfx1100", *there_and_back, neg_lo=3, clamp=1) == top - 9
    assert _dot("v_wmma_i32_16x16x16_iu8", "gfx1100", *there_and_back, neg_lo=3) == top


@pytest.mark.parametrize(
    ("modifiers", "expected"),
    [({"neg_lo": 1}, -3 + 20 - 7), ({"neg_hi": 2}, 3 - 20 - 7), ({"neg_hi": 4}, 30), ({"neg_lo": 4, "neg_hi": 4}, 16)],
)
def test_sign_modifiers(modifiers, expected):
    assert _dot("v_wmma_f32_16x16x16_f16", "gfx1201", [1, 4], [3, 5], -7, **modifiers) == expected
    assert _dot("v_mfma_f64_16x16x4_f64", "gfx942", [1, 4], [3, 5], -7, neg=[0, 1, 1]) == -16


@pytest.mark.parametrize("sign", [1, -1])
def test_directed_rounding_brackets_the_exact_result(sign):
    name, x = "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64.", 1 / 3
    down, up, cut = (_dot(name + mode, "sm_80", [sign * x], [x], sign) for mode in ("rm", "rp", "rz"))
    assert Fraction(down) < sign * (Fraction(x) ** 2 + 1) < Fraction(up)
    assert up == np.nextafter(down, np.inf)
    assert cut == min(down, up, key=abs)
    assert sum([1.0, 2.0**-60]) == 1 == sum([1.0, -(2.0**-60)])  # this thread rounds to nearest again


def test_a_stored_sparse_operand_takes_the_rows_of_b_that_its_index_names():
    stored, index = np.tile([1.0, 64.0], (16, 8)), np.full((16, 8), 0b1101)
    stored[:, 2:] = 0
    b = np.arange(32.0)[:, None].repeat(16, 1)
    assert (tilery.mma("v_smfmac_f32_16x16x32_f16", stored, b, target="gfx942", index=index) == 1 + 64 * 3).all()


def test_threads_and_a_host_that_flushes_change_no_bit():
    torch = pytest.importorskip("torch")
    record, target = tilery.instruction("v_mfma_f32_32x32x8_bf16", "gfx942"), catalog.named_target("gfx942")
    codes = hard_operands(record, each=32)
    tilery.set_num_threads(3)
    usual = numerics.multiply_add(record, target, **codes)
    assert ((usual & 0x7FFFFFFF) - 1 < 2**23 - 1).any()  # some results are subnormal
    tilery.set_num_threads(1)
    try:
        torch.set_flush_denormal(True)
        flushing = numerics.multiply_add(record, target, **codes)
    finally:
        torch.set_flush_denormal(False)
    np.testing.assert_array_equal(flushing, usual)


def test_tensors_give_a_tensor_and_batches_broadcast():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(3, 1, 16, 16, dtype=torch.bfloat16), torch.arange(2.0).reshape(2, 1, 1).expand(2, 16, 8)
    d = tilery.mma("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", a, b, torch.ones(16, 8), target="h100")
    assert (d.dtype, d.shape) == (torch.float32, (3, 2, 16, 8))
    assert d[2, :, 5, 5].tolist() == [1, 17]
    assert tilery.mma("tdpbf16ps", np.ones((0, 16, 32)), np.ones((32, 16)), target="sapphirerapids").shape == (
        0,
        16,
        16,
    )


ONES = np.ones((16, 16))


@pytest.mark.parametrize(
    ("name", "operands", "options", "words"),
    [
        ("v_mfma_f32_16x16x16_f16", (ONES[:8], ONES), {}, r"a of .* must be \(\.\.\., 16, 16\), not \(8, 16\)"),
        ("v_mfma_f32_16x16x16_f16", (ONES * 0.1, ONES), {}, "does not hold 0.1; convert it to float16"),
        ("v_mfma_f32_16x16x16_f16", ([ONES] * 2, [ONES] * 3), {}, "do not broadcast"),
        ("v_mfma_f32_16x16x16_f16", ("text", ONES), {}, "array of real numbers"),
        ("v_mfma_f32_16x16x16_f16", (ONES, ONES), {"scale_a": ONES}, "takes no scale_a"),
        ("v_mfma_f32_16x16x4_4b_f16", (ONES[:, :4], ONES[:4]), {"cbsz": 1}, "move A between lanes"),
        ("v_smfmac_f32_16x16x32_f16", (np.ones((16, 32)), np.ones((32, 16))), {}, "keeps 2 of each 4"),
        ("v_mfma_scale_f32_16x16x128_f8f6f4", (np.ones((16, 128)), np.ones((128, 16))), {}, "needs scale_a and"),
        ("v_wmma_f32_16x16x16_f16", (ONES, ONES), {}, "gfx950 does not have"),
    ],
)
def test_refusals(name, operands, options, words):
    with pytest.raises(TileryError, match=words):
        tilery.mma(name, *operands, target="gfx950", **options)


def test_a_stated_model_says_so_everywhere():
    name = "v_mfma_f32_16x16x16_f16"
    for target, verified in (("gfx942", True), ("gfx950", False)):
        assert tilery.instruction(name, target).bit_verified is verified
        assert ("not bit-verified" not in str(tilery.explain(name, target))) is verified
        report = tilery.compile_matmul(target, 64, 64, 64, a="f16").report
        assert ("not bit-verified" not in str(report)) is verified
