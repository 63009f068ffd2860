"""Which lanes of a wave share a pass through the banks of a GPU's shared memory."""

from functools import cache

from tilery.catalog.targets import Target

BANK_BYTES, WIDEST = 4, 16
# Within 32 lanes, the groups of four that CDNA serves together in a 16-byte read, by its number of banks.
_QUADS = {32: ((0, 5), (1, 4), (2, 7), (3, 6)), 64: ((0, 3, 5, 6), (1, 2, 4, 7))}


@cache
def phases(target: Target, size: int, reads: bool) -> tuple[list[list[int]], int]:
    """The lanes that share each pass through the banks, and how many pieces of `size` bytes the banks hold."""
    banks = 64 if reads and "cdna4" in target.features else 32
    slots, lanes = banks * BANK_BYTES // size, list(range(target.wave))
    if reads and size == WIDEST and target.features[0].startswith("cdna"):
        quads = [half + quad for half in (0, 8) for group in _QUADS[banks] for quad in group]
        lanes = [4 * quad + lane for quad in quads for lane in range(4)]
    return [lanes[first : first + slots] for first in range(0, target.wave, slots)], slots
