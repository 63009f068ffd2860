"""Loading and launching PTX through cuda-bindings."""

import ctypes
import json
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from tilery import codegen
from tilery.catalog import Target, named_target
from tilery.errors import TileryError, missing_extra
from tilery.formats import tf32
from tilery.ir import Function
from tilery.ir.nvidia_rules import TensorMap, cluster_size, tensor_maps

Encoder = Callable[[int, int], None]
_HEADING = b"// launch "
_MAP_BYTES, _LOG_BYTES = 128, 4096
_OLDEST_DRIVER = 12000  # as CUDA numbers its versions
_OLDEST, _PORTABLE = 75, "sm_89"  # the newest target whose PTX every later chip runs, within its shared memory
_ADVICE = {
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "this kernel's instructions need a newer driver",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "install the driver's libnvidia-ptxjitcompiler",
}


@cache
def _driver() -> Any:
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError:
        raise missing_extra("cuda-bindings, which launches on NVIDIA GPUs,", "nvidia") from None
    try:
        _checked("cuInit", driver.cuInit(0))
    except RuntimeError as error:
        raise TileryError(f"NVIDIA's driver could not be loaded: {error}") from None
    return driver


def _checked(name: str, returned: Sequence[Any], log: Callable[[], str] = str) -> Any:
    """A call's result, if it has one."""
    if returned[0]:
        said = (f"{name} failed with {returned[0].name}", _ADVICE.get(returned[0].name), log())
        raise TileryError("; ".join(filter(None, said)))
    return returned[1] if len(returned) > 1 else None


def _call(name: str, *arguments: Any) -> Any:
    return _checked(name, getattr(_driver(), name)(*arguments))


@cache
def _direct(name: str, *types: Any) -> Any:
    """The driver's own function, without cuda-bindings' conversions."""
    return ctypes.CFUNCTYPE(c_int, *types)(int(_call("cuGetProcAddress", name.encode(), _OLDEST_DRIVER, 0)))


def target_for(major: int, minor: int) -> Target:
    """A chip that is not listed cannot run another's `a` features, so it gets plain PTX."""
    version = 10 * major + minor
    if version < _OLDEST:
        raise TileryError(f"this GPU is an sm_{version}, and Tilery needs sm_{_OLDEST} or later; use .cpu()")
    try:
        return named_target(f"sm_{version}")
    except TileryError:
        return named_target(_PORTABLE if version > 89 else "sm_86")


def version() -> int:
    return int(_call("cuDriverGetVersion"))


class _Map(NamedTuple):
    """A tensor map in the driver's terms, but for its address."""

    parameter: int
    type: str
    shape: list[int]
    strides: list[int]
    box: list[int]
    swizzle: str
    start: int
    span: int  # bytes

    @staticmethod
    def of(parameter: int, map: TensorMap) -> _Map:
        # Only tf32 is converted on the way. Anything else is moved as bits.
        type = "TFLOAT32" if map.format is tf32 else f"UINT{map.format.bits}"
        swizzle = f"{map.swizzle}B" if map.swizzle else "NONE"
        steps = zip(map.shape, (map.format.bytes, *map.strides), strict=True)
        span = map.format.bytes + sum((size - 1) * step for size, step in steps)
        return _Map(parameter, type, list(map.shape), list(map.strides), list(map.box), swizzle, map.start, span)


def image(function: Function) -> bytes:
    """PTX, under a comment that says how to launch it. The driver compiles it, so no ptxas is needed."""
    names = {op.name for op in function.body.walk()}
    launch = {
        "scratch": codegen.launch_scratch(function),
        "persistent": "programs" in names,
        "cluster": cluster_size(function),
        "overtakes": "await_previous" in names,
        "maps": [_Map.of(*each) for each in tensor_maps(function)],
    }
    ptx = codegen.to_assembly(codegen.to_llvm(function), function.target)
    return _HEADING + f"{json.dumps(launch)}\n{ptx}".encode()


def _encoder(map: _Map) -> Encoder:
    """A function that writes the map at one address, for a tensor at another.

    The driver wants a map aligned to 64 bytes. Those that cuda-bindings makes are not, so this goes around it.
    """
    driver, rank = _driver(), len(map.shape)
    function = _direct("cuTensorMapEncodeTiled", c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
    type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{map.type}")
    rest = (
        *((c_uint64 * rank)(*each) for each in (map.shape, map.strides)),
        *((c_uint32 * rank)(*each) for each in (map.box, [1] * rank)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{map.swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    # Drivers up to 13.1 may set a bit that is wrong for tensors below 128 KiB. CUTLASS clears it, and so does this.
    wrong_bit = (map.span < 1 << 17 and version() <= 13010) << 21

    def encode(to: int, tensor: int) -> None:
        _checked("cuTensorMapEncodeTiled", [driver.CUresult(function(to, type, rank, tensor + map.start, *rest))])
        c_uint64.from_address(to + 8).value &= ~wrong_bit

    return encode


def _lay_out(encoders: list[tuple[int, Encoder]], arguments: Sequence[int]) -> Any:
    """The parameters' pointers, which own what they point to."""
    words = b"".join(each.to_bytes(8, "little", signed=each < 0) for each in arguments)
    values = ctypes.create_string_buffer((len(encoders) + 1) * _MAP_BYTES + len(words))
    first = rest = -(-ctypes.addressof(values) // _MAP_BYTES) * _MAP_BYTES
    for parameter, encode in encoders:
        encode(rest, arguments[parameter])
        rest += _MAP_BYTES
    ctypes.memmove(rest, words, len(words))
    places = *range(rest, rest + len(words), 8), *range(first, rest, _MAP_BYTES)
    pointers: Any = (c_void_p * len(places))(*places)
    pointers.values = values
    return pointers


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3), ("block", c_uint * 3), ("scratch", c_uint), ("stream", c_void_p),
        ("attributes", c_void_p), ("count", c_uint),
    )  # fmt: skip


# A CUlaunchAttribute, PROGRAMMATIC_STREAM_SERIALIZATION: the kernel may start before the one before it has ended.
_OVERTAKING = (c_uint64 * 9)(6, 1)


class Kernel:
    """A function of an `image`, in a device's primary context. It stays loaded: a graph may still launch it."""

    def __init__(self, code: bytes, name: str, ordinal: int) -> None:
        driver, launch = _driver(), json.loads(code.partition(b"\n")[0].removeprefix(_HEADING))
        device = _call("cuDeviceGet", ordinal)
        self._context = _call("cuDevicePrimaryCtxRetain", device)
        self._scratch, self._overtakes, self._most_programs = launch["scratch"], launch["overtakes"], 1 << 31
        if launch["persistent"]:
            count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
            self._most_programs = (
                max(_call("cuDeviceGetAttribute", count, device) // launch["cluster"], 1) * launch["cluster"]
            )
        self._maps = [_Map(*each) for each in launch["maps"]]
        self._function = self._in_context(partial(self._load, code, name))

    def _in_context(self, work: Callable[[], Any]) -> Any:
        _call("cuCtxPushCurrent", self._context)
        try:
            return work()
        finally:
            _call("cuCtxPopCurrent")

    def _load(self, code: bytes, name: str) -> Any:
        driver, log = _driver(), bytearray(_LOG_BYTES)
        options = [driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        loaded = driver.cuModuleLoadDataEx(code + b"\0", len(options), options, [log, len(log)])
        module = _checked("cuModuleLoadDataEx", loaded, lambda: log.partition(b"\0")[0].decode(errors="replace"))
        function = _call("cuModuleGetFunction", module, name.encode())
        if self._scratch:
            most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, most, self._scratch)
        return function

    def launcher(self, programs: int, threads: int, maps: Sequence[tuple[int, TensorMap]] = ()) -> Callable[..., None]:
        """A function of a stream and the arguments. Any `maps` replace the kernel's own, for tensors of other shapes.

        The driver copies the parameters, tensor maps included, so a graph can capture a launch.
        """
        encoders = [(each.parameter, _encoder(each)) for each in [_Map.of(*each) for each in maps] or self._maps]
        shape = (min(programs, self._most_programs), 1, 1), (threads, 1, 1), self._scratch
        start, current = _direct("cuLaunchKernelEx", *[c_void_p] * 4), _driver().cuCtxGetCurrent
        function, context = int(self._function), int(self._context)

        @lru_cache(maxsize=256)
        def prepared(stream: int, *arguments: int) -> tuple[Any, ...]:
            """These never change, so threads share them."""
            config = _Config(*shape, stream, ctypes.addressof(_OVERTAKING), self._overtakes)
            return ctypes.byref(config), function, _lay_out(encoders, arguments), None

        def launch(*given: int) -> None:
            if int(_checked("cuCtxGetCurrent", current())) != context:  # a thread may have another, or none
                self._in_context(partial(launch, *given))
            elif code := start(*prepared(*given)):
                _checked("cuLaunchKernelEx", [_driver().CUresult(code)])

        return launch
