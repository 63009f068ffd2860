"""A stand-in for NVIDIA's driver. The real cuda-bindings calls it."""

import ctypes
import re
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache

import torch
from cuda.bindings import driver
from mock_gpu import MockGpu

from tilery import codegen
from tilery.codegen.tools import _linker
from tilery.formats import tf32
from tilery.ir.nvidia_rules import tensor_maps
from tilery.runtime.host import real_host

INVALID_VALUE, INVALID_CONTEXT, INVALID_PTX, INVALID_HANDLE = 1, 201, 218, 400
DEVICES, CONTEXTS = (100, 101), (0xC0 << 40, 0xC1 << 40)
PROCESSORS, SMALL_TENSOR_BIT = 2, 1 << 21
OLDEST_DRIVER = 12000  # it has no function, or version of one, that came later
Out, Words, Longs = POINTER(c_size_t), POINTER(c_uint), POINTER(c_uint64)

# cuda-bindings finds every other function through this one.
_LIBRARY = """
@resolver = global ptr null
define i32 @cuGetProcAddress_v2(ptr %name, ptr %found, i32 %version, i64 %flags, ptr %status) {
  %resolve = load ptr, ptr @resolver
  %code = call i32 %resolve(ptr %name, ptr %found, i32 %version)
  ret i32 %code
}
"""
_PROTOTYPES = {
    "cuGetProcAddress": [c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int)],
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [Out, c_int],
    "cuCtxGetCurrent": [Out],
    "cuCtxPushCurrent": [c_size_t],
    "cuCtxPopCurrent": [Out],
    "cuModuleLoadDataEx": [Out, c_char_p, c_uint, Words, Out],
    "cuModuleGetFunction": [Out, c_size_t, c_char_p],
    "cuFuncSetAttribute": [c_size_t, c_int, c_int],
    "cuTensorMapEncodeTiled": [Longs, c_int, c_uint, c_size_t, Longs, Longs, Words, Words, *[c_int] * 4],
    "cuLaunchKernelEx": [c_size_t, c_size_t, Out, Out],
}


@cache
def _install(folder):
    """Load a libcuda.so.1 whose functions go to `MockGpu.active`. It stays for the life of the process."""

    def forward(name):
        return CFUNCTYPE(c_int, *_PROTOTYPES[name])(lambda *arguments: MockGpu.active.call(name, *arguments))

    functions = {name.encode(): forward(name) for name in _PROTOTYPES}

    @CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), c_int)
    def resolve(name, found, version):
        found[0] = ctypes.cast(functions.get(name) if version <= OLDEST_DRIVER else None, c_void_p)
        return 0

    (folder / "cuda.o").write_bytes(codegen.to_object(_LIBRARY, real_host()))
    subprocess.run(
        [*_linker(), "-shared", "-soname", "libcuda.so.1", "cuda.o", "-o", "libcuda.so.1"], cwd=folder, check=True
    )
    library = ctypes.CDLL(str(folder / "libcuda.so.1"))
    c_void_p.in_dll(library, "resolver").value = ctypes.cast(resolve, c_void_p).value
    return library, functions, resolve


def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "resolver")
    except OSError:
        return False


class MockCuda(MockGpu):
    def __init__(self, monkeypatch, capability, folder):
        super().__init__(monkeypatch, f"sm_{capability}", {"major": capability // 10, "minor": capability % 10})
        self._resolve, self.maps, self._allowed = _install(folder)[-1], [], {}
        monkeypatch.setattr(torch.version, "hip", None)

    @property
    def contexts(self):
        """A thread starts with none."""
        return vars(self.thread).setdefault("contexts", [])

    def cuGetProcAddress(self, name, found, version, flags, status):
        assert flags == 0
        status[0] = self._resolve(name, found, version)

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        version[0] = 12080

    def cuDeviceGet(self, device, ordinal):
        device[0] = DEVICES[ordinal]

    def cuDeviceGetAttribute(self, value, attribute, device):
        assert attribute == 16 and device in DEVICES
        value[0] = PROCESSORS

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXTS[DEVICES.index(device)]

    def cuCtxGetCurrent(self, context):
        context[0] = (0, *self.contexts)[-1]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuModuleLoadDataEx(self, module, image, count, options, values):
        if not self.contexts:
            return INVALID_CONTEXT
        ptx, given = image.decode().partition("\n")[2], dict(zip(options[:count], values[:count], strict=True))
        version, own = re.search(r"\.target sm_(\d+)(a?)", ptx).groups()
        if int(version) > int(self.chip[3:]) or (own and version != self.chip[3:]):
            ctypes.memmove(given[5], said := b"ptxas fatal: not for this chip\0", min(len(said), given[6]))
            return INVALID_PTX
        module[0] = self.add_module(ptx, CONTEXTS.index(self.contexts[-1]))

    def cuModuleGetFunction(self, function, module, name):
        assert f".entry {name.decode()}(" in self.module(module)[0]
        function[0] = module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        if value > self.module(function)[1].target.scratch_bytes:
            return INVALID_VALUE
        self._allowed[function] = value

    def cuTensorMapEncodeTiled(self, made, type, rank, address, shape, strides, box, steps, *modes):
        """It refuses what cuda.h forbids. The map's first word then numbers its arguments."""
        size, (interleave, swizzle, _, fill) = {0: 1, 1: 2, 2: 4, 11: 4}[type], modes
        shape, strides, box, row = shape[:rank], strides[: rank - 1], box[:rank], box[0] * size
        assert (steps[:rank], interleave, fill) == ([1] * rank, 0, 0)
        if not self.contexts:
            return INVALID_CONTEXT
        rules = (
            ctypes.addressof(made.contents) % 64 == 0 and 0 < rank <= 5,
            not any(each % 16 for each in (address, *strides, row)),
            all(0 < each <= 1 << 32 for each in shape) and all(each < 1 << 40 for each in strides),
            all(0 < each <= 256 for each in box) and (not swizzle or row <= 16 << swizzle),
        )
        if not all(rules):
            return INVALID_VALUE
        self.maps.append(
            (tuple(shape), address, size, type == 11, tuple(strides), tuple(box), swizzle and 16 << swizzle)
        )
        made[0], made[1] = len(self.maps) - 1, SMALL_TENSOR_BIT

    def cuLaunchKernelEx(self, address, handle, parameters, extra):
        config, (ptx, function, home) = driver.CUlaunchConfig(address), self.module(handle)  # as NVIDIA lays it out
        programs, shared, stream = config.gridDimX, config.sharedMemBytes, int(config.hStream)
        others = [config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ]
        assert config.numAttrs == ("griddepcontrol.wait" in ptx)
        if config.numAttrs:
            attribute = driver.CUlaunchAttribute(c_size_t.from_address(address + 40).value)
            assert attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            assert attribute.value.programmaticStreamSerializationAllowed == 1
        assert (others, bool(extra)) == ([1, 1, int(re.search(r"\.reqntid (\d+)", ptx)[1]), 1, 1], False)
        assert shared == function.scratch_bytes * (".extern .shared" in ptx)
        if self.contexts[-1:] != [CONTEXTS[home]]:
            return INVALID_HANDLE
        if not 0 < programs < 1 << 31 or shared > self._allowed.get(handle, 48 << 10):
            return INVALID_VALUE
        declared = re.findall(r"^\t\.param .*?(32|64|b8) (?:\.ptr .* )?\w+(?:\[128\])?,?$", ptx, re.MULTILINE)
        sizes = [{"32": 4, "64": 8, "b8": 16}[each] for each in declared]
        values = [int.from_bytes(ctypes.string_at(parameters[at], size), "little") for at, size in enumerate(sizes)]
        own, shapes = len(function.param_names), {}
        for value, (at, map) in zip(values[own:], tensor_maps(function), strict=True):
            shapes[at, map.start], *given = self.maps[value % (1 << 64)]
            assert given == [values[at] + map.start, map.format.bytes, map.format is tf32, *map[2:5]]
            whole, before = self.memory(values[at] + map.start, home)
            assert bool(value >> 64) == (len(whole) - before >= 1 << 17)
        self.enqueue(handle, programs, stream, values[:own], shapes)
