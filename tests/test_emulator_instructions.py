"""The emulator reads each instruction's operands from the bits of the registers that the hardware does."""

import numpy as np
import pytest
from helpers import bfloat16, random

import tilery
from tilery import TileryError, catalog, emulator, numerics
from tilery import lang as tl
from tilery.catalog import lookup, named_target
from tilery.catalog.records import OPERANDS, k_axis
from tilery.emulator import Buffer, Finding
from tilery.formats import e2m1
from tilery.lang.context import builder

TARGETS = ["gfx908", "gfx942", "gfx950", "gfx1100", "gfx1100:wave64", "gfx1201", "gfx1201:wave64", "sm_90", "sm_120"]
LANE_BYTES = 256


def issue_from_registers(record, chip):
    """A kernel that reads each lane's registers from a row of bytes, and writes D's likewise."""

    def kernel(d, **pointers):
        tiles = {}
        for name, fragment in record.inputs.items():
            words = tl.View(pointers[name] + tl.lane_id() * LANE_BYTES, tl.u32, (fragment.registers,), (4,))
            loaded = tl.load(words, tl.Layout.vectors(words.shape, fragment.registers))
            value = builder().value("bitcast", *loaded.values, detail=fragment.carrier[0])
            tiles[name] = tl.Tile(tl.operand_layout(record, name), [value])
        tl.poke(d + tl.lane_id() * LANE_BYTES, tl.Tile(tl.Layout(()), tl.issue(record, **tiles).values))

    return tl.trace(kernel, chip, dict.fromkeys((*record.inputs, "d"), tl.pointer), "one")


def registers_holding(record, operand, codes, rng):
    """Each element put in its cells, which other tests hold to the vendors' tables. Other bits are noise."""
    fragment, bits = record.operands[operand], rng.integers(0, 2, (record.lanes, 8 * LANE_BYTES), np.uint8)
    lane, register, bit, width, row, column, block = np.array(record.cells(operand)).T
    at, along = [row, column], k_axis(operand)
    if fragment.span > 1:
        at[along] = at[along] * fragment.layout.shape[along] // record.k
    for element in range(width[0] // fragment.pitch or 1):
        start = 32 * register + bit + element * fragment.pitch + 2 * (fragment.format is e2m1 and fragment.pitch == 8)
        held = codes[block, at[0] + element * (along == 0), at[1] + element * (along == 1)]
        places = np.arange(fragment.format.bits)
        bits[lane[:, None], start[:, None] + places] = held[:, None] >> places.astype(held.dtype) & 1
    return np.packbits(bits, 1, bitorder="little")


def variants(chip, rng):
    """One record of each layout, as it is and with random modifiers."""
    distinct = {}
    for record in catalog.instructions(chip):
        layouts = tuple((each.format.bits, *each[1:]) for each in record.operands.values())
        if record.unit == "wave":
            distinct.setdefault((layouts, tuple(each.name for each in record.modifiers)), record)
    for record in distinct.values():
        yield record
        if chosen := {each.name: int(rng.choice(each.values)) for each in record.modifiers if len(each.values) > 1}:
            chosen |= {
                each.name: chosen[each.name] % 2 ** chosen[each.below] for each in record.modifiers if each.below
            }
            yield lookup.configured([record], chosen)


@pytest.mark.parametrize("target", TARGETS)
def test_operands_reach_the_arithmetic_from_their_cells(target, monkeypatch):
    chip, rng, seen = named_target(target), np.random.default_rng(0), {}
    monkeypatch.setattr(numerics, "multiply_add", lambda *_, **codes: seen.update(codes) or seen["d"])

    def noise(record, name):
        fragment = record.result if name == "d" else record.inputs[name]
        shape = record.blocks, *fragment.layout.shape[:2]
        return rng.integers(0, 1 << fragment.format.bits, shape, numerics.bits_dtype(fragment))

    for record in variants(chip, rng):
        given = {name: registers_holding(record, OPERANDS[name], noise(record, name), rng) for name in record.inputs}
        seen["d"], d = noise(record, "d"), Buffer(np.zeros((chip.wave, LANE_BYTES), np.uint8), "workspace")
        padded = {name: np.resize(each, (chip.wave, LANE_BYTES)) for name, each in given.items()}
        emulator.run(issue_from_registers(record, chip), {**padded, "d": d})
        # Putting what the arithmetic saw back in its cells changes nothing, whatever noise is around them.
        for name, held in (*given.items(), ("d", d.data.reshape(chip.wave, -1))):
            operand = OPERANDS.get(name, "D")
            first, second = (registers_holding(record, operand, seen[name], Constant(bit)) for bit in (0, 1))
            used = ~(first ^ second)
            assert used.any() and (held & used == first).all(), (record, name)


class Constant:
    """Stands in for a random generator."""

    def __init__(self, bit):
        self.integers = lambda _low, _high, shape, dtype: np.full(shape, bit, dtype)


@pytest.mark.parametrize(
    ("file", "target", "name"),
    [
        ("h100_f16", "sm_90", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("a100_bf16", "sm_80", "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"),
        ("ada_e4m3", "sm_89", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        ("mi300x_f16_k16", "gfx942", "v_mfma_f32_16x16x16_f16"),
    ],
)
def test_a_kernel_gives_the_bits_captured_on_hardware(reference, file, target, name):
    """Each program multiplies one captured pair of vectors, in every row and column."""
    record = tilery.instruction(name, target)
    with np.load(reference / "numerics" / f"{file}.npz") as data:
        a, b, c, captured = (data[each] for each in ("a", "b", "c_f32", "d_f32"))
    d, size = np.zeros((len(a), record.m, record.n), np.uint32), a.itemsize

    def kernel(a, b, c, d):
        def view(pointer, fragment, step, *strides):
            return tl.View(pointer + tl.program_id() * step, fragment.format, fragment.layout.shape, strides)

        places = (
            (a, record.a, size * record.k, 0, size),
            (b, record.b, size * record.k, size, 0),
            (c, record.c, 4, 0, 0),
        )
        result = tl.mma(*(tl.load(view(*place), place[1].layout) for place in places), record)
        tl.store(view(d, record.c, 4 * record.m * record.n, 4 * record.n, 4), result)

    traced = tl.trace(kernel, named_target(target), dict.fromkeys("abcd", tl.pointer), "captured")
    emulator.run(traced, [a, b, c, Buffer(d, "output")], len(d))
    assert (d == captured[:, None, None]).all()


def amx_product(a, b, out, rows=16):
    """A x B through tile registers, carried by a loop along K. B's rows are paired as the instruction wants."""
    record = tilery.instruction("tdpbf16ps", "sapphirerapids")

    def kernel(a, b, out, stride):
        total, staged = tl.Variable(tl.tile_zero(tl.f32)), tl.View(tl.scratch(1024), tl.bf16, (16, 32), (64, 2))
        for k in tl.range(tl.program_id() + 1):
            for row in tl.range(rows):
                piece = tl.View(a + row * stride + 64 * k, tl.bf16, (1, 32), (0, 2))
                tl.store(staged[row:], tl.load(piece, tl.Layout.vectors((1, 32), 32)))
            right = tl.tile_load(tl.View(b + 1024 * k, tl.bf16, (16, 32), (64, 2)))
            total.value = tl.issue(record, tl.tile_load(staged), right, total.value)
        tl.tile_store(staged_out := tl.View(tl.scratch(2048), tl.f32, (16, 16), (stride, 4)), total.value)
        kept = len(a_rows)
        result = tl.load(staged_out, tl.Layout.vectors((kept, 16), 16))
        tl.store(tl.View(out + tl.program_id() * 64 * kept, tl.f32, (kept, 16), (64, 4)), result)

    a_rows, params = out[0], {**dict.fromkeys(("a", "b", "out"), tl.pointer), "stride": tl.i64}
    paired = np.ascontiguousarray(b.reshape(-1, 2, 16).transpose(0, 2, 1))
    emulator.run(tl.trace(kernel, named_target("sapphirerapids"), params, "amx"), [a, paired, out, 128], 2)


def test_amx_tiles_give_the_instructions_bits_and_keep_garbage_to_its_rows():
    a, b, out = random((16, 64), bfloat16), random((64, 16), bfloat16), np.zeros((2, 9, 16), np.float32)
    amx_product(a, b, out, rows=9)
    first = tilery.mma("tdpbf16ps", a[:, :32], b[:32], target="sapphirerapids")
    second = tilery.mma("tdpbf16ps", a[:, 32:], b[32:], first, target="sapphirerapids")
    np.testing.assert_array_equal(out, [first[:9], second[:9]])
    with pytest.raises(Finding, match="writes garbage to out"):
        amx_product(a, b, out, rows=8)


def test_integer_garbage_is_harmless_only_where_it_meets_zeros():
    record = tilery.instruction("v_mfma_i32_16x16x32_i8", "gfx942")

    def kernel(b, out):
        shared = tl.View(tl.scratch(512), tl.i8, (16, 32), (32, 1))
        tl.store(shared[:, :20], tl.full(record.a.layout, 1, tl.i8), masked=True)
        right = tl.load(tl.View(b, tl.i8, (32, 16), (16, 1)), record.b.layout)
        total = tl.mma(tl.load(shared, record.a.layout), right, tl.accumulator(record, 16, 16), record)
        tl.store(tl.View(out, tl.i32, (16, 16), (64, 4)), total)

    traced = tl.trace(kernel, named_target("gfx942"), {"b": tl.pointer, "out": tl.pointer}, "padded")
    b, out = np.zeros((32, 16), np.int8), np.zeros((16, 16), np.int32)
    b[:20] = 2
    emulator.run(traced, [b, out])
    assert (out == 40).all()
    b[31, 5] = 1
    with pytest.raises(Finding, match=r"writes garbage to out\+20\b"):
        emulator.run(traced, [b, out])


def test_the_unused_half_of_a_gfx11_result_is_garbage():
    chip = named_target("gfx1100")
    zeros = {name: np.zeros((32, LANE_BYTES), np.uint8) for name in "abcd"}
    with pytest.raises(Finding, match="leaves undefined"):
        emulator.run(issue_from_registers(tilery.instruction("v_wmma_f16_16x16x16_f16", "gfx1100"), chip), zeros)


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_80"])
@pytest.mark.parametrize("format", [tl.u8, tl.f16, tl.f32, tl.f64])
def test_lanes_exchange_within_their_wave(target, format):
    chip = named_target(target)
    layout = tl.Layout.of((2 * chip.wave, 3), lane=[(2 * chip.wave, 0, 1)], element=[(3, 1, 1)])
    x = random(layout.shape, np.dtype(format.dtype))

    def kernel(x):
        view = tl.View(x, format, layout.shape, (3 * format.bytes, format.bytes))
        tl.store(view, tl.exchange(tl.load(view, layout), tl.lane_id() - 5))

    expected = np.roll(x.reshape(2, chip.wave, 3), 5, 1).reshape(x.shape)
    emulator.run(tl.trace(kernel, chip, {"x": tl.pointer}, "rotate", waves=2), [x])
    np.testing.assert_array_equal(x, expected)


def test_a_descriptor_must_point_into_scratch():
    record = tilery.instruction("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16", "sm_90")

    def kernel():
        a, c = (tl.full(each.layout, 0, each.format) for each in (record.a, record.c))
        tl.issue(record, a, tl.scalar(0, tl.u64), c)

    with pytest.raises(TileryError, match="out of bounds"):
        emulator.run(tl.trace(kernel, named_target("sm_90"), {}, "hopper", waves=4), [])
