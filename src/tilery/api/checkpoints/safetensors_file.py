"""Tensors of safetensors files, and the conventions by which several of them make one quantized weight."""

import json
from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import pairwise, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilery.api.checkpoints.common import (
    MOST_AXES,
    File,
    Stored,
    library,
    magic,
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
from tilery.lang import ceil_div
from tilery.runtime.arrays import numpy_dtype

_FLOATS = {"F64": "f64", "F32": "f32", "F16": "f16", "BF16": "bf16"}
_EIGHT_BITS = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
_PLAIN = _FLOATS | _EIGHT_BITS | {"I8": "i8", "U8": "u8"}
_EXPONENTS = ("U8", "F8_E8M0")


class _Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    start: int  # of its bytes in the file
    size: int

    def read(self, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> Stored:
        """A view of the file, if this has one of `dtypes`, and `shape`. Floats of 8 bits come as their codes."""
        if self.dtype not in dtypes:
            raise TileryError(f"{self.name!r} has type {self.dtype}, but here Tilery reads only {', '.join(dtypes)}")
        if shape not in (None, self.shape):
            raise TileryError(f"{self.name!r} has shape {self.shape}, but the weight that it scales needs {shape}")
        dtype = numpy_dtype(element(_FLOATS.get(self.dtype, "u8")))
        return mapped(self.path, self.start, self.size).view(dtype).reshape(self.shape)


def _header(file: File) -> Iterator[_Tensor]:
    safetensors, path = library("safetensors"), file.path
    magic(file)
    try:
        with safetensors.safe_open(path, "numpy") as checked:  # checks the header, and that the data matches it
            names = checked.keys()
        # The library hands NumPy neither 8-bit floats nor views, so the offsets are read here.
        with path.open("rb") as stream:
            start = 8 + int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(start - 8))
        for name in names:
            dtype, shape, (first, stop) = (header[name][field] for field in ("dtype", "shape", "data_offsets"))
            yield _Tensor(name, str(dtype), tuple(shape), path, start + first, stop - first)
    except (safetensors.SafetensorError, TypeError, ValueError, RecursionError) as error:
        raise TileryError(f"{path} is neither GGUF nor a sound safetensors file: {str(error)[:300]}") from None


@lru_cache(maxsize=4)  # a model's tensors are loaded one after another
def _index(files: tuple[File, ...]) -> list[_Tensor]:
    """In the order of their names, so that the parts of a weight are together."""
    return sorted(tensor for file in files for tensor in _header(file))


def _parts(tensors: list[_Tensor], stem: str) -> list[_Tensor]:
    """The tensor `stem`, and those whose names go on from it with a dot or an underscore."""
    found = []
    for start, after in ((stem, f"{stem}\0"), (f"{stem}.", f"{stem}/"), (f"{stem}_", f"{stem}`")):
        first, stop = (bisect_left(tensors, each, key=attrgetter("name")) for each in (start, after))
        found += tensors[first:stop]
    return found


def load(place: Path, files: list[Path], name: str) -> Packed | Quantized:
    if not files:
        raise TileryError(f"{place} holds no .safetensors file; to read a GGUF file, name the file itself")
    tensors = _index(tuple(map(File.at, files)))
    for stem in (name, f"{name}.weight"):
        found = _parts(tensors, stem)
        parts = {each.name.removeprefix(stem): each for each in found}
        if parts.keys() & {"", ".blocks", "_blocks", "_packed"}:
            for one, other in pairwise(found):
                if one.name == other.name:
                    raise TileryError(f"{one.name!r} is in both {one.path} and {other.path}; name the file to read")
            return _assemble(place, stem, parts)
    raise no_such_tensor(place, name, (each.name.removesuffix(".blocks").removesuffix("_blocks") for each in tensors))


def _assemble(place: Path, stem: str, parts: dict[str, _Tensor]) -> Packed | Quantized:
    def needed(suffix: str) -> _Tensor:
        if suffix not in parts:
            raise TileryError(f"{place} lacks {stem + suffix!r}; if that is in another shard, pass their folder")
        return parts[suffix]

    if stem.endswith((".blocks", "_blocks", "_packed")):
        raise TileryError(f"{stem!r} is one part of a quantized weight; load its stem, {stem[:-7]!r}")
    if unknown := [key for key in parts if "zero_point" in key or "absmax" in key]:
        raise TileryError(
            f"{stem!r} comes with {stem + unknown[0]!r}, a kind of quantization that Tilery does not read"
        )
    for joint in "._":
        if f"{joint}blocks" in parts:
            return _mxfp4_blocks(parts[f"{joint}blocks"], needed(f"{joint}scales"))
    if "_packed" in parts:
        scale = needed("_scale")
        return _four_bits(parts["_packed"], scale, None if scale.dtype in _EXPONENTS else needed("_global_scale"), True)
    weight, scale_or_none = parts[""], parts.get("_scale") or parts.get("_scale_inv")
    require_matrix(stem, weight.shape)
    if weight.dtype in _FLOATS or not (scale_or_none or "_scale_2" in parts):
        return pack(weight.read(_PLAIN).view(numpy_dtype(element(_PLAIN[weight.dtype]))).mT)
    if weight.dtype == "U8":
        scale = needed("_scale")
        return _four_bits(weight, scale, None if scale.dtype in _EXPONENTS else needed("_scale_2"), False)
    return _fp8(weight, scale_or_none or needed("_scale"))


def _neighbours(data: Stored, *levels: Stored) -> list[Stored]:
    return [nibbles(data, -1), *levels]


def _mxfp4_blocks(blocks: _Tensor, scales: _Tensor) -> Quantized:
    if len(blocks.shape) < 3 or blocks.shape[-1] != 16:
        raise TileryError(f"{blocks.name!r} has shape {blocks.shape}, but MXFP4 blocks need (..., N, K / 32, 16)")
    shape = (*blocks.shape[:-2], blocks.shape[-2] * 32)
    require_matrix(blocks.name, shape)
    return quantized("mxfp4", shape, _neighbours, blocks.read(["U8"]), scales.read(_EXPONENTS, blocks.shape[:-1]))


def _four_bits(weight: _Tensor, scale: _Tensor, outer: _Tensor | None, divides: bool) -> Quantized:
    """NVFP4 if there is an `outer` scale, else MXFP4."""
    require_matrix(weight.name, weight.shape)
    data, lead, k = weight.read(["U8"]), weight.shape[:-1], 2 * weight.shape[-1]
    if outer is None:
        return quantized("mxfp4", (*lead, k), _neighbours, data, scale.read(_EXPONENTS, (*lead, ceil_div(k, 32))))
    columns = _for_each_column(outer, lead)
    if divides and not columns.all():
        raise TileryError(f"{outer.name!r} is 0, and the weights are to be divided by it")
    scales = scale.read(["F8_E4M3"], (*lead, ceil_div(k, 16)))
    return quantized("nvfp4_divided" if divides else "nvfp4", (*lead, k), _neighbours, data, scales, columns)


def _fp8(weight: _Tensor, scale: _Tensor) -> Quantized:
    *batch, n, k = weight.shape
    if scale.dtype in _EXPONENTS:
        format = "mxfp8_e5m2" if weight.dtype == "F8_E5M2" else "mxfp8"
        data, scales = weight.read(["F8_E4M3", "F8_E5M2"]), scale.read(_EXPONENTS, (*batch, n, ceil_div(k, 32)))
    elif scale.shape == (*batch, ceil_div(n, 128), ceil_div(k, 128)):
        format, data = "fp8_block128", weight.read(["F8_E4M3"])
        scales = np.repeat(_floats(scale), 128, -2)[..., :n, :]
    else:
        format, data, scales = "fp8", weight.read(["F8_E4M3"]), _for_each_column(scale, (*batch, n))
    return quantized(format, weight.shape, lambda *parts: [*parts], data, scales)


def _floats(scale: _Tensor) -> Stored:
    return scale.read(["F32", "BF16", "F16"]).astype(np.float32)


def _for_each_column(scale: _Tensor, lead: tuple[int, ...]) -> Stored:
    """A scale for the whole tensor, for each matrix or for each of N, spread to `lead`, which is (..., N)."""
    shape = scale.shape[: len(lead)] + (1,) * (len(lead) - len(scale.shape))
    fits = all(size in (1, wanted) for size, wanted in zip_longest(scale.shape, lead, fillvalue=1))
    if not fits or len(scale.shape) > MOST_AXES:
        raise TileryError(f"{scale.name!r} has shape {scale.shape}, which gives no scale to each of {lead}")
    return np.broadcast_to(_floats(scale).reshape(shape), lead)
