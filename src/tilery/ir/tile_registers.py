"""Checks that a kernel's AMX tiles fit the registers.

No instruction copies a tile. LLVM makes copies through memory without saying so, and in nested loops it can crash
on them. So a product's C and D, and all that one variable holds in a loop or branch, must fit one register.
"""

from collections.abc import Iterator

from tilery.catalog.operands import TILE_REGISTERS, TileFormat
from tilery.errors import TileryError
from tilery.ir.nodes import Block, Function, Op, Value


def verify_tile_registers(function: Function) -> None:
    registers = _Registers(function.body)
    registers.follow(function.body)
    shapes = [each.type.format.extent for each in registers.held if isinstance(each.type.format, TileFormat)]
    # A register keeps one shape throughout a kernel. With several shapes LLVM cannot always spill, and then aborts.
    if len(set(shapes)) > 1 and len(shapes) > TILE_REGISTERS:
        raise TileryError(
            f"{function.name} has tiles of several shapes, and so may have only {TILE_REGISTERS} tiles in all, "
            f"not {len(shapes)}; pad them to one shape, or reuse a tile in a loop"
        )


def _tiles(values: tuple[Value, ...] | list[Value]) -> list[Value]:
    return [each for each in values if isinstance(each.type.format, TileFormat)]


def _carried(op: Op, body: Block) -> Iterator[tuple[Value, Value, Value, Value]]:
    """For each tile that a loop or branch carries: its values before, at the body's start and end, and after."""
    before = _tiles(op.operands)
    return zip(before, _tiles(body.params) or before, _tiles(body.yields), _tiles(op.results), strict=True)


class _Registers:
    def __init__(self, body: Block) -> None:
        self.shared: dict[Value, Value] = {}  # leads from each value to the one that stands for its register
        self.same: dict[Value, Value] = {}  # other names for a tile that a loop only reads
        self.held: dict[Value, Value] = {}  # what each register holds now
        self._join(body)

    def register(self, value: Value) -> Value:
        while value in self.shared:
            value = self.shared[value]
        return value

    def _share(self, first: Value, *others: Value) -> None:
        for other in others:
            if self.register(other) is not self.register(first):
                self.shared[self.register(other)] = self.register(first)

    def _join(self, block: Block) -> None:
        for op in block.ops:
            if op.name == "mma" and _tiles(op.results):
                self._share(op.operands[2], *op.results)
            if op.body:
                for before, start, end, after in _carried(op, op.body):
                    self._share(before, start, end, after)
                    if end is start:
                        self.same[start] = self.same[after] = self.same.get(before, before)
                self._join(op.body)

    def _read(self, values: list[Value]) -> None:
        if any(self.held[self.register(each)] is not self.same.get(each, each) for each in values):
            raise TileryError(
                "a tile is used after a product or an assignment has overwritten its register, and AMX cannot copy "
                "one; give each Variable a tile of its own, and use tile_store and tile_load to keep a copy"
            )

    def _write(self, values: list[Value]) -> None:
        self.held.update((self.register(each), self.same.get(each, each)) for each in values)

    def follow(self, block: Block) -> None:
        for op in block.ops:
            self._read(tiles := _tiles(op.operands))
            if op.name == "mma" and len(set(map(self.register, tiles))) < len(tiles):
                raise TileryError(f"{op.detail.name} needs three different tile registers; load the tile twice")
            if op.body:
                for _ in range(1 if op.name == "when" else 2):  # the second round sees what the first overwrote
                    self._write(_tiles(op.body.params))
                    self.follow(op.body)
                    self._read(_tiles(op.body.yields))
            self._write(_tiles(op.results))
