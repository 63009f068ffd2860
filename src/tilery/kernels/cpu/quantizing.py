"""The kernels that turn a matrix into codes and scales. Each vector lane takes one column."""

from collections.abc import Callable, Iterator

from tilery import lang as tl
from tilery.catalog import Target
from tilery.formats import Format
from tilery.ir import Function
from tilery.kernels import codes
from tilery.kernels.cpu.staging import stage_right
from tilery.kernels.problem import Panels, Storage
from tilery.scaled_formats import ScaledFormat

COLUMNS = 64  # of one program. The outputs are padded to a multiple of this.
_DEPTH, _BLOCK = 128, 32
_SIZES = dict.fromkeys(("k", "n", "row", "column"), tl.i64)


def _blocks(
    source: tl.View, storage: Storage, size: int
) -> Iterator[tuple[tl.Tile, tl.Tile, Callable[[tl.Index], tl.Tile]]]:
    """Loop over this program's blocks, giving each one's first row and column, and a reader of its rows as f32."""
    lanes, buffer = tl.target().vector_bytes // 4, tl.scratch(4 * _DEPTH * COLUMNS)
    left, layout = tl.program_id() * COLUMNS, tl.Layout.vectors((1, lanes), lanes)
    for top in tl.range(0, source.shape[0], _DEPTH):
        part = source[top : top + _DEPTH, left : left + COLUMNS]
        depth = tl.round_up(part.shape[0], _BLOCK)
        staged = Panels(lanes, 1, 1).view(buffer, tl.f32, _DEPTH, COLUMNS)
        stage_right(part, storage.order, staged, depth, lambda tile: codes.decode(tile, storage.format, tl.f32))
        for j in tl.range(0, part.shape[1], lanes):
            for i in tl.range(0, depth, size):
                yield top + i, left + j, lambda row: tl.load(staged[i + row :, j:], layout)


def _row_vector(pointer: tl.Tile, format: Format, n: tl.Tile) -> tl.View:
    padded = tl.round_up(n, COLUMNS)
    return tl.View(pointer, format, (1, padded), (padded * format.bytes, format.bytes))


def trace_largest(storage: Storage, target: Target) -> Function:
    """The kernel that raises each of `largest` to its column's largest finite magnitude."""

    def largest(source: tl.Tile, largest: tl.Tile, k: tl.Tile, n: tl.Tile, row: tl.Tile, column: tl.Tile) -> None:
        lanes = tl.target().vector_bytes // 4
        for _, j, read in _blocks(storage.view(source, (k, n), row, column), storage, _BLOCK):
            place = _row_vector(largest, tl.i32, n)[:, j:]
            best = tl.Variable(tl.load(place, tl.Layout.vectors((1, lanes), lanes)))
            for at in tl.range(_BLOCK):
                bits = codes.magnitude_bits(read(at))
                best.value = tl.maximum(best.value, tl.where(codes.is_finite(bits), bits, 0))
            tl.store(place, best.value)

    return tl.trace(largest, target, dict.fromkeys(("source", "largest"), tl.pointer) | _SIZES, "largest")


def trace_quantize(storage: Storage, format: ScaledFormat, target: Target) -> Function:
    """The kernel that writes one byte for each element's code, and the finest scales, given each column's own."""
    element, size = format.element, format.block or _BLOCK

    def quantize(
        source: tl.Tile,
        out: tl.Tile,
        scales: tl.Tile,
        outer: tl.Tile,
        k: tl.Tile,
        n: tl.Tile,
        row: tl.Tile,
        column: tl.Tile,
    ) -> None:
        for i, j, read in _blocks(storage.view(source, (k, n), row, column), storage, size):
            divisor = tl.load(_row_vector(outer, tl.f32, n)[:, j:], read(0).layout)
            if format.block:
                extreme = tl.Variable(read(0))
                for at in tl.range(1, size):
                    larger = codes.magnitude_bits(read(at)) > codes.magnitude_bits(extreme.value)
                    extreme.value = tl.where(larger, read(at), extreme.value)
                finite = codes.is_finite(codes.magnitude_bits(extreme.value))
                stored, ratio = _block_scale(format, extreme.value, finite, divisor)
                tl.store(_row_vector(scales, stored.format, n)[i // size :, j:], stored)
            for at in tl.range(size):
                x = read(at)
                if format.block:
                    code = tl.where(finite, codes.encode(ratio(x), element), 0)
                else:
                    code = tl.where(
                        codes.is_finite(codes.magnitude_bits(x)), codes.encode(x / divisor, element), _nan(element)
                    )
                tl.store(_row_vector(out, tl.u8, n)[i + at :, j:], code.to(tl.u8))

    params = dict.fromkeys(("source", "out", "scales", "outer"), tl.pointer) | _SIZES
    return tl.trace(quantize, target, params, "quantize")


def _nan(format: Format) -> int:
    return next(code for code, value in enumerate(format.values()) if value != value)


def _block_scale(
    format: ScaledFormat, extreme: tl.Tile, finite: tl.Tile, outer: tl.Tile
) -> tuple[tl.Tile, Callable[[tl.Tile], tl.Tile]]:
    """The scale to store, which is NaN unless the block is `finite`, and the function that takes it off an element."""
    element, stored = format.element, format.scales[0].format
    if format.rule == "exponent":
        top = int(element.max).bit_length() - 1
        code = tl.maximum((codes.magnitude_bits(extreme) >> 23) - top, 0)
        inverse = codes.decode((254 - code).to(tl.u8), stored, tl.f32)
        return tl.where(finite, code, _nan(stored)).to(tl.u8), lambda x: x * inverse
    wanted = (extreme / element.min if format.rule == "extreme" else abs(extreme) / element.max) / outer
    if codes.is_coded(stored):
        code = tl.where(finite, tl.maximum(codes.encode(wanted, stored), 1), _nan(stored)).to(tl.u8)
        divisor = codes.decode(code, stored, tl.f32) * outer
        return code, lambda x: x / divisor
    rounded = tl.where(finite, tl.minimum(tl.maximum(wanted, stored.min), stored.max), float("nan")).to(stored)
    # GGUF divides by the scale before it is rounded. That is only sound where rounding changes it little.
    normal = (abs(wanted) <= stored.max) & (abs(wanted) >= 2.0 ** (1 - stored.bias))
    used = tl.where(normal, wanted, rounded.to(tl.f32))
    inverse = tl.where(used == 0, 0, 1 / used)
    return rounded, lambda x: x * inverse
