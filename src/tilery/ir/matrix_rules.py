"""What makes a matrix operation legal: its operands' types, and its target."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tilery.catalog import Instruction, Target, instructions
from tilery.catalog.operands import TILE_ELEMENTS, TILE_ROW_BYTES, TILE_ROWS, TileFormat
from tilery.catalog.records import OPERANDS
from tilery.errors import TileryError
from tilery.formats import f32, i64, pointer, tf32
from tilery.ir.nodes import Function, Type

Types = Sequence[Type]
TILE_OPERATIONS = ("tile_zero", "tile_load", "tile_store")
_ROWS = [Type(pointer), Type(i64)]  # the first row, and the bytes from each row to the next


@lru_cache(maxsize=256)
def _signature(instruction: Instruction) -> tuple[list[Type], Type]:
    return [Type(*each.carrier) for each in instruction.inputs.values()], Type(*instruction.result.carrier)


def _fits(given: Type, wanted: Type) -> bool:
    # A tf32 engine takes f32 as it is, and ignores its low 13 bits.
    return given == wanted or (wanted.format is tf32 and given == Type(f32, wanted.width))


def _takes(instruction: Instruction, types: Types) -> bool:
    wanted = _signature(instruction)[0]
    return types == wanted or (len(types) == len(wanted) and all(map(_fits, types, wanted, strict=True)))


def mma(types: Types, instruction: Instruction) -> Type:
    if not isinstance(instruction, Instruction):
        raise TileryError("needs a record from tilery.instruction")
    wanted, result = _signature(instruction)
    if not _takes(instruction, types):
        raise TileryError(f"needs fragments {wanted} for {instruction.name}")
    return result


class TileLoad(NamedTuple):
    format: TileFormat
    streaming: bool = False  # it will not be read again soon, so it should displace little in the L1 cache

    def __str__(self) -> str:
        return f"{self.format}{', streaming' * self.streaming}"


def tile_zero(types: Types, format: TileFormat) -> Type:
    if types or not isinstance(format, TileFormat) or format.element not in TILE_ELEMENTS:
        raise TileryError(f"needs a format that tiles hold: {', '.join(each.name for each in TILE_ELEMENTS)}")
    rows, size = format.extent
    if not (1 <= rows <= TILE_ROWS and 4 <= size <= TILE_ROW_BYTES) or size % 4:
        raise TileryError(
            f"needs 1 to {TILE_ROWS} rows of 4, 8 and so on to {TILE_ROW_BYTES} bytes, not {rows} of {size} ({format})"
        )
    return Type(format)


def tile_load(types: Types, load: TileLoad) -> Type:
    if list(types) != _ROWS or not (isinstance(load, TileLoad) and isinstance(load.streaming, bool)):
        raise TileryError("needs a pointer, an i64 stride, and True or False for streaming")
    return tile_zero([], load.format)


def tile_store(types: Types, _: None) -> None:
    if list(types[1:]) != _ROWS or not isinstance(types[0].format, TileFormat):
        raise TileryError("needs a tile register, a pointer and an i64 stride")


def verify_tiles(target: Target, user: str) -> None:
    if "amx-tile" not in target.features:
        raise TileryError(f"{user} needs AMX, which {target.name} lacks; sapphirerapids and graniterapids have it")


def verify_mma(function: Function, types: Types, instruction: Instruction) -> None:
    """Refuse an `mma` that this function cannot run, naming the nearest thing that it can."""
    target = function.target
    if not isinstance(instruction, Instruction):
        raise TileryError(f"mma needs a record from tilery.instruction, not {type(instruction).__name__}")
    if not instruction.runs_on(target):
        from tilery.catalog.lookup import unavailable

        raise unavailable(instruction, target)
    if instruction.settings:
        from tilery.catalog.lookup import check_settings

        check_settings(instruction)
    if instruction.unit == "warpgroup" and function.threads % instruction.lanes:
        raise TileryError(
            f"{instruction.name} takes {instruction.lanes} threads at once, but this kernel has {function.threads}; "
            f"trace it with waves={instruction.lanes // target.wave}, or use mma.sync"
        )
    if not _takes(instruction, types):
        raise TileryError(f"{_mismatch(instruction, types)}; {_alternative(target, instruction, types)}")


def _mismatch(instruction: Instruction, types: Types) -> str:
    names, wanted = [OPERANDS[name] for name in instruction.inputs], _signature(instruction)[0]
    if len(types) != len(wanted):
        return f"{instruction.name} takes {len(wanted)} operands ({', '.join(names)}), not {len(types)}"
    name, given, type = next(each for each in zip(names, types, wanted, strict=True) if not _fits(*each[1:]))
    what = "fragment width" if given.format is type.format else "accumulator type" if name == "C" else "type"
    fragment = instruction.operands[name]
    packing = f" (its {fragment.format} elements, packed into registers)" if fragment.passing == "words" else ""
    return f"wrong {what} for {name} of {instruction.name}: each lane must give {type}{packing}, not {given}"


def _alternative(target: Target, instruction: Instruction, types: Types) -> str:
    from tilery.catalog.lookup import nearest

    def has_formats(each: Instruction) -> bool:
        wanted = _signature(each)[0]
        return _takes(each, [Type(given.format, type.width) for given, type in zip(types, wanted, strict=False)])

    if exact := nearest(instruction, (each for each in instructions(target) if _takes(each, types))):
        return f"{exact!r} takes these operands"
    other = nearest(instruction, filter(has_formats, instructions(target)))
    if other is None:
        return f"no instruction of {target.name} takes these types, so convert them"
    return f"on {target.name}, {other.name} takes {_signature(other)[0]}"
