"""The schedule for a problem, where the user leaves it open. These are rules of thumb: no GPU has timed them."""

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.kernels.gpu.engines import BLOCK, GpuEngine, block_scales
from tilery.kernels.gpu.memory import Source
from tilery.kernels.gpu.nvidia_choices import is_crowded
from tilery.kernels.gpu.tiling import Tiling, least_tiles_k
from tilery.kernels.problem import Problem

FEW_ROWS = 32
_LINE = 128  # bytes of one row in one stage: a cache line
_SMALLEST = 64  # a block's sides shrink no further to make more workgroups; K is split instead
_MARGIN = 16  # registers beyond the estimate, which transposing and ragged edges may take
_SLICES = 4  # of K, that repay a workgroup's start
# Workgroups that keep each family's largest chip busy, with one on each compute unit.
BUSY = {"cdna1": 120, "cdna2": 104, "cdna3": 228, "cdna4": 256, "rdna3": 96, "rdna4": 64, "sm_75": 108}


def choose_tiling(
    problem: Problem, target: Target, engine: GpuEngine, sources: tuple[Source, Source], given: dict[str, int]
) -> Tiling:
    """The default, with the `given` counts in place of its own."""
    tiling = _for_shape(_largest(target, engine, sources), problem)
    if _streams_weights(tiling, problem):
        tiling = tiling._replace(waves_m=1, waves_n=1, tiles_m=min(tiling.waves_m * tiling.tiles_m, 4))
        tiling = tiling._replace(tiles_n=_power_above(problem.n) // engine.b.rows or 1)
    tiling = _with_depth(_changed(tiling, given), problem, sources, given)
    return _with_split(_fitted(tiling, given), problem, given)


def _streams_weights(tiling: Tiling, problem: Problem) -> bool:
    """Whether A is narrow weights, for few columns. Small workgroups then keep the most bytes in flight."""
    return tiling.engine.a.pitch < tiling.engine.b.pitch and tiling.engine.decodes and problem.n <= FEW_ROWS


def _changed(tiling: Tiling, counts: dict[str, int]) -> Tiling:
    return Tiling(tiling.target, tiling.engine, **tiling.counts | counts)


def _halved(tiling: Tiling, name: str) -> Tiling:
    return _changed(tiling, {name: tiling.counts[name] // 2})


def _power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _largest(target: Target, engine: GpuEngine, sources: tuple[Source, Source]) -> Tiling:
    """Half of each lane's registers hold sums. Scales, decoding and narrow loads need some of those."""
    each = engine.instruction
    scaled = sum(bool(block_scales(side.stored)) for side in engine.sides) if engine.block else 0
    converts = any(
        source.is_slow or source.bits != side.format.bits or side.stored.element is not side.format
        for side, source in zip(engine.sides, sources, strict=True)
    )
    converts = converts or is_crowded(engine, target, sources)
    family, is_plain = target.features[0], not (scaled or converts)
    registers, waves = 128 >> max(scaled, converts), (2, 4)
    if is_plain and family in ("cdna3", "cdna4") and each.c.registers == 4:
        registers, waves = 256, (2, 2)  # the same block, with a third fewer reads of shared memory
    elif is_plain and family.startswith("rdna") and target.wave == 32:
        waves = 4, 4
    tiles = max(registers // each.c.registers, 1)
    across = min(tiles, 1 << ((tiles * each.m // each.n).bit_length() - 1) // 2)
    return Tiling(target, engine, *waves, 1, tiles // across, across)


def _narrowed(tiling: Tiling, axis: int) -> Tiling:
    """Half the block along an axis. Waves keep two tiles for as long as there are waves to give up."""
    waves, tiles = (f"{name}_{'mn'[axis]}" for name in ("waves", "tiles"))
    has_waves, has_tiles = tiling.counts[waves], tiling.counts[tiles]
    return _halved(tiling, waves if has_waves > 2 or (has_waves > 1 and has_tiles <= 2) else tiles)


def _for_shape(tiling: Tiling, problem: Problem) -> Tiling:
    """No larger than the problem, and small enough to keep the chip busy."""
    for axis, size in enumerate((problem.m, problem.n)):
        while tiling.block[axis] > max(_power_above(size), tiling.engine.sides[axis].rows):
            tiling = _narrowed(tiling, axis)
    while tiling.programs(problem) < BUSY[tiling.target.features[0]] and max(tiling.block) > _SMALLEST:
        tiling = _narrowed(tiling, tiling.block[1] >= tiling.block[0])
    return tiling


def _with_depth(tiling: Tiling, problem: Problem, sources: tuple[Source, Source], given: dict[str, int]) -> Tiling:
    engine, k = tiling.engine, tiling.engine.instruction.k
    line = 8 * _LINE // engine.pitch
    if tiling.target.architecture == "amd":
        line = min(line, (4 if tiling.target.wave == 32 else 8) * k)
        line >>= any(each.is_slow for each in sources)  # each narrow load in flight takes a whole register
        # A's scales take a register for each row of a lane's sums, and gfx11's operands are twice the size.
        is_bulky = block_scales(engine.a.stored) or ("rdna3" in tiling.target.features and tiling.tiles_m > 2)
        line = min(line, BLOCK) if engine.block and is_bulky else line
    elif not engine.is_matrix or (engine.copies and 3 * sum(tiling.block) * _LINE > tiling.target.scratch_bytes):
        line //= 2  # for a shorter loop, or more stages
    tiling = tiling._replace(
        tiles_k=given.get("tiles_k") or max(min(line, _power_above(problem.k)) // k, least_tiles_k(engine))
    )
    # A block too small for four waves gives the others their own parts of K.
    while "waves_k" not in given and tiling.waves < 4 and _SLICES * tiling.depth <= problem.k:
        tiling = tiling._replace(waves_k=2 * tiling.waves_k)
    if engine.copies and "stages" not in given:
        fitting = tiling.target.scratch_bytes // (tiling.stage_bytes(0) + tiling.stage_bytes(1))
        return tiling._replace(stages=max(min(fitting, 4, problem.k // tiling.depth + 1), 2))
    return tiling._replace(stages=given.get("stages") or (2 if problem.k > tiling.depth else 1))


def _fitted(tiling: Tiling, given: dict[str, int]) -> Tiling:
    """With the counts that were not given halved until it fits."""
    floors = dict.fromkeys(("stages", "tiles_k", "waves_k", "tiles_m", "tiles_n", "waves_n", "waves_m"), 1)
    floors |= {"tiles_k": least_tiles_k(tiling.engine), "stages": 3 if tiling.engine.copies else 1}
    while reason := tiling.misfit():
        free = [name for name, least in floors.items() if name not in given and tiling.counts[name] > least]
        if not (useful := [name for name in free if _relieves(tiling, name)]):
            raise TileryError(f"this schedule does not fit {tiling.target.name}: {reason}")
        tiling = _halved(tiling, useful[0])
    is_tight = tiling.target.architecture == "amd" and tiling.spare_registers < _MARGIN
    can_halve = "tiles_k" not in given and tiling.tiles_k > floors["tiles_k"]
    return _halved(tiling, "tiles_k") if is_tight and can_halve else tiling


def _relieves(tiling: Tiling, name: str) -> bool:
    """Whether halving a count takes from what there is too much of."""
    halved, target = _halved(tiling, name), tiling.target
    if tiling.threads > target.workgroup_threads:
        return halved.waves < tiling.waves
    if tiling.shared_bytes > target.scratch_bytes:
        return halved.shared_bytes < tiling.shared_bytes
    return halved.spare_registers > tiling.spare_registers


def _with_split(tiling: Tiling, problem: Problem, given: dict[str, int]) -> Tiling:
    """Few rows are bound by memory, which takes several workgroups on each compute unit to keep busy."""
    slices = problem.k // tiling.depth
    wanted = 2 * BUSY[tiling.target.features[0]] // tiling.programs(problem) if problem.m <= FEW_ROWS else 1
    if _streams_weights(tiling, problem):
        wanted = 5 * BUSY[tiling.target.features[0]] // tiling.programs(problem)
    parts = given.get("split_k") or min(wanted, slices // _SLICES, 32)
    return tiling._replace(split_k=max(min(parts, slices), 1))
