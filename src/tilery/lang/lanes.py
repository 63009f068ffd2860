"""How the lanes of a program work together. On a CPU, whose programs have one lane, these do nothing."""

from tilery.errors import TileryError
from tilery.formats import UNSIGNED, pointer, u32
from tilery.ir import Value
from tilery.lang.context import builder
from tilery.lang.shuffling import gather
from tilery.lang.tile import Index, Tile, scalar


def barrier(scope: str = "workgroup", memory: str = "all") -> None:
    """Wait for every lane of the "workgroup" or "wave", and see what they stored in "all" memory or in "scratch".

    Without one, no lane may touch what another has stored, even in the same wave. A barrier for
    scratch alone lets loads from global memory stay in flight.
    """
    builder().effect("barrier", detail=(scope, memory))


def keep_order() -> None:
    """Ask the compiler to move no instruction across this point. Only AMD's heeds it."""
    builder().effect("keep_order")


def exchange(tile: Tile, lane: Index) -> Tile:
    """The registers of `tile` as `lane` of this wave holds them, counting modulo the wave's size."""
    if tile.format is pointer or tile.format.bits % 8:
        raise TileryError(f"lanes exchange numbers of whole bytes, not {tile.format}")
    return Tile(tile.layout, (_exchanged(value, scalar(lane).value) for value in tile.values))


def _exchanged(value: Value, lane: Value) -> Value:
    """The hardware moves 32 bits at a time, so the register is padded to whole words and cut up."""
    emit, (format, width) = builder().value, value.type
    bits = emit("bitcast", value, detail=UNSIGNED[format.bits])
    padding = -width % max(32 // format.bits, 1)
    words = emit("bitcast", emit("shuffle", bits, detail=(*range(width), *[0] * padding)), detail=u32)
    moved = [emit("exchange", emit("shuffle", words, detail=(at,)), lane) for at in range(words.type.width)]
    joined = emit("bitcast", gather([[(word, 0) for word in moved]])[0], detail=bits.type.format)
    return emit("bitcast", emit("shuffle", joined, detail=tuple(range(width))), detail=format)
