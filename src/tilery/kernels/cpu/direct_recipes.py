"""The ways in which a thin, shallow or small product can run without panels, each with an estimate of its cycles.

The constants were fitted on a Zen 3 core. They only rank ways that are all correct.
"""

from collections.abc import Iterator
from functools import cache
from math import gcd, prod
from typing import NamedTuple

from tilery.catalog import Target
from tilery.formats import bf16, f32, i16
from tilery.kernels.codes import is_coded
from tilery.kernels.cpu.recipe import Path, Recipe
from tilery.kernels.problem import Matrix, Panels, Problem, Storage
from tilery.kernels.selection import Engine, choose_engine
from tilery.lang import ceil_div, round_up

Asked = tuple[int | None, int | None]  # the rows and columns of a tile, where a schedule gives them
Tiles = list[tuple[int, int]]  # the most rows for each width

_FEW = 32  # rows, columns or steps of K
_BUSY = 8  # independent sums that keep two pipes of four cycles full
_TILE_CYCLES = 14  # to start and end a tile, apart from its sums
_COPY_CYCLES = {"panels": 0.2, "rows": 0.15, "columns": 0.45, "strided": 1.2}  # for each element
_L1_SHARE = 16384  # bytes


class Way(NamedTuple):
    cycles: float
    rows: int
    vectors: int  # or on the dot path, columns
    path: Path
    engine: Engine
    block_k: int


def ways(problem: Problem, target: Target, asked: Asked = (None, None)) -> Iterator[Way]:
    a, b = problem.a.storage(problem.m, problem.k), problem.b.storage(problem.k, problem.n)
    yield from _by_rows(problem, target, a, b, asked)
    if b.order == "columns":
        yield from _by_dots(problem, target, a, asked)


def panel_cycles(problem: Problem, target: Target) -> float:
    """The same estimate for the staged or the packed path."""
    m, n, k = problem[:3]
    a, b = problem.a.storage(m, k), problem.b.storage(k, n)
    each = choose_engine(target, a.format, b.format, problem.precision).instruction
    vectors, strips = ceil_div(n, each.n), ceil_div(m, 6)
    cycles = (
        ceil_div(m if b.panels else max(m, 4), each.m)
        * (vectors + 0.7)
        * ceil_div(k, each.k)
        * (0.54 if each.m == 1 else 0.6)
    )
    cycles += strips * (vectors * 16 + 120 * (n % each.n > 0)) + 200
    cycles += 0 if b.panels else 1.3 * _COPY_CYCLES[b.order] * (k + 8) * (n + 8)
    cycles += 0 if _is_in_rows(problem) else 1.5 * m * n
    return cycles + (_COPY_CYCLES[a.order] * m * (k + 24) if a != Storage(each.a.format, "rows") else 0)


def _by_rows(problem: Problem, target: Target, a: Storage, b: Storage, asked: Asked) -> Iterator[Way]:
    m, n, k = problem[:3]
    engine = choose_engine(target, a.format, b.format, rows=1)
    each, size = engine.instruction, b.format.bytes
    if asked[1] and asked[1] % each.n and asked[1] < n:
        return
    copies_a = each.a.format is not a.format or (each.k > 1 and a.order != "rows")
    # Short columns that follow each other, such as points in space, are transposed in registers.
    are_points = b.order == "columns" and problem.b.column == k * size and k <= 4 and each.k == 1 and n >= each.n
    converts = are_points or each.k > 1 or each.b.format is not b.format
    copies_b = not (b.order == "rows" or are_points) or (converts and m > (6 if is_coded(b.format) else 8))
    copies_b = copies_b or (m > 4 * _FEW and n > _FEW and k > 2)  # so many strips repay aligning it
    stride = max(0 if copies_a else abs(problem.a.column), 0 if copies_b else abs(problem.b.row), 1)
    block_k = min(_block_rows(stride, problem, target), _L1_SHARE // (min(n, 2 * each.n) * each.b.format.bytes))
    # Rows of A that come from afar stream well only in long pieces, even if B's block then leaves the L1 cache.
    streams_a = a.order == "rows" and not copies_a and m > _FEW and m * k * a.format.bytes > 4 * target.l2_bytes
    if streams_a and (copies_b or stride <= 256):
        block_k = max(block_k, target.l2_bytes // 4 // (max(n, 16) * each.b.format.bytes))
    block_k = problem.b.block_k or block_k
    blocks, vectors = ceil_div(k, block_k), ceil_div(n, each.n)

    store = 1.5 if _is_in_rows(problem) else 1.5 * min(n, each.n)
    # B's vectors may straddle cache lines, and come from the L2 cache if many strips share a large block.
    load, decode = (1, 0) if copies_b else (1.3, _decoding(engine) + 3 * (are_points or each.k > 1))
    load *= 1.4 if m > _FEW and min(block_k, k) * n * size > _L1_SHARE * 5 // 4 else 1
    widths = (1, 2) if are_points and not copies_b else (1, 2, 3, 4, 6, 8)
    registers = _registers(target, engine) - min(decode, 3)
    tiles = _tiles(registers, widths, asked[0], asked[1] and ceil_div(asked[1], each.n), min(vectors, 32))
    if not tiles:
        return
    cycles, rows, width = _fastest(m, vectors, ceil_div(k, each.k), tiles, blocks, (store, load, decode))
    cycles *= _distance(problem, target) * (1.5 if streams_a and blocks > 1 and block_k <= 512 else 1)
    if copies_b:
        cycles += 80 + _COPY_CYCLES[b.order] * (k + 4 if b.order in ("rows", "panels") else round_up(k, 8) + 3) * (
            n + 4
        )
    if copies_a:
        cycles += 40 + _COPY_CYCLES[a.order] * m * (k + 24 * blocks)
    yield Way(cycles, rows, width, "copied" if copies_b else "in place", engine, block_k)


def _block_rows(stride: int, problem: Problem, target: Target) -> int:
    """How many steps of K make a block, where each moves `stride` bytes on."""
    # In the eight ways of the L1 cache's sets. A stride just off a power of two crowds them as much.
    fitting = 8 * 4096 // max(gcd(stride + off, 4096) for off in (-8, -4, 0, 4, 8) if stride > 64 * abs(off))
    if stride * problem.k <= target.l2_bytes:
        return max(2 * _L1_SHARE // stride, min(fitting, 64))
    if stride * problem.k <= 24 * target.l2_bytes and stride <= 16384:  # likely in the L3 cache
        return max(_L1_SHARE // stride, min(fitting, 32))
    # From memory, each is a stream to the hardware's prefetcher, which follows only a few.
    return max(_L1_SHARE // stride, min(fitting, 8 if min(problem.m, problem.n) <= 6 else 16 if stride > 4096 else 32))


def _by_dots(problem: Problem, target: Target, a: Storage, asked: Asked) -> Iterator[Way]:
    m, n, k = problem[:3]
    engine = choose_engine(target, a.format, problem.b.format, along_k=True)
    each, fewer = engine.instruction, min(m, n)
    # The operand with fewer rows is read again and again, so a block of it stays near.
    block_k = (16384 if fewer <= 2 else max(512, 4096 // fewer)) * 4 // each.a.format.bytes
    decode = _decoding(engine)
    if not (tiles := _tiles(_registers(target, engine) - decode // 3, (1, 2, 3, 4, 6, 8), *asked, min(n, 32))):
        return
    cycles, rows, width = _fastest(
        m, n, ceil_div(k, each.k), tiles, ceil_div(k, block_k), (2, 1.5 if m > 2 else 1, decode)
    )
    cycles *= 1.4 if m > n and m * k * a.format.bytes > target.l2_bytes else 1.03  # only B is prefetched
    cycles *= _distance(problem, target)
    if k % each.k and problem.b.format.bytes < 4 and "avx512bw" not in target.features:
        cycles += 5 * n * ceil_div(m, rows)  # with no masked load, each column's tail takes a few instructions
    if a != Storage(each.a.format, "rows"):
        cycles += 40 + _COPY_CYCLES[a.order] * (m + 6 * (a.order == "columns")) * (k + 24)
    yield Way(cycles, rows, width, "dot", engine, block_k)


def _distance(problem: Problem, target: Target) -> float:
    """How much slower many tiles run because nothing brings both operands near beforehand.

    It errs on the side of panels, whose one kernel serves all such sizes.
    """
    m, n, k = problem[:3]
    if min(m, n, k) <= _FEW:
        return 1
    whole = _bytes(problem.a, problem, m * k) + _bytes(problem.b, problem, k * n)
    return 1.16 if whole <= target.l2_bytes else 1.25 if whole <= 16 * target.l2_bytes else 1.4


def _decoding(engine: Engine) -> int:
    """About how many instructions bring a vector of B to the instruction's format."""
    return 9 if is_coded(engine.b) else int(engine.b is not engine.instruction.b.format or engine.b_shift != 0)


def _registers(target: Target, engine: Engine) -> int:
    """An instruction for 16-bit integers takes one for its products, which it does not add to the sums itself."""
    return target.registers - (engine.instruction.a.format is i16)


@cache
def _tiles(registers: int, widths: tuple[int, ...], rows: int | None, width: int | None, widest: int) -> Tiles:
    """Those that fit the registers. `rows` and `width` are what was asked for, and no tile is wider than the matrix."""
    tiles = []
    for each in (width,) if width else (each for each in widths if each <= widest):
        heights = (rows,) if rows else range(1, 7 if each > 1 else 9)  # each row's address takes a register too
        if fitting := [height for height in heights if height * each + min(height, each) < registers]:
            tiles.append((fitting[-1], min(each, widest)))
    return tiles


def _fastest(
    m: int, n: int, steps: int, tiles: Tiles, ends: int, costs: tuple[float, float, int]
) -> tuple[float, int, int]:
    """The cycles, rows and width of the best tile, which takes `steps` instructions for each sum, in `ends` blocks.

    `costs` are those of finishing a sum, of reading a vector of B, and of decoding one.
    """
    best, (store, load, decode) = (float("inf"), 1, 1), costs
    for most, width in tiles:
        strips = -(-m // most)
        rows = -(-m // strips)
        sums, loads = rows * width, rows + load * width
        step = max(sums + 0.6 * decode * width, 1.15 * loads, _BUSY / _chains(sums, steps)) / 2 + 0.04 * loads
        each = steps * step + ends * (_TILE_CYCLES + sums) + sums * (store - 1)
        passes = strips if strips > 1 else 0.9  # a single one reads B evenly
        best = min(best, (passes * -(-n // width) * each, rows, width))
    return best


def _chains(sums: int, steps: int) -> int:
    return 1 if steps < 16 else 4 if sums <= 2 else 2 if sums <= 6 else 1


def _is_in_rows(problem: Problem) -> bool:
    return problem.out.column == problem.out.format.bytes or problem.n == 1


def _bytes(operand: Matrix, problem: Problem, elements: int) -> int:
    """In all its batches."""
    batches = prod(count for count, step in zip(problem.batch, operand.batch, strict=False) if step)
    return batches * elements * operand.format.bytes


def _streamed(way: Way, problem: Problem, target: Target) -> str:
    """The operand, if any, that comes from afar in more streams along K than the hardware's prefetcher follows."""
    (m, n, k), each = problem[:3], way.engine.instruction
    if n > m and way.path == "in place":
        name, other, stride, size = "b", m, problem.b.row, _bytes(problem.b, problem, k * n)
    elif problem.a.format is each.a.format and each.k == 1:
        name, other, stride, size = "a", n, problem.a.column, _bytes(problem.a, problem, m * k)
    else:
        return ""
    is_far = size > target.l2_bytes * (2 if other > 1 else 32) and other <= _FEW
    return name if is_far and abs(stride) > 128 and (other > 2 or abs(stride) <= 4096) else ""


def recipe_for(way: Way, problem: Problem, target: Target) -> Recipe:
    m, n, k = problem[:3]
    a, b, each = problem.a.storage(m, k), problem.b.storage(k, n), way.engine.instruction
    chains, size = _chains(way.rows * way.vectors, ceil_div(k, each.k)), _bytes(problem.b, problem, k * n)
    if way.path == "dot":
        run = width = way.vectors
        fetches = "b" * (1 < m <= n and size > target.l2_bytes)  # one row's plain streams, the hardware follows best
        depth = max(chains * each.k, 64 // b.format.bytes * len(fetches))  # a line of each column
    else:
        # bf16 widens fastest two vectors at a time.
        in_pairs = b.format is bf16 and each.b.format is f32 and way.vectors % 2 == 0 and n >= 2 * each.n
        run, width = min(n, each.n * (1 + in_pairs)), way.vectors * each.n if n >= each.n else n
        depth = k if way.path == "in place" and b.order == "columns" else chains * each.k
        fetches = _streamed(way, problem, target) if k > way.block_k or problem.batch else ""
    return Recipe(
        *(target, way.engine, way.path, a, b, *problem.result_storages(), problem.activation),
        heights=(way.rows,),
        width=width,
        depth=depth,
        panels=Panels(run, each.k, each.k),
        least_strips=1,
        row_unit=1,
        chains=chains,
        columns_first=way.rows < m <= n and (way.path == "dot" or (m <= _FEW and k > 8)),
        fetches=fetches,
        fetches_out=k <= _FEW and n >= 2 * width and m * n * problem.out.format.bytes > target.l2_bytes,
    )
