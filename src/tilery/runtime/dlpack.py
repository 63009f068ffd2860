"""Reading a DLPack capsule. NumPy's own reader refuses bfloat16 and the 8-bit floats."""

import ctypes
from math import prod
from typing import Any

from tilery import formats
from tilery.errors import TileryError

CUDA, ROCM = 2, 10  # kinds of device
_ON_HOST = 1, 3, 11  # plain memory, and that which CUDA or ROCm has pinned
CUDA_DEFAULT_STREAM = 1  # the protocol forbids 0 there, though on ROCm that is its number
_REFUSALS = AssertionError, BufferError, RuntimeError, TypeError, ValueError
_FORMATS = {
    **{(0, bits): format for bits, format in formats.SIGNED.items()},
    **{(1, bits): format for bits, format in formats.UNSIGNED.items()},
    **{(2, format.bits): format for format in (formats.f16, formats.f32, formats.f64)},
    (4, 16): formats.bf16,
    **{(code, 8): formats.element(name) for code, name in enumerate(("e4m3", "e4m3fnuz", "e5m2", "e5m2fnuz"), 10)},
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_open = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_gpu(value: Any) -> bool:
    """Whether it is another library's array on a GPU. PyTorch's own say so themselves."""
    if hasattr(value, "is_cuda") or not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return value.__dlpack_device__()[0] in (CUDA, ROCM)
    except _REFUSALS:  # as for an array that is spread over devices; `inspect` will say so
        return False


def inspect(
    value: Any, name: str, gpu: tuple[int, int] | None = None, stream: int | None = None
) -> tuple[tuple[Any, ...], int, object]:
    """The signature, address and owner of an array on the host, or on a `gpu` of this kind and number.

    The capsule is left unconsumed, so dropping it releases the memory.
    """
    options = {"stream": stream} if gpu else {}
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = value.__dlpack__(**options)
        versioned = _name_of(capsule) == b"dltensor_versioned"
        start = _open(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    except _REFUSALS as error:
        raise TileryError(f"{name} could not be read through DLPack: {error}") from None
    if versioned and (major := ctypes.c_uint32.from_address(start).value) != 1:
        raise TileryError(f"{name} uses DLPack {major}, but Tilery reads version 1")
    tensor = _Tensor.from_address(start + 32 * versioned)
    place, address = (tensor.device, tensor.device_id), tensor.data + tensor.byte_offset
    if place != gpu if gpu else tensor.device not in _ON_HOST:
        raise TileryError(f"{name} is on DLPack device {place}, where this needs it on {gpu or 'the CPU'}")
    format = _FORMATS.get((tensor.code, tensor.bits))
    if format is None or tensor.lanes != 1:
        raise TileryError(f"{name} has DLPack type code {tensor.code} of {tensor.bits} bits; convert it to float32")
    if gpu and address % format.bytes:
        raise TileryError(f"{name}'s elements are not aligned to their size, as a GPU needs; pass a copy of it")
    shape = tuple(tensor.shape[: tensor.rank])
    steps = tensor.strides[: tensor.rank] if tensor.strides else [prod(shape[at + 1 :]) for at in range(len(shape))]
    return (format, shape, tuple(step * format.bytes for step in steps)), address, capsule
