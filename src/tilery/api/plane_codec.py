"""Codes and scales into a quantized operand's planes and out again, a range of columns at a time.

`kernels.cpu.planes` describes the layout. Here a code is the low bits of a byte, and a scale is in its container.
"""

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.formats import Format
from tilery.kernels.codes import is_coded
from tilery.kernels.cpu.planes import BLOCK_K, NIBBLE_KS, plane_starts, planes_of
from tilery.kernels.problem import Coding, Panels
from tilery.lang import ceil_div, round_up
from tilery.scaled_formats import WHOLE, Scale, ScaledFormat

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
_SLAB = 1 << 16  # elements that are decoded at a time, so that NumPy's temporaries stay in the cache


class Parts(NamedTuple):
    """Some columns of one matrix."""

    codes: Bytes  # K x columns
    levels: list[NDArray[Any]]  # for each scale and then each offset, ceil(K / span) x columns


def panel_view(block: NDArray[Any], panels: Panels) -> NDArray[Any]:
    """One packed block, given as rows x columns of memory, with axes (row group, row in group, panel, column)."""
    *batch, rows, columns = block.shape
    shaped = block.reshape(*batch, columns // panels.width, rows // panels.group, panels.width, panels.group)
    return np.moveaxis(shaped, (-3, -1, -4, -2), (-4, -3, -2, -1))


def _blocks(memory: Bytes, coding: Coding, k: int, n: int, columns: slice) -> Iterator[tuple[int, slice, NDArray[Any]]]:
    """Each block of each plane: the plane's number, the block's rows, and its `panel_view` for `columns`."""
    k, n = round_up(k, coding.format.unit), round_up(n, coding.width)
    panels = slice(columns.start // coding.width, ceil_div(columns.stop, coding.width))
    for number, (plane, start) in enumerate(zip(planes_of(coding), plane_starts(coding, k, n), strict=False)):
        rows, step = (1, 1) if plane.span == WHOLE else (plane.rows_for(k), plane.rows_for(BLOCK_K))
        stored = memory[start : start + rows * n * plane.format.bytes].view(plane.format.dtype).reshape(rows, n)
        for top in range(0, rows, step):
            yield number, slice(top, top + step), panel_view(stored[top : top + step], plane.panels)[:, :, panels]


def _padded(array: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    more = (0, rows - array.shape[0]), (0, columns - array.shape[1])
    return array if array.shape == (rows, columns) else np.pad(array, more)


def write(memory: Bytes, coding: Coding, k: int, n: int, columns: slice, parts: Parts) -> None:
    """`columns` must start at a panel's edge."""
    format, depth = coding.format, round_up(k, coding.format.unit)
    width = round_up(columns.stop - columns.start, coding.width)
    planes = [_to_bytes(_padded(parts.codes, depth, width), format.element.bits) ^ np.uint8(coding.flip * 0x11)]
    for level, array in zip(format.levels, parts.levels, strict=True):
        planes.append(_padded(array, depth // level.span if level.span else 1, width))
    for number, rows, block in _blocks(memory, coding, k, n, columns):
        _copy(block, planes[number][rows].reshape(block.shape))


def _copy(to: NDArray[Any], source: NDArray[Any]) -> None:
    for row in range(to.shape[1]):  # of a group, one at a time, so that NumPy's inner loop runs along the columns
        to[:, row] = source[:, row]


def read(memory: Bytes, coding: Coding, k: int, n: int, columns: slice) -> Parts:
    depth, count = round_up(k, coding.format.unit), columns.stop - columns.start
    planes = [
        np.empty((plane.rows_for(depth) or 1, round_up(count, coding.width)), plane.format.dtype)
        for plane in planes_of(coding)
    ]
    for number, rows, block in _blocks(memory, coding, k, n, columns):
        _copy(planes[number][rows].reshape(block.shape), block)
    stored, *levels = (plane[:, :count] for plane in planes)
    codes = _from_bytes(stored ^ np.uint8(coding.flip * 0x11), coding.format.element.bits)[:k]
    counts = (ceil_div(k, level.span) if level.span else 1 for level in coding.format.levels)
    return Parts(codes, [array[:count] for array, count in zip(levels, counts, strict=True)])


def _to_bytes(codes: Bytes, bits: int) -> Bytes:
    width = codes.shape[1]
    if bits == 4:
        eights, stored = codes.reshape(-1, 8, width), np.empty((len(codes) // 8, 4, width), np.uint8)
        for byte in range(4):
            stored[:, byte] = eights[:, NIBBLE_KS[2 * byte]] | eights[:, NIBBLE_KS[2 * byte + 1]] * np.uint8(16)
        return stored.reshape(-1, width)
    if bits == 6:
        fours = codes.reshape(-1, 4, 4, width)
        threes = fours[:, :3] * np.uint8(4)
        for quad in range(3):
            threes[:, quad] |= fours[:, 3] >> 4 - 2 * quad & 3
        return threes.reshape(-1, width)
    return codes


def _from_bytes(stored: Bytes, bits: int) -> Bytes:
    width = stored.shape[1]
    if bits == 4:
        fours = stored.reshape(-1, 4, width)
        nibbles = [fours[:, at // 2] >> 4 * (at % 2) & 15 for at in map(NIBBLE_KS.index, range(8))]
        return np.stack(nibbles, 1, dtype=np.uint8).reshape(-1, width)
    if bits == 6:
        quads = stored.reshape(-1, 3, 4, width)
        last = (quads[:, 0] & 3) << 4 | (quads[:, 1] & 3) << 2 | quads[:, 2] & 3
        return np.concatenate([quads >> 2, last[:, None]], 1, dtype=np.uint8).reshape(-1, width)
    return stored


def values(parts: Parts, format: ScaledFormat, out: Floats | None = None) -> Floats:
    """What the parts stand for."""
    result = np.empty(parts.codes.shape, np.float32) if out is None else out
    step = round_up(ceil_div(_SLAB, result.shape[1] or 1), format.unit)
    for top in range(0, len(result), step):
        levels = [
            array[top // level.span : (top + step) // level.span] if level.span else array
            for level, array in zip(format.levels, parts.levels, strict=True)
        ]
        result[top : top + step] = _slab_values(Parts(parts.codes[top : top + step], levels), format)
    return result


def _slab_values(parts: Parts, format: ScaledFormat) -> Floats:
    """The kernels that dequantize round in this same order."""

    def product(pairs: list[tuple[Scale, Floats]]) -> Any:
        spread = [np.repeat(array, level.span, 0)[: len(parts.codes)] for level, array in pairs if level.span]
        return reduce(np.multiply, spread) if spread else 1

    pairs = [(level, _numbers(array, level.format)) for level, array in zip(format.levels, parts.levels, strict=True)]
    scales, offsets = pairs[: len(format.scales)], pairs[len(format.scales) :]
    result = _table(format.element).take(parts.codes)
    with np.errstate(all="ignore"):
        result *= product(scales)
        if offsets:
            result -= product(offsets)
        for level, array in scales:
            if level.span == WHOLE:
                (np.divide if level.divides else np.multiply)(result, array, out=result)
    return result


def has_tiny_values(parts: Parts, format: ScaledFormat) -> bool:
    """Whether a value is so near f32's subnormals that its last bits may be among them."""
    finest = format.scales[0] if format.scales else None
    if not finest or finest.span == WHOLE or finest.format.exponent < 8:
        return False
    if not (abs(_numbers(parts.levels[0], finest.format)) < 2.0**-80).any():
        return False
    found = abs(values(parts, format))  # blocks of zeros have the smallest scale too
    return bool(((found > 0) & (found < 2.0**-100)).any())


def _numbers(array: NDArray[Any], format: Format) -> Floats:
    return _table(format).take(array) if is_coded(format) else array.astype(np.float32)


@cache
def _table(format: Format) -> Floats:
    return np.array(format.values(), np.float32)
