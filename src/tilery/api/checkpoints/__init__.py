"""`tilery.load`: a checkpoint's tensor as a right operand, with its codes and scales unchanged."""

import os
from pathlib import Path

from tilery.api.checkpoints import gguf_file, safetensors_file
from tilery.api.checkpoints.common import File, magic
from tilery.api.packed import Packed
from tilery.api.quantized import Quantized
from tilery.errors import TileryError


def load(path: str | os.PathLike[str], name: str) -> Packed | Quantized:
    """Read the (..., N, K) tensor `name` as a (..., K, N) operand for `matmul`.

    `path` is a GGUF file, a safetensors file, or a folder of safetensors shards. For a tensor that is stored
    in parts, such as `w.blocks` and `w.scales`, `name` is their stem.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(name, str):
        raise TileryError(f"load takes a path and a tensor's name, not {type(path).__name__} and {type(name).__name__}")
    place = Path(path)
    if "\0" in str(place):
        raise TileryError(f"{str(place)!r} cannot name a file")
    try:
        if place.is_dir():  # macOS leaves a hidden ._ file beside each one that it copies
            return safetensors_file.load(place, sorted(place.glob("[!.]*.safetensors")), name)
        if magic(File.at(place)) == b"GGUF" or place.suffix.lower() == ".gguf":
            return gguf_file.load(place, name)
        return safetensors_file.load(place, [place], name)
    except OSError as error:
        raise TileryError(f"cannot read {error.filename or place}: {error.strerror or error}") from None
    except MemoryError:
        raise TileryError(f"there is not enough memory to load {name[:200]!r} from {place}") from None
