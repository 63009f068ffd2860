"""Hopper's warp-specialised kernel: right in the emulator, clean through ptxas, and guarded by the checks."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_product, bfloat16, random, seeds

import tilery
from tilery import codegen, emulator
from tilery.emulator import Buffer, Finding

e4m3, e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def wgmma(n, types="f32.f16.f16", k=16):
    return f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types}"


def on_hopper(a, b, **options):
    """The emulated product, which must have come from the warp-specialised kernel."""
    with emulator.counting() as runs:
        got = tilery.matmul(a, b, emulate="sm_90", **options)
    assert any(line[0].endswith("hopper/matmul.py") for line in runs[0].by_line)
    conflicted = {line[0].rpartition("kernels/")[2] for line, each in runs[0].by_line.items() if each.bank_conflicts}
    assert conflicted <= ({"hopper/output.py"} if got.itemsize > 2 else set())  # wider results meet on their way out
    return got


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("waves", "columns"), [(8, 256), (8, 64), (4, 128), (4, 192)])
@pytest.mark.parametrize("cluster", [1, 2])
def test_each_tile_takes_each_order_with_ragged_edges(orders, waves, columns, cluster):
    a, b = random((136, 200), np.float16).copy(orders[0]), random((200, 264), np.float16).copy(orders[1])
    schedule = {"instruction": wgmma(columns), "waves_m": waves, "stages": 3, "cluster": cluster}
    assert_product(on_hopper(a, b, schedule=schedule), a, b)


@pytest.mark.parametrize(
    ("left", "right"), [(bfloat16, bfloat16), (np.int8, np.int8), (np.uint8, np.int8), (e4m3, e4m3), (e4m3, e5m2)]
)
@pytest.mark.parametrize("shape", [(128, 128, 256), (17, 37, 16), (70, 131, 1200)])
def test_each_type(left, right, shape):
    m, n, k = shape
    a, b = random((m, k), left), random((n, k), right).T
    if left is e4m3:  # its engine keeps 13 bits, which these sums fit
        a, b = (np.round(each.astype(np.float32)).astype(each.dtype) for each in (a, b))
    assert_product(on_hopper(a, b), a, b)


def test_fp8_with_a_scale_for_each_row_and_column():
    def scaled(count, axis):
        values = np.round(random((2, count, 72), seed=axis) * 2)
        values[..., axis], values[..., 1 - axis] = 448, 0  # which sets the scale, and meets a zero
        values = (values * 2.0 ** (np.arange(count) % 5)[:, None]).astype(np.float32)
        return tilery.quantize(values if axis else values.mT, "fp8", 1 + axis)

    a, b = scaled(70, 1), scaled(90, 0)
    assert_product(on_hopper(a, b), a.dequantize(), b.dequantize())
    plain = np.round(random((2, 70, 80))).astype(e4m3)
    assert_product(on_hopper(plain, tilery.pack(plain.mT)), plain, plain.mT)


@pytest.mark.parametrize("out_dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bias", [(75,), (2, 1, 70, 1)])
def test_batches_broadcast_and_epilogues_fuse(bias, out_dtype):
    a, b, added = random((2, 1, 70, 40), np.float16), random((3, 75, 40), np.float16).mT, random(bias)
    assert_product(on_hopper(a, b, bias=added, activation="gelu", out_dtype=out_dtype), a, b, added, "gelu")


def test_any_out_is_written_and_no_neighbour_is_read():
    wide = np.full((70, 88), np.nan, np.float16)
    a = wide[:, 8:41]
    a[...] = random(a.shape)
    out = np.full((70, 141), np.nan, np.float32)
    on_hopper(a, a.T, out=out[:, 1::2].T)
    assert_product(out[:, 1::2].T, a, a.T)
    assert np.isnan(out[:, ::2]).all()


def run_persistently(function, programs, m=512, n=128, k=320):
    a, b, out = random((m, k), np.float16), random((k, n), np.float16), np.empty((m, n), np.float32)
    emulator.run(function, [Buffer(a, "input"), Buffer(b, "input"), Buffer(out, "output")], programs)
    assert_product(out, a, b)


def small_ring(m=512, n=128, waves=8, cluster=1):
    schedule = {"instruction": wgmma(64), "waves_m": waves, "stages": 2, "cluster": cluster}
    return tilery.compile_matmul("sm_90", m, n, 320, a="f16", out="f32", schedule=schedule).function


@pytest.mark.parametrize("clusters", [1, 7, 23])
@pytest.mark.parametrize(("cluster", "n"), [(1, 128), (2, 128), (2, 192)])
def test_a_grid_of_any_size_covers_every_tile(clusters, cluster, n):
    run_persistently(small_ring(11 * 64, n, 4, cluster), clusters * cluster, 11 * 64, n)


def test_a_grid_is_whole_clusters():
    with pytest.raises(tilery.TileryError, match="clusters of 2 programs"):
        run_persistently(small_ring(cluster=2), 3)


def _ops(block, name):
    for op in block.ops:
        if op.name == name:
            yield block, op
        if op.body:
            yield from _ops(op.body, name)


# An operation, which of its kind, and its new detail; or None to leave it out.
@pytest.mark.parametrize(
    ("cluster", "name", "which", "detail", "words"),
    [
        (1, "barrier", 0, None, "race|before any mbarrier_init"),
        (1, "mbarrier_wait", 0, None, "race"),  # the producer overwrites a stage early
        (1, "mbarrier_wait", 1, None, "race|garbage|deadlock"),  # the consumers do not wait for it
        (1, "mbarrier_init", 1, 4, "race"),  # one warpgroup frees a stage for both
        (1, "mbarrier_arrive", 0, 128 * 128, "race|deadlock"),  # B's bytes are not announced
        (1, "mbarrier_arrive", 2, None, "deadlock"),  # a tile's last stage is never freed
        (1, "wgmma_wait", 0, 2, "race.*\n.*\n.*wgmma"),  # a stage is freed while it is read
        (1, "wgmma_wait", 1, 1, "may still be writing"),
        (1, "wgmma_fence", 0, None, "no wgmma_fence"),
        (1, "release_registers", 0, 48, "registers that no warpgroup releases"),
        (1, "store_wait", 0, 2, "race.*\n.*\n.*TMA"),  # a buffer is filled again while it drains
        (1, "store_wait", -1, None, "may end while this tensor_store"),
        (1, "store_commit", 0, None, "race"),
        (1, "proxy_fence", 1, None, "only after a proxy_fence"),
        (2, "mbarrier_init", 1, 8, "race"),  # one workgroup frees a stage for both
        (2, "mbarrier_wait", 1, None, "may end while this mbarrier_arrive_at"),
        (2, "mbarrier_arrive_at", 1, None, "deadlock"),
    ],
)
def test_each_step_of_the_protocol_is_needed(cluster, name, which, detail, words):
    function = small_ring(cluster=cluster)
    block, op = list(_ops(function.body, name))[which]
    if detail is None:
        block.ops.remove(op)
    op.detail = detail
    with pytest.raises(Finding, match=words):
        run_persistently(function, cluster)


def test_a_workgroup_must_wait_for_its_partners_mbarriers():
    function = small_ring(cluster=2)
    ((block, op),) = _ops(function.body, "cluster_barrier")
    block.ops[block.ops.index(op)] = replace(op, name="barrier", detail=("workgroup", "all"))
    block.ops.append(op)
    with pytest.raises(Finding, match=r"race|before any mbarrier_init"):
        run_persistently(function, 2)


@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ({"a": "f16", "bias": True, "activation": "gelu"}, wgmma(256)),
        ({"a": "bf16", "b_layout": "nk", "m": 4000, "n": 4001, "bias": True}, wgmma(256, "f32.bf16.bf16")),
        ({"a": "bf16", "m": 64}, wgmma(64, "f32.bf16.bf16")),
        ({"a": "f32", "b_layout": "nk", "precision": "tf32"}, wgmma(256, "f32.tf32.tf32", 8)),
        ({"a": "u8", "b": "i8", "b_layout": "nk"}, wgmma(256, "s32.u8.s8", 32)),
        ({"a": "e4m3", "b_layout": "nk", "activation": "silu"}, wgmma(128, "f32.e4m3.e4m3", 32)),
    ],
)
def test_ptxas_neither_spills_nor_serialises(options, instruction):
    kernel = tilery.compile_matmul("h100", **options)
    report, log = kernel.report, codegen.run_ptxas(kernel.asm, kernel.function.target)[1]
    assert (report.instruction, report.main_loop[instruction], report.spills) == (instruction, 4, 0)
    assert not any(word in log for word in ("serialized", "ignored", "warning"))
    # With fewer at entry, the consumers would wait for ever for the registers that they claim.
    assert report.registers == 168 or "setmaxnreg" not in kernel.asm
    assert f".version {'8.4' if 'u8' in instruction else '8.0'}" in kernel.asm


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"a": "f16", "k": 17}, "multiples of 16 bytes"),
        ({"a": "i8"}, "transposes only 16-bit"),
        ({"a": "f32"}, "does not multiply f32 by f32"),
        ({"a": "bf16", "b": "mxfp4"}, "no block scales"),
        ({"a": "bf16", "m": 8}, "this result has 8"),
    ],
)
def test_the_report_says_why_the_other_kernel_was_taken(options, reason):
    options = {"m": 64, "n": 64, "k": 64} | options
    kernel = tilery.compile_matmul("sm_90", **options)
    assert "wgmma" not in kernel.engine.instruction.name
    assert reason in kernel.notes[0]


def test_addresses_and_strides_that_tma_cannot_take():
    ones = np.ones((72, 72), np.float16)
    assert (tilery.matmul(ones[:, 1:65], ones[:64], emulate="sm_90") == 64).all()
    assert (tilery.matmul(ones[:, :16], np.ones((16, 17), np.float16), emulate="sm_90") == 16).all()
    assert (tilery.matmul(np.broadcast_to(ones[0], ones.shape), ones[::-1], emulate="sm_90") == 72).all()
    with pytest.raises(tilery.TileryError, match="address that is a multiple of 16"):
        tilery.matmul(ones[:, 1:65], ones[:64], emulate="sm_90", schedule={"instruction": wgmma(64)})


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ({"instruction": wgmma(256), "waves_m": 8, "stages": 5}, "from 2 to 4 stages"),
        ({"instruction": wgmma(256), "tiles_m": 2}, "only stages"),
        ({"cluster": 2}, "beside an instruction that is a wgmma"),
        ({"instruction": wgmma(24)}, "m64n64k16"),
    ],
)
def test_schedules_that_do_not_fit_are_refused(schedule, words):
    with pytest.raises(tilery.TileryError, match=words):
        tilery.compile_matmul("sm_90", a="f16", schedule=schedule)


@pytest.mark.parametrize("seed", seeds(8))
def test_random_products(seed):
    rng = np.random.default_rng(seed)
    m, n, k = (8 * int(rng.integers(5, most)) for most in (50, 70, 40))
    m -= int(rng.integers(8))
    a, b = random((2, m, k), bfloat16)[: 1 + seed % 2], random((k, n), bfloat16).copy(rng.choice(["C", "F"]))
    bias, activation = (None, random((n,)), random((m, 1)))[seed % 3], (None, "relu", "gelu", "silu")[rng.integers(4)]
    schedule = {"instruction": wgmma(64 * rng.integers(1, 5), "f32.bf16.bf16"), "waves_m": int(rng.choice([4, 8]))}
    schedule |= {"stages": int(rng.integers(2, 5))} | ({"cluster": 2} if rng.random() < 0.5 else {})
    wide = np.full((len(a), m, n + rng.choice([1, 8])), np.nan, (bfloat16, np.float32)[rng.integers(2)])
    on_hopper(a, b, bias=bias, activation=activation, out=wide[..., :n], schedule=schedule)
    assert_product(wide[..., :n], a, b, bias, activation)
    assert np.isnan(wide[..., n:]).all()
