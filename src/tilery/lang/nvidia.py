"""NVIDIA's own operations, as `lang.nvidia`. Each is one PTX instruction; the emulator holds kernels to its rules."""

from tilery.catalog import Instruction
from tilery.catalog.nvidia import quads
from tilery.errors import TileryError
from tilery.formats import Format, boolean, u64
from tilery.ir import Type, constant
from tilery.ir.nvidia_rules import TensorMap, Wgmma
from tilery.lang.context import builder
from tilery.lang.tile import Index, Tile, scalar, wrap
from tilery.layout import Layout

__all__ = [
    "TensorMap", "admit_next", "await_previous", "claim_registers", "cluster_barrier", "copy_async", "copy_commit",
    "copy_wait", "descriptor", "fma_pairs", "limit_registers", "load_matrices", "mbarrier_arrive", "mbarrier_arrive_at",
    "mbarrier_init", "mbarrier_wait", "proxy_fence", "release_registers", "stop", "store_commit", "store_wait",
    "tensor_load", "tensor_store", "wgmma", "wgmma_commit", "wgmma_fence", "wgmma_read", "wgmma_wait", "wgmma_zeros",
]  # fmt: skip

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


def load_matrices(row: Tile, count: int = 4, transposed: bool = False) -> Tile:
    """ldmatrix: `count` 8x8 matrices of 16-bit elements from scratch, as a lanes x count tile of u32.

    Lanes 8i to 8i+7 give the rows of matrix i, each 16 aligned bytes. Lane 4r+c gets elements 2c
    and 2c+1 of row r, or if `transposed`, of column r.
    """
    words = builder().value("load_matrices", row.value, detail=(count, bool(transposed)))
    return Tile(Layout.of((32, count), lane=[(32, 0, 1)], element=[(count, 1, 1)]), [words])


def fma_pairs(a: Tile, b: Tile, c: Tile, format: Format) -> Tile:
    """a * b + c in both halves of u32 registers, as f16 or bf16. Each register is one word."""
    registers = zip(a.values, b.relayout(a.layout).values, c.relayout(a.layout).values, strict=True)
    return Tile(a.layout, [builder().value("fma_pairs", *each, detail=format) for each in registers])


def copy_async(to: Tile, source: Tile, size: int, count: Index | None = None) -> None:
    """cp.async: start copying `size` aligned bytes to scratch. Past the first `count`, zeros are written instead."""
    counts = () if count is None else (scalar(count).value,)
    builder().effect("copy_async", to.value, source.value, *counts, detail=size)


def copy_commit() -> None:
    """Make a group of the copies that this lane has started since the last."""
    builder().effect("copy_commit")


def copy_wait(groups: int = 0) -> None:
    """Wait for all but this lane's newest `groups`. Other lanes see the data only after a barrier as well."""
    builder().effect("copy_wait", detail=groups)


def mbarrier_init(mbarrier: Tile, arrivals: int) -> None:
    """Make 8 aligned bytes of scratch an mbarrier, in its first phase, which is even. One lane does this."""
    builder().effect("mbarrier_init", mbarrier.value, detail=arrivals)


def mbarrier_arrive(mbarrier: Tile, expect_bytes: int = 0) -> None:
    """One arrival for each lane that runs this. The phase also waits for `expect_bytes` more from `tensor_load`."""
    builder().effect("mbarrier_arrive", mbarrier.value, detail=expect_bytes)


def mbarrier_wait(mbarrier: Tile, odd: Tile | bool) -> None:
    """Wait until the current phase is not of this parity. On a new mbarrier, an odd phase counts as over."""
    builder().effect("mbarrier_wait", mbarrier.value, scalar(odd, boolean).value)


def mbarrier_arrive_at(mbarrier: Tile, rank: Index) -> None:
    """Arrive at the mbarrier that has this address in one of the cluster's workgroups, which must not end first."""
    builder().effect("mbarrier_arrive_at", mbarrier.value, scalar(rank).value)


def tensor_load(
    to: Tile, mbarrier: Tile, tensor: Tile, map: TensorMap, *corner: Index, multicast: bool = False
) -> None:
    """TMA: start copying one box of the parameter `tensor` to scratch, with zeros for what is outside the tensor.

    With `multicast`, each workgroup of the cluster gets it at the same address, counted by its own mbarrier.
    """
    name, coordinates = "tensor_multicast" if multicast else "tensor_load", (scalar(each).value for each in corner)
    builder().effect(name, to.value, mbarrier.value, tensor.value, *coordinates, detail=map)


def tensor_store(source: Tile, tensor: Tile, map: TensorMap, *corner: Index) -> None:
    """TMA: start copying one box from scratch to the parameter `tensor`, but for what is outside the tensor."""
    builder().effect("tensor_store", source.value, tensor.value, *(scalar(each).value for each in corner), detail=map)


def store_commit() -> None:
    """Make a group of the tensor stores that this lane has started since the last."""
    builder().effect("store_commit")


def store_wait(groups: int = 0) -> None:
    """Wait until all but this lane's newest `groups` have been read from scratch. The workgroup must not end first."""
    builder().effect("store_wait", detail=groups)


def proxy_fence() -> None:
    """Let wgmma and tensor_store see the plain stores to scratch that are ordered before this."""
    builder().effect("proxy_fence")


def cluster_barrier(workgroups: int) -> None:
    """A barrier for so many consecutive workgroups. A kernel that has one is launched in clusters of that size.

    A workgroup's rank in its cluster is `program_id() % workgroups`.
    """
    builder().effect("cluster_barrier", detail=workgroups)


def await_previous() -> None:
    """Wait for the stream's earlier work. A kernel that has this may start before that work has ended.

    So until then it must write no global memory, and read only what no kernel changes.
    """
    builder().effect("await_previous")


def admit_next() -> None:
    """Once every workgroup has run this or ended, the stream's next kernel may start, if it has `await_previous`."""
    builder().effect("admit_next")


def descriptor(start: Tile, leading: int, stride: int, swizzle: int = 0) -> Tile:
    """How wgmma finds a factor in scratch, from PTX's two byte offsets. Add bytes // 16 to move its start."""
    if swizzle not in _SWIZZLE_CODES or any(each % 16 or not 0 <= each < 1 << 18 for each in (leading, stride)):
        raise TileryError("a descriptor takes multiples of 16 below 2^18, and a swizzle of 0, 32, 64 or 128 bytes")
    address = wrap(builder().value("scratch_address", start.value))
    return (address & 0x3FFFF) >> 4 | scalar(leading << 12 | stride << 28 | _SWIZZLE_CODES[swizzle] << 62, u64)


def wgmma_zeros(instruction: Instruction) -> Tile:
    """An accumulator for `wgmma`. Loops and branches can carry it, and only `wgmma_read` gives its elements."""
    return wrap(builder().value("wgmma_hold", constant(Type(*instruction.c.carrier), 0)))


def wgmma(
    instruction: Instruction,
    a: Tile,
    b: Tile,
    sums: Tile,
    transposed: tuple[bool, bool] = (False, False),
    accumulates: bool = True,
) -> Tile:
    """Start adding the product of two descriptors' matrices to `sums`, or unless it `accumulates`, replacing them."""
    detail = Wgmma(instruction, *map(bool, (*transposed, accumulates)))
    return wrap(builder().value("wgmma", a.value, b.value, sums.value, detail=detail))


def wgmma_read(sums: Tile, start: int, stop: int) -> Tile:
    """This wave's 16 rows of some columns, in whole eights. The last wgmma into `sums` must have been waited for."""
    if start % 8 or stop % 8 or stop <= start:
        raise TileryError(f"an accumulator is read in whole eights of columns, not from {start} to {stop}")
    pieces = [builder().value("wgmma_read", sums.value, detail=at) for at in range(start // 8, stop // 8)]
    return Tile(quads(16, 8, 2).tiled((16, stop - start)), pieces)


def wgmma_fence() -> None:
    """Needed between making or reading an accumulator and the next `wgmma`."""
    builder().effect("wgmma_fence")


def wgmma_commit() -> None:
    """Make a group of the wgmmas started since the last."""
    builder().effect("wgmma_commit")


def wgmma_wait(groups: int = 0) -> None:
    """Wait for all but the newest `groups`. Until then, their factors in scratch must not change."""
    builder().effect("wgmma_wait", detail=groups)


def stop() -> None:
    """End the lanes that run this. A warpgroup that has released registers must not run on into others' code."""
    builder().effect("stop")


def limit_registers(most: int) -> None:
    """Hold each thread of the kernel to so many, so that more workgroups fit a multiprocessor."""
    builder().effect("limit_registers", detail=most)


def release_registers(keep: int) -> None:
    """Give up all but `keep` registers of each thread of this warpgroup."""
    builder().effect("release_registers", detail=keep)


def claim_registers(total: int) -> None:
    """Wait until others have released enough for each thread of this warpgroup to have `total`."""
    builder().effect("claim_registers", detail=total)
