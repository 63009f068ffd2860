"""A block of a quantized operand, and the quickest way from its bytes to an instruction's operands."""

import struct
from dataclasses import dataclass, field, replace
from functools import cache, reduce

from tilery import lang as tl
from tilery.formats import Format
from tilery.kernels import codes
from tilery.kernels.cpu.planes import NIBBLE_KS
from tilery.kernels.problem import Coding
from tilery.scaled_formats import WHOLE, Scale

Ks = tuple[int, ...]
Piece = tuple[Ks, tl.Tile]  # some rows of a round, and which they are


def round_depth(element: Format) -> int:
    """How much of K is decoded at a time."""
    return 16 if element.bits == 6 else 8


def integer_order(element: Format) -> Ks:
    """The order in which `Codes.integers` gives a round's rows."""
    return NIBBLE_KS[::2] + NIBBLE_KS[1::2] if element.bits == 4 else tuple(range(round_depth(element)))


@cache
def ordinary_codes(element: Format) -> tuple[bool, ...]:
    """Which codes the quick routes decode rightly. An operand with any other takes the careful one."""
    if element.specials == "ieee":  # e5m2, which is the upper half of an f16
        return (True,) * 256
    return tuple(abs(value) < 2**15 for value in element.values())


def _bf16_bits(value: float) -> int:
    return int(struct.unpack("I", struct.pack("f", value))[0] >> 16)


def _lanes() -> int:
    return tl.target().vector_bytes // 4


def _interleaved(rows: int, columns: int) -> tl.Layout:
    """Each column's `rows` elements fill one 32-bit lane."""
    return tl.Layout.of((rows, _lanes()), element=[(rows, 0, 1), (_lanes(), 1, 1)]).tiled((rows, columns))


@dataclass(frozen=True)
class Codes:
    coding: Coding
    planes: list[tl.View]
    buffer: tl.Tile = field(default_factory=lambda: tl.scratch(2048))  # for one round, as f16

    def __getitem__(self, key: tuple[slice, slice]) -> Codes:
        """Some of the columns."""
        return replace(self, planes=[plane[key] for plane in self.planes])

    @property
    def element(self) -> Format:
        return self.coding.format.element

    @property
    def unit(self) -> float:
        """What `floats` must be multiplied by to give the elements."""
        if self.element.is_integer:
            return 0.25 if self.element.bits == 6 else 1
        through_f16 = self.element.bits > 4 and self.coding.group == 1 and not self.coding.special
        return codes.half_unit(self.element) if through_f16 else 1

    def scale(self, k: tl.Index, columns: int) -> tl.Tile | None:
        """The product of the scales at `k`, apart from those of whole columns."""
        return self._product(self.coding.format.scales, 1, k, columns)

    def offset(self, k: tl.Index, columns: int) -> tl.Tile | None:
        return self._product(self.coding.format.offsets, 1 + len(self.coding.format.scales), k, columns)

    def with_column_scales(self, tile: tl.Tile) -> tl.Tile:
        for plane, level in enumerate(self.coding.format.scales, 1):
            if level.span == WHOLE:
                scale = self._level(level, plane, 0, tile.shape[1])
                tile = tile / scale if level.divides else tile * scale
        return tile

    def _level(self, level: Scale, plane: int, row: tl.Index, columns: int) -> tl.Tile:
        stored = tl.load(self.planes[plane][row:], tl.Layout.vectors((1, columns), _lanes()))
        return codes.decode(stored, level.format, tl.f32)

    def _product(self, levels: tuple[Scale, ...], first: int, k: tl.Index, columns: int) -> tl.Tile | None:
        factors = [self._level(each, at, k // each.span, columns) for at, each in enumerate(levels, first) if each.span]
        return reduce(tl.Tile.__mul__, factors) if factors else None

    def values(self, index: tl.Tile, columns: int, scale: tl.Tile | None, offset: tl.Tile | None) -> list[Piece]:
        """Round `index` as f32 rows, exactly as `dequantize` gives them."""
        pieces = []
        for ks, row in self.floats(index, columns, tl.f32):
            row = row if self.unit == 1 else row * self.unit
            if scale is not None:
                row = row * scale if offset is None else tl.fma(row, scale, -offset)
            pieces.append((ks, self.with_column_scales(row)))
        return pieces

    def floats(self, index: tl.Tile, columns: int, to: Format) -> list[Piece]:
        """Round `index`, in units of `unit`: single rows of f32, or pairs of rows of bf16."""
        element, quads = self.element, self._quads(index, columns)
        if element.bits == 4:
            pieces = self._nibble_pairs(quads[0])
        elif element.is_float and self.coding.group == 4 and not self.coding.special:
            pieces = [piece for at, quad in enumerate(quads) for piece in self._byte_pairs(quad, 4 * at)]
        else:
            pieces = [((k,), row) for k, row in enumerate(self._rows(quads))]
        if pieces[0][1].format is to:
            return pieces
        return _widened(pieces) if to is tl.f32 else paired(pieces)

    def integers(self, index: tl.Tile, columns: int, shift: int) -> list[tl.Tile]:
        """Round `index` as fours of bytes, in `integer_order`: the multiples of `codes.as_integers`, plus `shift`."""
        quads = self._quads(index, columns)
        if self.element.bits == 8:
            return [quad ^ shift for quad in quads]
        multiples = codes.as_integers(self.element)
        assert multiples
        table = [multiples[0][code ^ self.coding.flip] + shift & 0xFF for code in range(16)]
        return [tl.lookup(half, table) for half in (quads[0], _high_nibbles(quads[0]))]

    def _quads(self, index: tl.Tile, columns: int) -> list[tl.Tile]:
        """A round's bytes, four rows at a time. Codes of 6 bits come out one to a byte, above two bits of rubbish."""
        count = round_depth(self.element) * self.element.bits // 32
        layout = _interleaved(4, columns) if self.coding.group == 4 else tl.Layout.vectors((4, columns), 2 * _lanes())
        quads = [tl.load(self.planes[0][(index * count + at) * 4 :], layout) for at in range(count)]
        if self.element.bits != 6:
            return quads
        return [*quads, quads[0] << 6 | (quads[1] & 3) << 4 | (quads[2] & 3) << 2]

    def _nibble_pairs(self, quad: tl.Tile) -> list[Piece]:
        values = self.element.values()
        table = [_bf16_bits(values[code ^ self.coding.flip]) for code in range(16)]
        if "avx512bw" in tl.target().features:
            halves = tl.reinterpret(quad, tl.u16, 0)
            return [((2 * at, 2 * at + 1), tl.lookup(halves >> 4 * at, table).bitcast(tl.bf16)) for at in range(4)]
        # Put each pair's bytes side by side, in the halves of 16 bytes that one instruction interleaves.
        order = [(2, 0, 2), (4, 1, 1), (2, 0, 1), (_lanes() // 4, 1, 4)]
        quad = quad.relayout(tl.Layout.of((4, _lanes()), element=order).tiled(quad.shape))
        pieces: list[Piece] = []
        for nibble, half in enumerate((quad, _high_nibbles(quad))):
            low, high = (tl.lookup(half, [entry >> shift & 0xFF for entry in table]) for shift in (0, 8))
            for row in (0, 1):
                k = NIBBLE_KS[2 * row + nibble]
                pieces.append(((k, k + 1), _joined(low, high, row, row + 2)))
        return pieces

    def _byte_pairs(self, quad: tl.Tile, k: int) -> list[Piece]:
        values = self.element.values()
        table = [_bf16_bits(values[code >> 8 - self.element.bits]) for code in range(128)]
        low, high = (tl.lookup(quad, [entry >> shift & 0xFF for entry in table]) for shift in (0, 8))
        return [((k + row, k + row + 1), _joined(low, high | quad & 0x80, row, row + 1)) for row in (0, 2)]

    def _rows(self, quads: list[tl.Tile]) -> list[tl.Tile]:
        element, whole = self.element, tl.concatenate(quads, 0)
        layout, count = tl.Layout.vectors((1, whole.shape[1]), _lanes()), whole.shape[0]
        if element.is_integer:
            words = [tl.reinterpret(quad & -1 << 8 - element.bits, tl.i32, 0) for quad in quads]
            return [(word << 24 - 8 * row >> 24).to(tl.f32) for word in words for row in range(4)]
        if self.coding.special:
            rows = (tl.take(whole, 0, [row], layout) >> 8 - element.bits for row in range(count))
            return [codes.decode(row, element, tl.f32) for row in rows]
        halves = codes.as_halves(whole, element)
        if tl.target().architecture != "x86":
            return [tl.take(halves, 0, [row], layout).to(tl.f32) for row in range(count)]
        # x86 widens f16 from memory at twice the rate that it does from a register.
        buffer = tl.View(self.buffer, tl.f16, whole.shape, (2 * whole.shape[1], 2))
        tl.store(buffer, halves)
        return [tl.load(buffer[row:], layout).to(tl.f32) for row in range(count)]


def _high_nibbles(quad: tl.Tile) -> tl.Tile:
    """Moved to the low four bits, with rubbish above them. x86 cannot shift single bytes."""
    if tl.target().architecture != "x86":
        return quad >> 4
    flat = quad.relabel(_interleaved(*quad.shape))
    return tl.reinterpret(tl.reinterpret(flat, tl.u16, 0) >> 4, tl.u8, 0).relabel(quad.layout)


def _joined(low: tl.Tile, high: tl.Tile, first: int, second: int) -> tl.Tile:
    """Two rows of bf16, from the tiles of their low and high bytes."""
    rows = [first, 4 + first, second, 4 + second]
    return tl.reinterpret(tl.take(tl.concatenate([low, high], 0), 0, rows, _interleaved(4, low.shape[1])), tl.bf16, 0)


def _widened(pairs: list[Piece]) -> list[Piece]:
    pieces: list[Piece] = []
    for (first, second), pair in pairs:
        words = tl.reinterpret(pair, tl.u32, 0)
        pieces += [((first,), (words << 16).bitcast(tl.f32)), ((second,), (words & 0xFFFF0000).bitcast(tl.f32))]
    return pieces


def paired(rows: list[Piece]) -> list[Piece]:
    # Each value fits bf16, so the low half of its f32 is zero.
    return [
        (first + second, tl.reinterpret(even.bitcast(tl.u32) >> 16 | odd.bitcast(tl.u32), tl.bf16, 0))
        for (first, even), (second, odd) in zip(rows[::2], rows[1::2], strict=True)
    ]
