"""Users' arrays, read where they lie: NumPy's, PyTorch's, and any other through DLPack."""

import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tilery.errors import TileryError
from tilery.formats import BY_DTYPE, Format
from tilery.runtime import dlpack
from tilery.runtime.memory import address_of

# (dtype, shape, strides) in the array library's own terms: quick to get, and all that a call's plan depends on.
Signature = tuple[Any, ...]

PLAIN_TENSORS: set[type] = set()  # filled once PyTorch is met, since Tilery never imports it


class Array(NamedTuple):
    """A signature in Tilery's terms. Strides count bytes."""

    format: Format
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_torch: bool = False

    def span(self) -> tuple[int, int]:
        """The bytes that it covers, relative to its first element."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches) + self.format.bytes

    def overlaps_itself(self) -> bool:
        covered = self.format.bytes
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < covered:
                return 0 not in self.shape
            covered += (size - 1) * stride
        return False


class Prepared:
    """An operand that Tilery has laid out itself."""

    _by_handle: ClassVar[WeakValueDictionary[int, Prepared]] = WeakValueDictionary()

    def __init__(self, signature: Signature, memory: Any) -> None:
        self.operand = signature, address_of(memory), memory  # what `inspect` gives
        # Names it in PyTorch's graphs. Random, so that a graph from another process finds nothing, not other weights.
        self.handle = int.from_bytes(os.urandom(7))
        self._by_handle[self.handle] = self

    @classmethod
    def find(cls, handle: int) -> Any:
        if (found := cls._by_handle.get(handle)) is None:
            raise TileryError(
                "this graph uses packed weights that were freed or belong to another process; trace it again"
            )
        return found


def contiguous(format: Format, shape: tuple[int, ...], is_torch: bool = False) -> Array:
    strides = [format.bytes]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return Array(format, shape, tuple(strides[: len(shape)]), is_torch)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    PLAIN_TENSORS.update((torch.Tensor, torch.nn.Parameter))
    return isinstance(value, torch.Tensor)


def is_tracing(value: object) -> bool:
    """Whether PyTorch is recording what happens to `value`, and would miss native code."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling() or torch._C._is_tracing():
        return True
    # torch.export passes fake tensors. Its flag alone is also set while it runs real ones, and for other threads.
    return type(value) is not torch.Tensor and isinstance(value, torch.Tensor) and torch.compiler.is_compiling()


def inspect(value: Any, name: str) -> tuple[Signature, int, object]:
    """An operand's signature, its address, and an object that keeps that address valid."""
    if type(value) is np.ndarray:
        return (value.dtype, value.shape, value.strides), address_of(value), value
    if type(value) in PLAIN_TENSORS or is_tensor(value):
        if not value.is_cpu:
            raise TileryError(f"{name} is on {value.device}, where this needs it on the CPU; pass {name}.cpu()")
        return inspect_tensor(value, name)
    if isinstance(value, Prepared):
        return value.operand
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TileryError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(0)")
    if isinstance(value, np.ndarray | np.generic | list | tuple | float | int):
        try:
            return inspect(np.asarray(value), name)
        except ValueError as error:
            raise TileryError(f"{name} is not an array: {error}") from None
    if hasattr(value, "__dlpack__"):
        return dlpack.inspect(value, name)
    raise TileryError(f"{name} must be a NumPy array, a PyTorch tensor or a DLPack array, not {type(value).__name__}")


def inspect_tensor(tensor: Any, name: str) -> tuple[Signature, int, object]:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise TileryError(f"{name} requires gradients, which Tilery does not compute; use torch.no_grad() or .detach()")
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    try:
        # A storage can be freed or shrunk under its tensor, so how much of it is left is part of the signature.
        dtype, address = tensor.dtype, tensor.data_ptr()
        stored = address and tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
        return (dtype, tensor.shape, tensor.stride(), stored), address, tensor
    except (RuntimeError, NotImplementedError) as error:
        raise TileryError(f"{name} is not a plain dense tensor: {str(error).splitlines()[0]}") from None


@lru_cache(maxsize=64)  # NumPy is slow to name a type
def _format_of(dtype: Any) -> Format | None:
    return dtype if isinstance(dtype, Format) else BY_DTYPE.get(str(dtype).removeprefix("torch."))


def describe(signature: Signature, name: str) -> Array:
    dtype, shape, strides, *stored = signature
    format = _format_of(dtype)
    if format is None:
        if not getattr(dtype, "isnative", True):
            raise TileryError(f"{name} is not in this machine's byte order; pass {name}.astype('{dtype.name}')")
        raise TileryError(f"{name} has type {dtype}, which is no number format of Tilery's; convert it to float32")
    if not stored:
        return Array(format, shape, strides)
    array = Array(format, tuple(shape), tuple(stride * format.bytes for stride in strides), is_torch=True)
    if array.span()[1] > max(stored[0], 0):
        raise TileryError(f"{name}'s storage is smaller than its shape needs; it has been freed or resized")
    return array


def matrices(value: Any, name: str) -> tuple[Array, int, object]:
    """A matrix or a batch of them that is about to be copied, with its address and owner. A copy has no gradient."""
    signature, address, owner = inspect(value.detach() if is_tensor(value) else value, name)
    array = describe(signature, name)
    if len(array.shape) < 2:
        raise TileryError(f"{name} must be a K x N matrix or a batch of them, not shape {array.shape}")
    return array, address, owner


def as_bytes(array: Array, address: int, writable: bool = False) -> np.ndarray[Any, np.dtype[Any]]:
    """A NumPy view of an array's elements as unsigned codes. It does not keep the memory alive."""
    interface = {
        "version": 3,
        "typestr": f"<u{array.format.bytes}",
        "shape": array.shape,
        "strides": array.strides,
        "data": (address, not writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def numpy_dtype(format: Format) -> np.dtype[Any]:
    if not hasattr(np, format.dtype):
        import ml_dtypes  # noqa: F401 - registers the names; slow to import, so only when one is needed
    return np.dtype(format.dtype)


def allocator(array: Array) -> Callable[[], Any]:
    """A function that makes an uninitialised contiguous array like this one."""
    if not array.is_torch:
        return partial(np.empty, array.shape, numpy_dtype(array.format))
    torch = sys.modules["torch"]
    # Half the time of torch.empty, which parses a shape, a type and a device on each call.
    template = torch.empty((), dtype=getattr(torch, array.format.dtype), device="cpu").expand(array.shape)
    new_tensor_address(template)  # a fake one must not be kept
    return partial(torch.empty_like, template)


def new_tensor_address(tensor: Any) -> int:
    if type(tensor) not in PLAIN_TENSORS:
        raise TileryError("PyTorch is tracing with tensors that have no memory; call matmul outside of that mode")
    return int(tensor.data_ptr())


def require_writable(out: Any, name: str = "out") -> Any:
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise TileryError(f"{name} is read-only")
    elif not is_tensor(out):
        raise TileryError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(out).__name__}")
    elif out.is_neg():
        raise TileryError(f"{name} is a negated view; pass a plain tensor")
    return out


def note_written(tensor: Any) -> None:
    """Let autograd notice that a tensor it may have saved was overwritten."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
