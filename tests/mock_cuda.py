"""A stand-in for an NVIDIA GPU under PyTorch. The real cuda-bindings calls it, and its launches run in the emulator."""

import ctypes
import re
import subprocess
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace

import torch
from mock_hip import MockGpu, OnGpu, _from

from tilery import codegen, emulator
from tilery.codegen.tools import _linker
from tilery.formats import tf32
from tilery.ir.nvidia_rules import tensor_maps
from tilery.runtime.host import real_host

INVALID_VALUE, INVALID_CONTEXT, INVALID_PTX, LAUNCH_FAILED = 1, 201, 218, 719
CONTEXT, PROCESSORS, SMALL_TENSOR_BIT = 0xC0 << 40, 2, 1 << 21
Out, Words, Longs = POINTER(c_size_t), POINTER(c_uint), POINTER(c_uint64)

# cuda-bindings finds every other function through this one.
_LIBRARY = """
@resolver = global ptr null
define i32 @cuGetProcAddress_v2(ptr %name, ptr %found, i32 %version, i64 %flags, ptr %status) {
  %resolve = load ptr, ptr @resolver
  %code = call i32 %resolve(ptr %name, ptr %found)
  ret i32 %code
}
"""
_PROTOTYPES = {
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
    "cuLaunchKernel": [c_size_t, *[c_uint] * 7, c_size_t, Out, Out],
}


@cache
def _install(folder):
    """Load a libcuda.so.1 whose functions go to `MockCuda.active`. It stays for the life of the process."""

    def forward(name):
        def call(*arguments):
            mock = MockCuda.active
            try:
                return mock.failures.get(name) or getattr(mock, name)(*arguments) or 0
            except Exception as error:  # ctypes would print it and go on
                mock.errors.append(error)
                return LAUNCH_FAILED

        return CFUNCTYPE(c_int, *_PROTOTYPES[name])(call)

    functions = {name.encode(): forward(name) for name in _PROTOTYPES}

    @CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p))
    def resolve(name, found):
        found[0] = ctypes.cast(functions.get(name), c_void_p)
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
    active = None

    def __init__(self, monkeypatch, capability, folder):
        super().__init__(monkeypatch, f"sm_{capability}")
        _install(folder)
        MockCuda.active, self.failures, self.maps, self.grids, self.graph = self, {}, [], [], []
        self._thread, self._allowed = threading.local(), {}
        properties = SimpleNamespace(name="Mock", major=capability // 10, minor=capability % 10)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)

    def _stand_in_for_hip(self, monkeypatch):
        """There is none. The IR behind a module is found by its PTX."""
        to_assembly = codegen.to_assembly

        def assembly(text, target):
            self._functions[ptx := to_assembly(text, target)] = self._texts[text]
            return ptx

        monkeypatch.setattr(codegen, "to_assembly", assembly)

    @property
    def contexts(self):
        return vars(self._thread).setdefault("stack", [])

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        version[0] = 12080

    def cuDeviceGet(self, device, ordinal):
        assert ordinal == OnGpu.device.index
        device[0] = 100 + ordinal

    def cuDeviceGetAttribute(self, value, attribute, device):
        assert (attribute, device) == (16, 101)
        value[0] = PROCESSORS

    def cuDevicePrimaryCtxRetain(self, context, device):
        assert device == 101
        context[0] = CONTEXT

    def cuCtxGetCurrent(self, context):
        context[0] = (0, *self.contexts)[-1]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuModuleLoadDataEx(self, module, image, count, options, values):
        if self.contexts[-1:] != [CONTEXT]:
            return INVALID_CONTEXT
        ptx, given = image.decode().partition("\n")[2], dict(zip(options[:count], values[:count], strict=True))
        version, own = re.search(r"\.target sm_(\d+)(a?)", ptx).groups()
        if int(version) > int(self.chip[3:]) or (own and version != self.chip[3:]) or self.failure:
            ctypes.memmove(given[5], said := b"ptxas fatal: not for this chip\0", min(len(said), given[6]))
            return INVALID_PTX
        self.modules.append(ptx)
        module[0] = len(self.modules) << 40
        return 0

    def cuModuleGetFunction(self, function, module, name):
        assert f".entry {name.decode()}(" in self.modules[(module >> 40) - 1]
        function[0] = module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self._allowed[function] = value

    def cuTensorMapEncodeTiled(self, made, type, rank, address, shape, strides, box, steps, *modes):
        """It refuses what cuda.h says that the driver does. The map's first word then numbers its arguments."""
        size, (interleave, swizzle, _, fill) = {0: 1, 1: 2, 2: 4, 11: 4}[type], modes
        shape, strides, box, row = shape[:rank], strides[: rank - 1], box[:rank], box[0] * size
        assert (steps[:rank], interleave, fill) == ([1] * rank, 0, 0)
        if any(each % 16 for each in (address, *strides, row)) or max(box) > 256 or (swizzle and row > 16 << swizzle):
            return INVALID_VALUE
        self.maps.append((address, size, type == 11, *map(tuple, (shape, strides, box)), swizzle and 16 << swizzle))
        made[0], made[1] = len(self.maps) - 1, SMALL_TENSOR_BIT
        return 0

    def cuLaunchKernel(self, handle, programs, *rest):
        *others, shared, stream, parameters, extra = rest
        ptx = self.modules[(handle >> 40) - 1]
        function, threads = self._functions[ptx], int(re.search(r"\.reqntid (\d+)", ptx)[1])
        assert (others, bool(extra), self.contexts[-1]) == ([1, 1, threads, 1, 1], False, CONTEXT)
        assert shared == function.scratch_bytes * (".extern .shared" in ptx) <= self._allowed.get(handle, 48 << 10)
        declared = re.findall(r"^\t\.param .*?(32|64|b8) (?:\.ptr .* )?\w+(?:\[128\])?,?$", ptx, re.MULTILINE)
        sizes = [{"32": 4, "64": 8, "b8": 16}[each] for each in declared]
        values = [int.from_bytes(ctypes.string_at(parameters[at], size), "little") for at, size in enumerate(sizes)]
        own = len(function.param_names)
        for value, (at, map) in zip(values[own:], tensor_maps(function), strict=True):
            assert self.maps[value % (1 << 64)] == (values[at], map.format.bytes, map.format is tf32, *map[1:])
            assert bool(value >> 64) == (len(_from(values[at])) >= 1 << 17)
        self.launches.append(stream)
        self.grids.append(programs)
        self.graph.append((function, values[:own], programs))
        if not self.capturing:
            self.replay()
            self.graph.clear()

    def replay(self):
        for function, values, programs in self.graph:
            named, buffers = dict(zip(function.param_names, values, strict=True)), {}
            for name, param in zip(function.param_names, function.body.params, strict=True):
                if param.type.format.kind == "pointer":
                    role = "inout" if name in ("out", "workspace", "d") else "input"
                    buffers[name] = emulator.Buffer(_from(named[name]), role)
            self.run(function, named | buffers, programs)
            if self.miscalculates:
                ctypes.memset(named.get("out") or named["d"], 0xFF, 4)

    run = staticmethod(emulator.run)
