"""Bringing a lane's run of elements from the form in which they are stored to the instruction's."""

import struct

from tilery import lang as tl
from tilery.formats import Format, bf16, f16, f32, tf32
from tilery.kernels import codes
from tilery.kernels.gpu import pairs
from tilery.kernels.gpu.engines import Side
from tilery.kernels.gpu.words import pick, recast


def converted(stored: tl.Tile, side: Side, is_packed: bool) -> tl.Tile:
    """Words for shared memory. If `is_packed`, narrow codes lie end to end; else each has a byte."""
    element, to = side.stored.element, side.format
    if element is to and to.bits >= 8:
        return recast(stored, tl.u32)
    if side.shift:
        return recast(stored, tl.u32) ^ 0x80808080
    if element is to and side.slot:  # sm_120 wants 6 bits at the bottom of a byte, and 4 bits two places up
        spread = recast(_unpacked(stored, to.bits) if is_packed else stored, tl.u32)
        return (spread & ((1 << to.bits) - 1) * 0x01010101) << 6 - to.bits
    if element is to:
        packed = stored if is_packed else _packed(recast(stored, tl.u32), to.bits)
        return recast(packed, tl.u32) if to.bits == 4 else _padded(recast(packed, tl.u32))
    if is_packed and element.bits < 8:
        stored = _unpacked(stored, element.bits)
    return recast(_values(recast(stored, codes.container(element)), element, to), tl.u32)


def _padded(words: tl.Tile) -> tl.Tile:
    """Eight words for the six of each block of 6-bit codes. Nothing uses the last two."""
    return pick([words], [block + word for block in range(0, words.shape[0], 6) for word in (*range(6), 4, 5)])


def _packed(words: tl.Tile, bits: int) -> tl.Tile:
    """Codes end to end, from a byte each: pairs close up, then fours, and the empty bytes are dropped."""
    for kept, slot, copies in ((bits, 8, 0x10001), (2 * bits, 16, 1)):
        mask = ((1 << kept) - 1) * copies
        words = words & mask | words >> slot - kept & mask << kept
    return pick([recast(words, tl.u8)], [at for at in range(4 * words.shape[0]) if at % 4 < bits // 2])


def _unpacked(stored: tl.Tile, bits: int) -> tl.Tile:
    """A byte for each code, with anything above it."""
    if bits == 4:
        words, count = recast(stored, tl.u32), stored.shape[0] * stored.format.bytes
        return pick([recast(words, tl.u8), recast(words >> 4, tl.u8)], _alternating(count))
    octets = recast(stored, tl.u8)
    words = recast(pick([octets], [at + byte for at in range(0, octets.shape[0], 3) for byte in (0, 1, 2, 2)]), tl.u32)
    words = words & 0xFFFF | words << 4 & 0xFFFF0000
    return words & 0x00FF00FF | words << 2 & 0xFF00FF00


def _alternating(count: int) -> list[int]:
    return [at + count * which for at in range(count) for which in (0, 1)]


def _values(stored: tl.Tile, element: Format, to: Format) -> tl.Tile:
    if element.bits == 4 and to.bits == 16 and tl.target().architecture == "amd":
        return _looked_up(stored, element, to)
    if pairs.can_decode(element, to, tl.target()) and stored.shape[0] % 2 == 0:
        return pairs.decoded(recast(recast(stored, tl.u8).to(tl.u16), tl.u32), element, to, 1)
    if to is tf32:
        return _rounded_to_tf32(codes.decode(stored, element, f32))
    if to is bf16 and bf16.holds(element):  # exact, so the upper half of an f32 is all of it
        halves = recast(codes.decode(stored, element, f32), tl.u16)
        return pick([halves], range(1, halves.shape[0], 2))
    return codes.decode(stored, element, to)


def _looked_up(nibbles: tl.Tile, element: Format, to: Format) -> tl.Tile:
    """Each byte of the 16-bit values from a table of its own, which AMD's byte permute reads four at a time."""
    patterns = [struct.pack("<e" if to is f16 else "<f", value)[-2:] for value in element.values()]
    low, high = (tl.lookup(nibbles, [pattern[byte] for pattern in patterns]) for byte in (0, 1))
    return pick([low, high], _alternating(nibbles.shape[0]))


def _rounded_to_tf32(x: tl.Tile) -> tl.Tile:
    """To nearest even. The instruction alone would cut the low bits off."""
    bits = x.bitcast(tl.u32)
    return tl.where(x != x, 0x7FC00000, bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000)
