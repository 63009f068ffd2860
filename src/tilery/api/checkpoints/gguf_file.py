"""Tensors of a GGUF file."""

from functools import lru_cache
from math import prod
from pathlib import Path

import numpy as np

from tilery.api.checkpoints import gguf_header
from tilery.api.checkpoints.common import (
    File,
    Stored,
    Unpack,
    library,
    mapped,
    nibbles,
    no_such_tensor,
    quantized,
    require_matrix,
)
from tilery.api.packed import Packed, pack
from tilery.api.quantized import Quantized
from tilery.errors import TileryError
from tilery.formats import element
from tilery.runtime.arrays import numpy_dtype


def _half(blocks: Stored, at: int) -> Stored:
    return blocks[..., at : at + 2].view(np.float16)


def _q8_0(blocks: Stored) -> list[Stored]:
    return [blocks[..., 2:], _half(blocks, 0)]


def _q4_0(blocks: Stored) -> list[Stored]:
    return [nibbles(blocks[..., 2:], -2) ^ 8, _half(blocks, 0)]  # stored plus 8


def _mxfp4(blocks: Stored) -> list[Stored]:
    return [nibbles(blocks[..., 1:], -2), blocks[..., 0]]


def _q4_k(blocks: Stored) -> list[Stored]:
    # Eight scales and eight offsets of 6 bits. The last four of each borrow the top bits of the first four's bytes.
    first_scales, first_offsets, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = np.concatenate([first_scales & 63, rest & 15 | first_scales >> 6 << 4], -1)
    offsets = np.concatenate([first_offsets & 63, rest >> 4 | first_offsets >> 6 << 4], -1)
    codes = nibbles(blocks[..., 16:].reshape(*blocks.shape[:-1], 4, 32), -2)
    return [codes, scales, _half(blocks, 0), offsets, _half(blocks, 2)]


def _q6_k(blocks: Stored) -> list[Stored]:
    # Each half of a block has 64 bytes of low nibbles and 32 of high bit pairs. Codes are stored plus 32.
    lead = blocks.shape[:-1]
    low = nibbles(blocks[..., :128].reshape(*lead, 2, 64), -2).reshape(*lead, 2, 4, 32)
    high = blocks[..., 128:192].reshape(*lead, 2, 1, 32) >> np.arange(0, 8, 2, dtype=np.uint8)[:, None] & 3
    return [(low | high << 4) ^ 32, blocks[..., 192:208].view(np.int8), _half(blocks, 208)]


_DENSE = ("F32", "F16", "BF16")
_QUANTIZED: dict[str, tuple[str, Unpack]] = {
    "Q8_0": ("int8", _q8_0),
    "Q4_0": ("int4", _q4_0),
    "Q4_K": ("q4_k", _q4_k),
    "Q6_K": ("q6_k", _q6_k),
    "MXFP4": ("mxfp4", _mxfp4),
}


def load(path: Path, name: str) -> Packed | Quantized:
    gguf, entries = library("gguf"), _entries(File.at(path))
    entry = entries.get(name) or entries.get(f"{name}.weight")
    if entry is None:
        raise no_such_tensor(path, name, entries)
    kind = next((each.name for each in gguf.GGMLQuantizationType if each == entry.type), str(entry.type))
    if kind not in (known := (*_DENSE, *_QUANTIZED)):
        raise TileryError(f"{name!r} has GGUF type {kind}, but Tilery reads only {', '.join(known)}")
    require_matrix(name, entry.shape)
    (*lead, k), (elements, block_bytes) = entry.shape, gguf.GGML_QUANT_SIZES[entry.type]
    if k % elements:
        raise gguf_header.unsound(path, f"{name!r} has rows of {k}, which are not whole {kind} blocks of {elements}")
    size, has = prod(entry.shape) // elements * block_bytes, path.stat().st_size
    if entry.start + size > has:
        raise gguf_header.unsound(path, f"it ends at byte {has}, but {name!r} runs to byte {entry.start + size}")
    data = mapped(path, entry.start, size)
    if kind in _DENSE:
        return pack(data.view(numpy_dtype(element(kind.lower()))).reshape(entry.shape).mT)
    format, unpack = _QUANTIZED[kind]
    return quantized(format, entry.shape, unpack, data.reshape(*lead, -1, block_bytes))


@lru_cache(maxsize=4)  # a model's tensors are loaded one after another
def _entries(file: File) -> dict[str, gguf_header.Entry]:
    return gguf_header.read(file.path)
