"""NVIDIA's own operations: what they compute, that ptxas takes them, and that each check on them can fail."""

import numpy as np
import pytest
from helpers import bfloat16, random

import tilery
from tilery import codegen, emulator
from tilery import lang as tl
from tilery.catalog import named_target
from tilery.emulator import Buffer, Finding
from tilery.emulator.wgmma import piece_addresses
from tilery.formats import tf32
from tilery.lang import nvidia

WGMMA = "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"


def traced(body, *names, target="sm_90", waves=1):
    return tl.trace(body, named_target(target), dict.fromkeys(names, tl.pointer), "probe", waves=waves)


def run(function, *inputs, out):
    emulator.run(function, [*(Buffer(each, "input", aligned=True) for each in inputs), Buffer(out, "output", True)])
    return out


def assemble(function):
    return codegen.run_ptxas(codegen.to_assembly(codegen.to_llvm(function), function.target), function.target)[1]


def words(pointer, count):
    layout = tl.Layout.of((32, count), lane=[(32, 0, 1)], element=[(count, 1, 1)])
    return tl.View(pointer, tl.u32, (32, count), (4 * count, 4), alignment=16), layout


def copying(count, transposed, fault=None):
    """32 rows of 16 bytes go to scratch, the last with only 6 bytes, and come back as matrices."""

    def body(source, out):
        lane, memory = tl.lane_id(), tl.scratch(512)
        to = out if fault == "global" else memory + 16 * lane + 8 * (fault == "misaligned")
        nvidia.copy_async(to, source + 16 * lane, 16, tl.where(lane == 31, 6, 16))
        if fault != "commit":
            nvidia.copy_commit()
        nvidia.copy_wait(int(fault == "wait"))
        if fault != "barrier":
            tl.barrier("wave")
        tl.store(words(out, count)[0], nvidia.load_matrices(memory + 16 * (lane ^ 1), count, transposed))

    function = traced(body, "source", "out", target="sm_80")
    return function, run(function, np.arange(251, dtype=np.uint16), out=np.empty((32, count, 2), np.uint16))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_copies_fill_with_zeros_and_ldmatrix_deals_pairs_to_lanes(count, transposed):
    function, got = copying(count, transposed)
    for lane, matrix, half in np.ndindex(got.shape):
        row, column = (lane // 4, lane % 4 * 2 + half)[:: -1 if transposed else 1]
        element = (8 * matrix + row ^ 1) * 8 + column
        assert got[lane, matrix, half] == (element if element < 251 else 0)
    assert "0 bytes spill" in assemble(function)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("commit", "uninitialised", "had not been waited for"),
        ("wait", "uninitialised", "had not been waited for"),
        ("barrier", "race", "no barrier"),
        ("misaligned", "misaligned", "16 bytes"),
        ("global", "out of bounds", "not in scratch"),
    ],
)
def test_faulty_copies_are_found(fault, kind, words):
    with pytest.raises(Finding, match=words) as caught:
        copying(4, False, fault)
    assert caught.value.kind == kind


def test_a_pair_of_fmas_rounds_once_and_keeps_subnormals():
    def body(source, out):
        view, layout = words(source, 1)
        a, b, c = (tl.load(view[:, at:], layout) for at in (0, 32, 64))
        tl.store(words(out, 1)[0], nvidia.fma_pairs(a, b, c, tl.bf16))

    # 17 x 17 = 289 is halfway between two bf16, so the smallest addend decides.
    operands = np.repeat([[[17, 2.0**-130]], [[17, 2.0**126]], [[2.0**-100, 0]]], 32, 1).astype(bfloat16)
    function = traced(body, "source", "out", target="sm_80")
    assert run(function, operands, out=np.empty((32, 2), bfloat16)).astype(float).tolist() == [[290, 2.0**-4]] * 32
    assert "0 bytes spill" in assemble(function)


def offsets(*digits):
    """The offsets of one mode of a CuTe layout, from its (size, stride) digits, fastest first."""
    found = [0]
    for size, stride in digits:
        found = [each + digit * stride for digit in range(size) for each in found]
    return np.array(found)


# The PTX ISA's worked examples: element size, swizzle bits, whether M or N is contiguous, the two encoded
# offsets, and the layout's digits along M or N and along K.
@pytest.mark.parametrize(
    ("size", "bits", "transposed", "leading", "stride", "outer", "along_k"),
    [
        (4, 0, False, 16, 8, [(8, 4), (2, 32)], [(4, 1), (4, 64)]),
        (4, 1, False, 1, 16, [(8, 8), (2, 64)], [(4, 1), (2, 4)]),
        (2, 0, True, 16, 8, [(8, 1), (2, 64)], [(8, 8), (2, 128)]),
        (2, 1, True, 16, 32, [(8, 1), (2, 8), (2, 128)], [(8, 16), (2, 256)]),
        (2, 2, True, 32, 64, [(8, 1), (4, 8), (2, 256)], [(8, 32), (2, 512)]),
    ],
)
def test_descriptors_decode_as_in_the_ptx_isa(size, bits, transposed, leading, stride, outer, along_k):
    plain = 1024 + size * (offsets(*outer)[:, None] + offsets(*along_k))
    wanted = plain ^ (plain >> 7) % (1 << bits) << 4
    descriptor = 1024 >> 4 | leading << 16 | stride << 32 | (0, 3, 2, 1)[bits] << 62
    pieces = piece_addresses(descriptor, *wanted.shape, size, transposed)
    np.testing.assert_array_equal(pieces, (wanted.T if transposed else wanted)[:, :: 16 // size])


def boxed(map, *corner, start=0):
    def body(source, out):
        memory, mbarrier = tl.scratch(1024, 1024), tl.scratch(8)
        with tl.when(tl.lane_id() == 0):
            nvidia.mbarrier_init(mbarrier, 1)
            nvidia.mbarrier_arrive(mbarrier, map.box_bytes)
            nvidia.tensor_load(memory + start, mbarrier, source, map, *corner)
        tl.barrier()
        nvidia.mbarrier_wait(mbarrier, False)
        tl.store(words(out, 8)[0], tl.load(*words(memory, 8)))

    return traced(body, "source", "out")


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_box_is_swizzled_and_padded_with_zeros(swizzle):
    width = (swizzle or 128) // 4
    source, rows = np.arange(1, 361, dtype=np.uint32).reshape(9, 40)[:, :37], 256 // width
    function = boxed(nvidia.TensorMap(tl.u32, (37, 9), (160,), (width, rows), swizzle), 32, -1)
    box = np.zeros((rows, width), np.uint32)
    box[1:10, :5] = source[: rows - 1, 32:]
    lines = run(function, source, out=np.empty((8, 8, 4), np.uint32))
    for line, piece in np.ndindex(8, 8):
        np.testing.assert_array_equal(
            lines[line, piece ^ line % (swizzle // 16 or 1)], box.reshape(8, 8, 4)[line, piece]
        )
    assert "0 bytes spill" in assemble(function)


def test_a_tf32_box_is_rounded():
    source = np.resize(np.float32([2049, 2051, -np.inf, 1]), 256)
    got = run(boxed(nvidia.TensorMap(tf32, (256,), (), (256,)), 0), source, out=np.empty(256, np.float32))
    assert got[:4].tolist() == [2048, 2052, -np.inf, 1]


@pytest.mark.parametrize(("corner", "start"), [(1, 0), (0, 16)])
def test_a_misaligned_box_is_found(corner, start):
    function = boxed(nvidia.TensorMap(tl.u32, (256,), (), (128,)), corner, start=start)
    with pytest.raises(Finding, match="misaligned"):
        run(function, np.zeros(256, np.uint32), out=np.empty(256, np.uint32))


def stored_product(fault=None, waited=False):
    """Plain stores put 64x16 factors in scratch, as 8x8 matrices with no swizzle."""
    instruction = tilery.instruction(WGMMA, "sm_90")
    layout = tl.Layout.of((8, 8, 2, 8), lane=[(2, 2, 1), (8, 1, 1), (8, 0, 1)], element=[(8, 3, 1)])

    def body(a, b, out):
        memory = tl.scratch(4096)
        for at, pointer in enumerate((a, b)):
            tile = tl.load(tl.View(pointer, tl.f16, layout.shape, (256, 32, 16, 2)), layout)
            tl.store(tl.View(memory + 2048 * at, tl.f16, layout.shape, (256, 16, 128, 2)), tile)
        if fault != "no proxy fence":
            nvidia.proxy_fence()
        if fault != "no barrier":
            tl.barrier()
        left, right = (nvidia.descriptor(memory + 2048 * at, 128, 256) for at in (0, 1))
        result = tl.View(out, tl.f32, (64, 64), (256, 4))
        if waited:
            held = tl.load(tl.View(a, tl.f16, (64, 16), (32, 2)), instruction.a.layout)
            tl.store(result, tl.issue(instruction, held, right, tl.full(instruction.c.layout, 0, tl.f32)))
            return
        sums = tl.Variable(nvidia.wgmma_zeros(instruction))
        if fault != "no wgmma fence":
            nvidia.wgmma_fence()
        with tl.when(tl.wave_id() < 3 if fault == "three waves" else True):
            moved = tl.wave_id().to(tl.u64) if fault == "own descriptors" else 0
            sums.value = nvidia.wgmma(instruction, left + moved, right, sums.value)
        if fault != "no commit":
            nvidia.wgmma_commit()
        if fault == "overwritten":
            tl.barrier()
            tl.poke(memory + 8 * tl.lane_id(), 0)
        nvidia.wgmma_wait(int(fault == "no wait"))
        tl.store(result[16 * tl.wave_id() :], nvidia.wgmma_read(sums.value, 0, 64))

    function, a, b = (
        traced(body, "a", "b", "out", waves=4),
        random((64, 16), np.float16),
        random((64, 16), np.float16, 1),
    )
    got = run(function, a, b, out=np.empty((64, 64), np.float32))
    np.testing.assert_array_equal(got, tilery.mma(WGMMA, a, b.T, np.zeros_like(got), target="sm_90"))
    return function


@pytest.mark.parametrize("waited", [False, True])
def test_wgmma_reads_what_plain_stores_wrote(waited):
    assert "serialized" not in assemble(stored_product(waited=waited))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no proxy fence", "only after a proxy_fence"),
        ("no barrier", "race(?s:(?!.*proxy_fence))"),
        ("no wgmma fence", "no wgmma_fence"),
        ("three waves", "divergence.*wave 3.*skips wgmma"),
        ("own descriptors", "must agree"),
        ("no commit", "may still be writing"),
        ("no wait", "may still be writing"),
        ("overwritten", "no wait orders that after workgroup 0, wave .'s wgmma"),
    ],
)
def test_faulty_wgmmas_are_found(fault, words):
    with pytest.raises(Finding, match=words):
        stored_product(fault)


def test_an_mbarrier_must_be_initialised_and_its_phases_observed():
    def arriving(initialised):
        def body(out):
            mbarrier = tl.scratch(8)
            with tl.when((tl.lane_id() == 0) & initialised):
                nvidia.mbarrier_init(mbarrier, 16)
            tl.barrier()
            nvidia.mbarrier_arrive(mbarrier)

        return traced(body, "out")

    with pytest.raises(Finding, match="before any mbarrier_init"):
        emulator.run(arriving(False), [None])
    with pytest.raises(Finding, match=r"lane 16 arrives .* nobody has waited"):
        emulator.run(arriving(True), [None])


BOX = nvidia.TensorMap(tl.f16, (64, 64), (128,), (64, 8), 128)


def multiplying(name, **options):
    instruction, zero = tilery.instruction(name, "sm_90"), tl.scalar(0, tl.u64)
    nvidia.wgmma(instruction, zero, zero, nvidia.wgmma_zeros(instruction), **options)


@pytest.mark.parametrize(
    ("target", "waves", "body", "words"),
    [
        ("sm_75", 1, lambda p: nvidia.copy_commit(), "sm_80 and later"),
        ("gfx942", 1, lambda p: nvidia.stop(), "NVIDIA's sm_75"),
        ("sm_100", 4, lambda p: nvidia.wgmma_fence(), "only on sm_90,"),
        ("sm_90", 2, lambda p: nvidia.wgmma_fence(), "multiple of 4 waves"),
        ("sm_90", 1, lambda p: nvidia.copy_async(p, p, 12), "4, 8 or 16"),
        ("sm_90", 1, lambda p: nvidia.mbarrier_init(p, 0), "arrivals from 1"),
        ("sm_90", 1, lambda p: nvidia.tensor_load(p, p, p + 16, BOX, 0, 0), "as it was passed"),
        ("sm_90", 1, lambda p: nvidia.tensor_load(p, p, p, BOX._replace(strides=(136,)), 0, 0), "multiples of 16"),
        ("sm_90", 1, lambda p: nvidia.tensor_load(p, p, p, BOX._replace(swizzle=64), 0, 0), "as wide as the box"),
        ("sm_90", 1, lambda p: nvidia.tensor_store(p, p, BOX._replace(start=8), 0, 0), "a start that is"),
        ("sm_90", 1, lambda p: nvidia.tensor_load(p, p, p, BOX, 0, 0, multicast=True), "needs a cluster"),
        ("sm_90", 1, lambda p: [nvidia.cluster_barrier(each) for each in (2, 4)], "say 2 and 4"),
        ("sm_90", 1, lambda p: nvidia.descriptor(p, 8, 0), "multiples of 16"),
        ("sm_90", 12, lambda p: nvidia.release_registers(176), "starts with 168"),
        ("sm_90", 12, lambda p: nvidia.claim_registers(236), "steps of 8"),
        (
            "sm_90",
            4,
            lambda p: multiplying(WGMMA.replace("16.f32.f16.f16", "8.f32.tf32.tf32"), transposed=(0, 1)),
            "K con",
        ),
        ("sm_90", 4, lambda p: nvidia.wgmma_zeros(tilery.instruction(WGMMA, "sm_90")) + 1, "held<f32>"),
        ("haswell", 1, lambda p: tl.scratch(8, 1024), "aligned to 128"),
    ],
)
def test_misuse_is_refused_before_llvm(target, waves, body, words):
    with pytest.raises(tilery.TileryError, match=words):
        codegen.to_llvm(traced(body, "p", target=target, waves=waves))
