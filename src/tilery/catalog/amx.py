"""Intel's AMX. A layout's lane is a row of the tile. The records have the full size, 16 rows of 64 bytes."""

from dataclasses import replace
from functools import cache
from typing import Any

from tilery.catalog.operands import TILE_ROW_BYTES, TILE_ROWS, Fragment
from tilery.catalog.records import Encoding, Instruction, Intrinsic, Support
from tilery.formats import Format, bf16, f16, f32, i8, i32, u8
from tilery.layout import Layout

_NONE, _66, _F3, _F2 = range(4)


def _rows(each: Format, rows: int, columns: int) -> Fragment:
    return Fragment(each, Layout.of((rows, columns), lane=[(rows, 0, 1)], element=[(columns, 1, 1)]), "tile")


def _sized(name: str, a: Format, b: Format, m: int, n: int, k: int) -> dict[str, Any]:
    """The fields of a record that depend on its tiles' shapes."""
    # Each 32 bits of B's tile hold neighbours along K, of one column.
    run = 4 // b.bytes
    columns = Layout.of((k, n), lane=[(k // run, 0, run)], element=[(run, 0, 1), (n, 1, 1)])
    shape = [(str(size), "i16") for size in (m, 4 * n, k * a.bytes)]
    call = Intrinsic(f"llvm.x86.{name}.internal", (*shape, *((each, "x86_amx") for each in "cab")), "x86_amx")
    sums = _rows(f32 if a.is_float else i32, m, n)
    return {"a": _rows(a, m, k), "b": Fragment(b, columns, "tile"), "c": sums, "intrinsic": call, "cycles": m}


@cache
def resized(record: Instruction, m: int, n: int, k: int) -> Instruction:
    """The same instruction on smaller tiles. The tiles' configuration gives it its shape, and not its encoding."""
    if (m, n, k) == (record.m, record.n, record.k):
        return record
    return replace(record, **_sized(record.name, record.a.format, record.b.format, m, n, k))


def _product(name: str, a: Format, b: Format, feature: str, opcode: int, prefix: int, flushes: str = "") -> Instruction:
    return Instruction(
        name,
        **_sized(name, a, b, TILE_ROWS, TILE_ROW_BYTES // 4, TILE_ROW_BYTES // a.bytes),
        needs=("amx-tile", feature),
        arithmetic=flushes,
        unit="tiles",
        encoding=Encoding("VEX", opcode, prefix),
        evidence="Intel's pseudo-code" + (", for the f16 instruction of the same shape" if a is bf16 else ""),
    )


_FLUSHES = "flushes results below 2^-126"
INSTRUCTIONS = [
    _product("tdpbf16ps", bf16, bf16, "amx-bf16", 0x5C, _F3, f"reads subnormal inputs as zero and {_FLUSHES}"),
    _product("tdpfp16ps", f16, f16, "amx-fp16", 0x5C, _F2, f"reads a subnormal C as zero and {_FLUSHES}"),
    *(
        _product(f"tdpb{a.kind[0]}{b.kind[0]}d", a, b, "amx-int8", 0x5E, prefix)
        for prefix, a, b in ((_F2, i8, i8), (_F3, i8, u8), (_66, u8, i8), (_NONE, u8, u8))
    ),
]

# "rows" is memory whose index register, times its scale, is the distance between rows.
SUPPORT = [
    Support(name, ("amx-tile",), Encoding("VEX", opcode, prefix), operands, summary)
    for name, opcode, prefix, operands, summary in (
        ("ldtilecfg", 0x49, _NONE, ("memory",), "sets every tile's shape from 64 bytes, and zeroes the tiles"),
        ("sttilecfg", 0x49, _66, ("memory",), "stores every tile's shape in 64 bytes"),
        ("tilerelease", 0x49, _NONE, (), "returns the tiles to their initial, unconfigured state"),
        ("tilezero", 0x49, _F2, ("tile",), "zeroes a tile"),
        ("tileloadd", 0x4B, _F2, ("tile", "rows"), "loads a tile; the scaled index is the stride of its rows"),
        ("tileloaddt1", 0x4B, _66, ("tile", "rows"), "loads a tile that will not be read again soon"),
        ("tilestored", 0x4B, _F3, ("rows", "tile"), "stores a tile; the scaled index is the stride of its rows"),
    )
]

# Mnemonics of the AMX extensions that no target has, by how they start, so that a refusal can say why.
LATER = {
    "amx-complex": ("tcmm",),
    "amx-fp8": ("tdpbf8", "tdpbhf8", "tdphbf8", "tdphf8"),
    "amx-tf32": ("tmmultf32",),
    "amx-movrs": ("tileloaddrs",),
    "amx-avx512": ("tilemovrow", "tcvtrow"),
}
