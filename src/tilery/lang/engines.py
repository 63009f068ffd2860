"""Single matrix instructions on operands as the hardware holds them, and AMX's tile registers."""

from dataclasses import replace
from functools import lru_cache

from tilery.catalog import Instruction
from tilery.catalog.operands import TILE_ROW_BYTES, TILE_ROWS, TileFormat, tile_format
from tilery.errors import TileryError
from tilery.formats import Format
from tilery.ir import Value
from tilery.ir.matrix_rules import TileLoad, verify_mma
from tilery.lang.context import builder
from tilery.lang.tile import SCALAR, Tile, scalar, wrap
from tilery.lang.view import View
from tilery.layout import Layout


@lru_cache(maxsize=256)
def operand_layout(instruction: Instruction, operand: str) -> Layout:
    """The layout in which `issue` takes an operand. Packed ones are a lanes x registers matrix of u32."""
    fragment = instruction.operands[instruction.operand(operand)]
    if fragment.passing == "words":
        lanes, registers = instruction.lanes, fragment.registers
        return Layout.of((lanes, registers), lane=[(lanes, 0, 1)], element=[(registers, 1, 1)])
    return fragment.layout if fragment.passing == "vector" else SCALAR


def issue(instruction: Instruction, a: Tile, b: Tile, c: Tile, **others: Tile) -> Tile:
    """D, from one instruction of any kind. `others` are its `index`, `scale_a` and `scale_b`."""
    tiles = {"a": a, "b": b, "c": c, **others}
    if not isinstance(instruction, Instruction):
        raise TileryError(f"issue needs a record from tilery.instruction, not {type(instruction).__name__}")
    if set(tiles) != set(instruction.inputs) or not all(isinstance(tile, Tile) for tile in tiles.values()):
        raise TileryError(f"{instruction.name} takes a tile for each of {', '.join(instruction.inputs)}, and no more")
    if instruction.unit == "tiles":
        instruction = _for_tiles(instruction, a.format, c.format)
    verify_mma(builder().function, [tiles[name].values[0].type for name in instruction.inputs], instruction)
    values = {name: tiles[name].relayout(operand_layout(instruction, name)).values[0] for name in instruction.inputs}
    if instruction.scale_a and "op_sel" not in instruction.settings and "op_sel_hi" not in instruction.settings:
        instruction = _selecting_bytes(instruction, values)
    return Tile(operand_layout(instruction, "D"), [builder().value("mma", *values.values(), detail=instruction)])


def _selecting_bytes(instruction: Instruction, values: dict[str, Value]) -> Instruction:
    """A scale that was shifted down by whole bytes is read where it was instead, if op_sel can pick it there."""
    if instruction.modifiers[0].name != "op_sel":
        return instruction
    picked = []
    for name in ("scale_a", "scale_b"):
        source = values[name].source
        shift = source.operands[1].literal if source and source.name == "shr" else None
        picked.append(shift // 8 if shift in (8, 16, 24) else 0)
        if source and picked[-1]:
            values[name] = source.operands[0]
    return _with_bytes(instruction, *picked)


@lru_cache(maxsize=256)
def _with_bytes(instruction: Instruction, a: int, b: int) -> Instruction:
    chosen = {"op_sel": a % 2 + b % 2 * 2, "op_sel_hi": a // 2 + b // 2 * 2}
    return replace(instruction, settings={**instruction.settings, **chosen}) if a or b else instruction


def _for_tiles(instruction: Instruction, a: Format, c: Format) -> Instruction:
    """An AMX instruction takes its M and N from C's tile, and its K from A's."""
    from tilery.catalog.amx import resized

    if not (isinstance(a, TileFormat) and isinstance(c, TileFormat)):
        return instruction
    return resized(instruction, c.shape[0], c.extent[1] // 4, a.extent[1] // instruction.a.format.bytes)


def tile_zero(format: Format, shape: tuple[int, int] | None = None) -> Tile:
    """An AMX tile register of zeros, by default 16 rows of 64 bytes. Only `issue` and `tile_store` can read it."""
    return wrap(builder().value("tile_zero", detail=_format(format, shape)))


def tile_load(view: View, shape: tuple[int, int] | None = None, streaming: bool = False) -> Tile:
    """An AMX tile register, from the start of `view`. `streaming` says that it will not be read again soon."""
    format = _format(view.format, shape)
    return wrap(builder().value("tile_load", *_rows(view, format), detail=TileLoad(format, bool(streaming))))


def tile_store(view: View, tile: Tile) -> None:
    if not isinstance(tile.format, TileFormat) or tile.format.element is not view.format:
        raise TileryError(f"tile_store needs a tile register of {view.format} for this view, not {tile.format}")
    builder().effect("tile_store", tile.value, *_rows(view, tile.format))


def _format(element: Format, shape: tuple[int, int] | None) -> TileFormat:
    if shape is None:
        return tile_format(element, (TILE_ROWS, TILE_ROW_BYTES // element.bytes))
    if not (isinstance(shape, tuple) and [type(each) for each in shape] == [int, int]):
        raise TileryError(f"a tile register's shape is two ints that are known while tracing, not {shape!r}")
    return tile_format(element, shape)


def _rows(view: View, format: TileFormat) -> tuple[Value, Value]:
    if len(view.shape) != 2 or not isinstance(view.strides[1], int) or view.strides[1] != view.format.bytes:
        raise TileryError(
            f"a tile register moves a matrix whose inner stride is one element, {view.format.bytes} bytes"
        )
    small = any(isinstance(own, int) and own < least for own, least in zip(view.shape, format.shape, strict=True))
    if small or any(blocking.size > 1 for blocking in view.blocking):
        raise TileryError(f"a {format} moves a whole {format.shape} matrix of an unblocked view; give a smaller shape")
    return view.pointer.value, scalar(view.strides[0]).value
