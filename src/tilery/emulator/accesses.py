"""The interpreter's cases for the operations that touch memory or call out."""

import numpy as np

from tilery.catalog.operands import TileFormat
from tilery.emulator.cohort import Place
from tilery.emulator.traffic import count_traffic
from tilery.emulator.values import Lanes, dtype_of, uniform, unsigned
from tilery.emulator.watcher import REGION_SHIFT
from tilery.emulator.waves import Waves
from tilery.errors import TileryError
from tilery.formats import i64, pointer
from tilery.ir import Op, Value
from tilery.ir.rules import NEAR


def _masked(waves: Waves, counts: Lanes) -> Lanes:
    return counts if waves.mask is None else counts * waves.mask


def _reach(
    waves: Waves, op: Op, address: Value, count: Value | None = None, *, offsets: Lanes | None = None
) -> tuple[Lanes, Lanes, int]:
    """Each lane's address, how many bytes it touches, and the alignment that it needs."""
    cohort, (format, width) = waves.cohort, op.detail.type
    if count is None:
        counts = np.array([[[width * format.bytes]]])
    else:
        counts = np.minimum(np.maximum(waves.defined(op, count, "a count of elements"), 0), width) * format.bytes
    addresses = waves.defined(op, address, "an address", None if count is None else counts > 0)
    addresses = addresses if offsets is None else addresses + offsets
    counts, alignment = _masked(waves, counts), op.detail.alignment(cohort.launch.function.target)
    if cohort.wave > 1:
        count_traffic(cohort, op, addresses, counts, alignment)
    return addresses, counts, alignment


def load(op: Op, waves: Waves) -> None:
    _load(op, waves, *_reach(waves, op, *op.operands))


def load_near(op: Op, waves: Waves) -> None:
    shared, own = (waves.defined(op, each, "an offset").astype(np.int64) for each in op.operands[1:])
    offsets = shared + own
    if (far := offsets >= NEAR).any() and len(places := np.argwhere(far & waves.active())):
        what = "gives load_near offsets whose sum is 2^31 or more"
        raise waves.cohort.finding("out of bounds", op, (int(places[0, 0]), int(places[0, 1])), what)
    _load(op, waves, *_reach(waves, op, op.operands[0], offsets=offsets))


def _load(op: Op, waves: Waves, addresses: Lanes, counts: Lanes, alignment: int) -> None:
    format, width = op.detail.type
    data, marked = waves.cohort.load(op, addresses, counts, width * format.bytes, alignment)
    waves.assign(
        op.results[0], data.view(dtype_of(format)), None if marked is None else marked.view(unsigned(format.bytes))
    )


def store(op: Op, waves: Waves) -> None:
    addresses, counts, alignment = _reach(waves, op, *op.operands[1:])
    waves.cohort.store(op, addresses, counts, *waves.held(op.operands[0]), alignment)
    waves.cohort.launch.changes += bool(counts.any())


def _extent(tile: Value) -> tuple[int, int]:
    assert isinstance(tile.type.format, TileFormat)
    return tile.type.format.extent


def _tile_rows(waves: Waves, op: Op, rows: int, size: int) -> tuple[Lanes, Lanes]:
    first, stride = (waves.defined(op, each, "an address") for each in op.operands[-2:])
    return first + np.arange(rows).reshape(1, -1, 1) * stride, _masked(waves, uniform(size, i64))


def tile_zero(op: Op, waves: Waves) -> None:
    rows, size = _extent(op.results[0])
    waves.assign(op.results[0], np.zeros((1, 1, rows * size), np.uint8))


def tile_load(op: Op, waves: Waves) -> None:
    rows, size = _extent(op.results[0])
    data, marked = waves.cohort.load(op, *_tile_rows(waves, op, rows, size), size, 1)
    shape = len(data), 1, -1
    waves.assign(op.results[0], data.reshape(shape), None if marked is None else marked.reshape(shape))


def tile_store(op: Op, waves: Waves) -> None:
    (data, marked), shape = waves.held(op.operands[0]), (-1, *_extent(op.operands[0]))
    marked = None if marked is None else marked.reshape(shape)
    waves.cohort.store(op, *_tile_rows(waves, op, *shape[1:]), data.reshape(shape), marked, 1)
    waves.cohort.launch.changes += 1


def _room_for_results(op: Op, waves: Waves) -> Lanes:
    return np.zeros(waves.active().shape, dtype_of(op.results[0].type.format))


def atomic(op: Op, waves: Waves) -> None:
    results = _room_for_results(op, waves)
    for place, (address, *values) in waves.each_lane(op, "an atomic's operand"):
        results[place] = _one_atomic(op, waves, place, address, values)
    waves.assign(op.results[0], results)


def _one_atomic(op: Op, waves: Waves, place: Place, address: int, values: list[int]) -> int:
    cohort, launch, (action, format) = waves.cohort, waves.cohort.launch, op.detail
    program, wave = place[0], place[1] // cohort.wave
    key = address, cohort.first + program if address >> REGION_SHIFT >= launch.first_scratch else None
    reach = uniform(address, pointer), uniform(format.bytes, i64)
    cohort.clocks.acquire(program, wave, launch.releases.get(key))
    data, marked = cohort.load(op, *reach, format.bytes, format.bytes, place)
    if marked is not None:
        raise cohort.garbage_finding(op, place, int(marked.max()), "applies an atomic to garbage", address)
    old = data.view(dtype_of(format))
    if action != "load" and (action != "compare_swap" or old.item() == values[0]):
        new = uniform(values[-1], format) + (old if action == "add" else 0)
        cohort.store(op, *reach, new, None, format.bytes, place)
        launch.releases[key] = cohort.clocks.release(program, wave)
        launch.changes += new.item() != old.item()
    return int(old.item())


def call(op: Op, waves: Waves) -> None:
    launch = waves.cohort.launch
    if any(each.type.format is pointer for each in (*op.operands[1:], *op.results)):
        raise TileryError("the emulator's pointers mean nothing outside it, so a call can pass only integers")
    results = _room_for_results(op, waves)
    for place, (address, *values) in waves.each_lane(op, "a call's argument"):
        area = launch.area_of(address)
        if area.function is None or address != area.start:
            what = f"calls {launch.describe(address)}, which is no function"
            raise waves.cohort.finding("out of bounds", op, place, what, address)
        results[place] = np.array(area.function(*values) or 0).astype(results.dtype)
        launch.changes += 1
    waves.assign(op.results[0], results)
