"""What the stand-ins for both vendors share: PyTorch with two GPUs, whose launches run in the emulator."""

import ctypes
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from tilery import codegen, emulator
from tilery.ir.nvidia_rules import TENSOR_OPERAND
from tilery.runtime import cuda, device

LAUNCH_FAILED = 719  # in CUDA and in HIP
SIDE_STREAM = 0x7F00_1234_5678


class OnGpu(torch.Tensor):
    """Host memory that says it is on a GPU, and not on the first."""

    is_cuda, is_cpu, device = True, False, torch.device("cuda", 1)

    def data_ptr(self):
        storage = self.untyped_storage()
        MockGpu.active.allocations[storage.data_ptr()] = storage, self.device.index
        return super().data_ptr()

    def cpu(self):
        MockGpu.active.wait()
        return self.as_subclass(torch.Tensor).clone()

    def copy_(self, source):
        if not source.is_cuda:
            MockGpu.active.wait()
        return super().copy_(source)

    def record_stream(self, stream):
        MockGpu.active.recorded.append(stream.cuda_stream)


class OnFirstGpu(OnGpu):
    device = torch.device("cuda", 0)


def on_gpu(array, kind=OnGpu):
    """A copy, as aligned as PyTorch's allocations are."""
    bits = torch.from_numpy(array.view(f"i{array.itemsize}")).clone()
    return bits.view(getattr(torch, array.dtype.name)).as_subclass(kind)


class Foreign:
    """Another library's array on a GPU: a view of a copy of `array`. It holds its consumer to DLPack's protocol."""

    def __init__(self, array, view=lambda whole: whole, index=1):
        self.place = 10 if torch.version.hip else 2, index
        tensor = on_gpu(array, (OnFirstGpu, OnGpu)[index])
        tensor.data_ptr()
        self.array = view(tensor.numpy())

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream == {2: MockGpu.active.stream or 1, 10: MockGpu.active.stream}.get(self.place[0])
        capsule = self.array.__dlpack__(max_version=max_version)
        prototype = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
        start = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        (ctypes.c_int32 * 2).from_address(start + 40)[:] = self.place
        for at, change in ((32, -64), (72, 64)):  # the data, and the byte offset from there
            ctypes.c_uint64.from_address(start + at).value += change
        return capsule


class MockGpu:
    active = None
    run = staticmethod(emulator.run)

    def __init__(self, monkeypatch, chip, properties):
        MockGpu.active, self.chip, self.thread = self, chip, threading.local()
        self.stream, self.capturing, self.busy, self.miscalculates = 0, False, False, False
        self.failures, self.allocations = {}, {}
        self.modules, self.launches, self.grids, self.graph, self.recorded, self.errors = [], [], [], [], [], []
        self._functions, self._homes = {}, []  # the IR behind each module's code, and each module's device
        self._watch_the_compiler(monkeypatch)
        self._stand_in_for_pytorch(monkeypatch, SimpleNamespace(name="Mock", **properties))

    def _watch_the_compiler(self, monkeypatch):
        def watch(name):
            def watched(source, *rest):
                made = stage(source, *rest)
                self._functions[made] = self._functions[source] if rest else source
                return made

            stage = getattr(codegen, name)
            monkeypatch.setattr(codegen, name, watched)

        for name in ("to_llvm", "to_assembly", "to_binary"):
            watch(name)

    def _stand_in_for_pytorch(self, monkeypatch, properties):
        @contextmanager
        def current(place):
            before, self.thread.device = self.current, place.index
            try:
                yield
            finally:
                self.thread.device = before

        def empty(*shape, device=None, **options):
            if str(device).startswith("cuda"):
                return on_host(*shape, **options).as_subclass((OnFirstGpu, OnGpu)[device.index])
            return on_host(*shape, device=device, **options)

        on_host = torch.empty
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(torch.cuda, "device", current)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=self.stream, synchronize=self.wait)
        )
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: self.current, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        self.restart()

    def restart(self):
        """Forget what a new process would not know."""
        device.device_at.cache_clear()
        cuda._direct.cache_clear()

    @property
    def current(self):
        """Each thread has its own current device, at first the first."""
        return getattr(self.thread, "device", 0)

    def wait(self):
        assert not self.capturing, "nothing may wait for a stream that is being captured"
        self.busy = False

    def call(self, name, *arguments):
        """A function of the driver's, as C calls it."""
        try:
            return self.failures.get(name) or getattr(self, name)(*arguments) or 0
        except Exception as error:  # ctypes would print it and go on
            self.errors.append(error)
            return LAUNCH_FAILED

    def add_module(self, code, index):
        """Its handle, which is more than an int holds."""
        self.modules.append(code)
        self._homes.append(index)
        return len(self.modules) << 40

    def module(self, handle):
        """Its code, its IR and its device."""
        code = self.modules[at := (handle >> 40) - 1]
        return code, self._functions[code], self._homes[at]

    def memory(self, address, index):
        """The bytes from `address` to the end of its allocation, and how many lie before it."""
        if not address:  # an empty tensor's
            return np.empty(0, np.uint8), 0
        found = ((at, each) for at, each in self.allocations.items() if 0 <= address - at < each[0].nbytes())
        start, (storage, home) = next(found)
        assert home == index, "a kernel can reach only its own device's memory"
        return np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(start)), address - start

    def enqueue(self, handle, programs, stream, values, shapes=None):
        """All is copied, so a graph can keep it. `shapes` are those of the tensor maps, by parameter and start."""
        self.launches.append(stream or 0)
        self.grids.append(programs)
        self.graph.append((handle, programs, values, shapes))
        if not self.capturing:
            self.replay()

    def replay(self):
        """Run what has been launched or captured since the last time."""
        self.busy = True
        for handle, programs, values, shapes in self.graph:
            _, function, index = self.module(handle)
            for op in function.body.walk():
                if op.name in TENSOR_OPERAND:
                    at = function.body.params.index(op.operands[TENSOR_OPERAND[op.name]])
                    op.detail = op.detail._replace(shape=shapes[at, op.detail.start])
            named = dict(zip(function.param_names, values, strict=True))
            pairs = zip(function.param_names, function.body.params, strict=True)
            buffers = {
                name: self._buffer(name, named[name], index) for name, x in pairs if x.type.format.kind == "pointer"
            }
            self.run(function, named | buffers, programs)
            if self.miscalculates:
                ctypes.memset(named.get("out") or named["d"], 0xFF, 4)
        self.graph.clear()

    def _buffer(self, name, address, index):
        whole, before = self.memory(address, index)
        if name in ("out", "workspace", "d"):
            return emulator.Buffer(whole[before:], "inout")
        buffer = emulator.Buffer(whole, "input")
        buffer.first = before  # negative strides reach back from there
        buffer.phase += before
        return buffer
