"""A stand-in for an AMD GPU under PyTorch: HIP's library as C callbacks, whose launches run in the emulator."""

import ctypes
import io
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from types import SimpleNamespace

import msgpack
import numpy as np
import torch
from elftools.elf.elffile import ELFFile

from tilery import codegen, emulator
from tilery.runtime import device, hip

NO_BINARY, NOT_FOUND, LAUNCH_FAILURE = 209, 500, 719
MEANINGS = {NO_BINARY: b"no kernel image is available", NOT_FOUND: b"not found", LAUNCH_FAILURE: b"launch failure"}


def metadata(binary):
    """The one kernel's entry in a code object's note."""
    (note,) = ELFFile(io.BytesIO(binary)).get_section_by_name(".note").iter_notes()
    assert (note["n_name"], note["n_type"]) in (("AMDGPU", 32), ("AMDGPU", "NT_AMDGPU_METADATA"))
    whole = msgpack.unpackb(note["n_descdata"])
    (kernel,) = whole["amdhsa.kernels"]
    return kernel | {"target": whole["amdhsa.target"]}


class OnGpu(torch.Tensor):
    """Host memory that says it is on a GPU."""

    is_cuda, is_cpu, device = True, False, torch.device("cuda", 1)
    storages = {}  # noqa: RUF012 - every allocation, by address

    def data_ptr(self):
        storage = self.untyped_storage()
        OnGpu.storages[storage.data_ptr()] = storage
        return super().data_ptr()

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    def record_stream(self, stream):
        pass


def _from(address):
    """The bytes from `address` to the end of its allocation."""
    ends = (start + each.nbytes() for start, each in OnGpu.storages.items() if 0 <= address - start < each.nbytes())
    return np.ctypeslib.as_array((ctypes.c_uint8 * (next(ends) - address)).from_address(address))


class MockGpu:
    def __init__(self, monkeypatch, chip):
        self.chip, self.stream, self.capturing, self.current = chip, 0, False, None
        self.failure, self.miscalculates = 0, False
        self.modules, self.launches, self.errors = [], [], []
        self._functions = {}  # the IR behind each code object
        self._watch_the_compiler(monkeypatch)
        self._stand_in_for_hip(monkeypatch)
        self._stand_in_for_pytorch(monkeypatch)

    def _watch_the_compiler(self, monkeypatch):
        to_llvm, to_binary, texts = codegen.to_llvm, codegen.to_binary, {}
        self._texts = texts

        def llvm(function):
            texts[text := to_llvm(function)] = function
            return text

        def binary(text, target):
            self._functions[code := to_binary(text, target)] = texts[text]
            return code

        monkeypatch.setattr(codegen, "to_llvm", llvm)
        monkeypatch.setattr(codegen, "to_binary", binary)

    def _stand_in_for_hip(self, monkeypatch):
        def exported(function, *types):
            def guarded(*arguments):
                try:
                    return function(*arguments) or 0
                except Exception as error:  # ctypes would print it and go on
                    self.errors.append(error)
                    return LAUNCH_FAILURE

            self._callbacks.append(callback := CFUNCTYPE(c_int, *types)(guarded))
            return CFUNCTYPE(c_int)(ctypes.cast(callback, c_void_p).value)  # with no prototype, as dlsym gives it

        self._callbacks, handle = [], POINTER(c_void_p)
        library = SimpleNamespace(
            hipRuntimeGetVersion=exported(lambda number: number.__setitem__(0, 70000000), POINTER(c_int)),
            hipModuleLoadData=exported(self._load, handle, c_void_p),
            hipModuleGetFunction=exported(self._find, handle, c_void_p, c_char_p),
            hipModuleLaunchKernel=exported(self._launch, c_void_p, *[c_uint] * 7, c_void_p, handle, handle),
            hipGetErrorString=lambda code: MEANINGS[code],
        )
        monkeypatch.setattr(hip, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: library}))
        hip._library.cache_clear()

    def _stand_in_for_pytorch(self, monkeypatch):
        @contextmanager
        def current(place):
            before, self.current = self.current, place
            try:
                yield
            finally:
                self.current = before

        properties = SimpleNamespace(name="Mock", gcnArchName=f"{self.chip}:sramecc+:xnack-")
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(torch.cuda, "device", current)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=self.stream))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        monkeypatch.setattr(device, "_devices", {})
        monkeypatch.setattr(OnGpu, "storages", {})

    def _load(self, module, image):
        """As HIP does, this finds the image's length from its section headers."""
        header = ctypes.string_at(image, 64)
        table, size, count = (int.from_bytes(header[at:end], "little") for at, end in ((40, 48), (58, 60), (60, 62)))
        code = ctypes.string_at(image, table + size * count)
        assert self.current == OnGpu.device
        if ELFFile(io.BytesIO(code))["e_type"] != "ET_DYN" or not metadata(code)["target"].endswith(self.chip):
            return NO_BINARY
        self.modules.append(code)
        module[0] = len(self.modules) << 40  # more than an int holds

    def _find(self, function, module, name):
        if name.decode() != metadata(self.modules[(module >> 40) - 1])[".name"]:
            return NOT_FOUND
        function[0] = module

    def _launch(self, handle, *rest):
        programs, *others, shared, stream, parameters, extra = rest
        code = self.modules[(handle >> 40) - 1]
        kernel, function = metadata(code), self._functions[code]
        assert (others, shared, bool(extra)) == ([1, 1, kernel[".max_flat_workgroup_size"], 1, 1], 0, False)
        assert self.current == OnGpu.device
        if self.failure:
            return self.failure
        arguments = []
        for at, argument in enumerate(kernel[".args"]):
            value = int.from_bytes(ctypes.string_at(parameters[at], argument[".size"]), "little")
            if argument[".value_kind"] == "global_buffer":
                is_written = function.param_names[at] in ("out", "workspace")
                value = emulator.Buffer(_from(value), "inout" if is_written else "input")
            arguments.append(value)
        emulator.run(function, arguments, programs)
        if self.miscalculates:
            ctypes.memset(c_void_p.from_address(parameters[2]).value, 0xFF, 4)
        self.launches.append(stream or 0)
