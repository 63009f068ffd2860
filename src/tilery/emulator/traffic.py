"""Bank conflicts and global-memory transactions of one load or store on a GPU."""

from functools import lru_cache

import numpy as np

from tilery.catalog import Target
from tilery.catalog.banks import BANK_BYTES, WIDEST, phases
from tilery.emulator.cohort import Cohort
from tilery.emulator.statistics import Traffic
from tilery.emulator.values import Lanes
from tilery.emulator.watcher import REGION_SHIFT
from tilery.ir import Op


def segment_bytes(target: Target) -> int:
    """NVIDIA's sector, or a line of AMD's first cache."""
    return 32 if target.architecture == "nvidia" else 64 if target.features[0] in ("cdna1", "cdna2") else 128


def count_traffic(cohort: Cohort, op: Op, addresses: Lanes, counts: Lanes, alignment: int) -> None:
    launch, target = cohort.launch, cohort.launch.function.target
    traffic = launch.statistics.by_line.setdefault(op.line, Traffic())
    shape = max(len(addresses), len(counts)), cohort.threads, 1
    alike = cohort.programs // shape[0]  # programs that do the very same
    addresses, counts = (np.broadcast_to(each, shape).reshape(-1, cohort.wave) for each in (addresses, counts))
    local = np.where(addresses >> REGION_SHIFT >= launch.first_scratch, counts, 0)
    if size := int(local.sum()):
        traffic.scratch_bytes += alike * size
        piece = min(alignment, WIDEST)
        traffic.bank_conflicts += alike * _conflicts(
            target, piece, op.name != "store", addresses.tobytes(), local.tobytes()
        )
    counts = counts - local
    if size := int(counts.sum()):
        traffic.global_bytes += alike * size
        traffic.global_transactions += alike * _segments(addresses, counts, segment_bytes(target))


def _distinct(numbers: Lanes) -> tuple[Lanes, Lanes]:
    """Each row sorted, and flags for the first of each value that is not negative."""
    ordered = np.sort(numbers)
    return ordered, np.diff(ordered, prepend=-1) > 0


def _segments(addresses: Lanes, counts: Lanes, size: int) -> int:
    shift = size.bit_length() - 1
    first, last = addresses >> shift, addresses + counts - 1 >> shift
    spans = np.where(counts > 0, last - first + 1, 0)
    touched = [np.where(spans > at, first + at, -1) for at in range(spans.max())]
    return int(np.count_nonzero(_distinct(np.concatenate(touched, 1))[1]))


@lru_cache(maxsize=1024)  # a main loop repeats its addresses
def _conflicts(target: Target, piece: int, reads: bool, address_bytes: bytes, count_bytes: bytes) -> int:
    """An access moves in pieces as wide as its alignment. Lanes that touch the same word share it."""
    size = max(piece, BANK_BYTES)
    lanes, slots = phases(target, size, reads)
    addresses, counts = (
        np.frombuffer(each, np.int64).reshape(-1, target.wave)[:, lanes] for each in (address_bytes, count_bytes)
    )
    offsets = np.arange(0, counts.max(), piece).reshape(-1, 1, 1, 1)
    words, fresh = _distinct(np.where(offsets < counts, (addresses + offsets) // size, -1).reshape(-1, len(lanes[0])))
    banks = np.arange(len(words))[:, None] * slots + words % slots
    passes = np.bincount(banks[fresh], minlength=len(words) * slots).reshape(-1, slots).max(1)
    return int(np.maximum(passes - 1, 0).sum())
