"""Tensors of a GGUF file."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tilery.api.checkpoints.common import Stored, Unpack, library, nibbles, no_such_tensor, quantized, require_matrix
from tilery.api.packed import Packed, pack
from tilery.api.quantized import Quantized
from tilery.errors import TileryError
from tilery.formats import BY_DTYPE
from tilery.runtime.arrays import numpy_dtype

_MOST_FIELDS = 8_000_000  # a tokenizer with a million entries takes about six million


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


_DENSE = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_QUANTIZED: dict[str, tuple[str, Unpack]] = {
    "Q8_0": ("int8", _q8_0),
    "Q4_0": ("int4", _q4_0),
    "Q4_K": ("q4_k", _q4_k),
    "Q6_K": ("q6_k", _q6_k),
    "MXFP4": ("mxfp4", _mxfp4),
}


def load(path: Path, name: str) -> Packed | Quantized:
    status = path.stat()
    tensors = _tensors(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    tensor = tensors.get(name) or tensors.get(f"{name}.weight")
    if tensor is None:
        raise no_such_tensor(path, name, tensors)
    kind, shape = tensor.tensor_type.name, tuple(map(int, tensor.shape[::-1]))
    if kind not in _DENSE | _QUANTIZED:
        raise TileryError(f"{name!r} has GGUF type {kind}, but Tilery reads only {', '.join(_DENSE | _QUANTIZED)}")
    require_matrix(name, shape)
    if kind in _DENSE:
        return pack(np.asarray(tensor.data).view(numpy_dtype(BY_DTYPE[_DENSE[kind]])).mT)
    elements, size = library("gguf").GGML_QUANT_SIZES[tensor.tensor_type]
    format, unpack = _QUANTIZED[kind]
    return quantized(format, shape, unpack, tensor.data.reshape(*shape[:-1], shape[-1] // elements, size))


@lru_cache(maxsize=1)  # reading a tokenizer's metadata takes seconds, and a model has hundreds of tensors
def _tensors(path: Path, version: object) -> dict[str, Any]:
    class Reader(library("gguf").GGUFReader):  # type: ignore[misc]
        reads = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, *rest: Any, **options: Any) -> Any:
            # The library reads past the end as nothing, and so follows a damaged count for ever.
            self.reads += 1
            if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError(f"it ends at byte {len(self.data)}, before all that its header describes")
            if self.reads > _MOST_FIELDS:
                raise ValueError(f"its header has more than {_MOST_FIELDS} fields")
            return super()._get(offset, dtype, count, *rest, **options)

    try:
        with np.errstate(over="raise", divide="raise"):
            reader = Reader(path)
    except (ValueError, KeyError, IndexError, ArithmeticError, RecursionError, TypeError) as error:
        raise TileryError(f"{path} is not a sound GGUF file: {error}") from None
    if reader.byte_order != "I":
        raise TileryError(f"{path} is big-endian; convert it with the gguf package's gguf-convert-endian")
    return {tensor.name: tensor for tensor in reader.tensors}
