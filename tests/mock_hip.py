"""A stand-in for HIP's library, as C callbacks."""

import ctypes
import io
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from functools import partial
from types import SimpleNamespace

import msgpack
import torch
from elftools.elf.elffile import ELFFile
from mock_gpu import LAUNCH_FAILED, MockGpu

from tilery.runtime import hip

INVALID_VALUE, INVALID_DEVICE, NO_BINARY, NOT_FOUND = 1, 101, 209, 500
Handle = POINTER(c_void_p)
_PROTOTYPES = {
    "hipRuntimeGetVersion": [POINTER(c_int)],
    "hipModuleLoadData": [Handle, c_void_p],
    "hipModuleGetFunction": [Handle, c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, Handle, Handle],
}


def metadata(binary):
    """The one kernel's entry in a code object's note."""
    (note,) = ELFFile(io.BytesIO(binary)).get_section_by_name(".note").iter_notes()
    assert (note["n_name"], note["n_type"]) in (("AMDGPU", 32), ("AMDGPU", "NT_AMDGPU_METADATA"))
    whole = msgpack.unpackb(note["n_descdata"])
    (kernel,) = whole["amdhsa.kernels"]
    return kernel | {"target": whole["amdhsa.target"]}


class MockHip(MockGpu):
    def __init__(self, monkeypatch, chip):
        super().__init__(monkeypatch, chip, {"gcnArchName": f"{chip}:sramecc+:xnack-"})
        self.last_error = 0
        self._callbacks = {name: CFUNCTYPE(c_int, *x)(partial(self.call, name)) for name, x in _PROTOTYPES.items()}
        # With no prototypes, as dlsym gives them.
        functions = {name: CFUNCTYPE(c_int)(ctypes.cast(x, c_void_p).value) for name, x in self._callbacks.items()}
        library = SimpleNamespace(
            **functions,
            hipGetErrorString=lambda code: b"launch failure" if code == LAUNCH_FAILED else b"another failure",
            hipGetLastError=lambda: setattr(self, "last_error", 0),
        )
        libraries = {torch._C.__file__: library}
        monkeypatch.setattr(hip, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": libraries.get}))
        monkeypatch.setattr(torch.version, "hip", "7.0")

    def restart(self):
        super().restart()
        hip._library.cache_clear()

    def call(self, name, *arguments):
        """An error stays until someone asks for it, as PyTorch does after each of its own launches."""
        code = super().call(name, *arguments)
        self.last_error = code or self.last_error
        return code

    def hipRuntimeGetVersion(self, number):
        number[0] = 70000000

    def hipModuleLoadData(self, module, image):
        """As HIP does, this finds the image's length from its section headers."""
        header = ctypes.string_at(image, 64)
        table, size, count = (int.from_bytes(header[at:end], "little") for at, end in ((40, 48), (58, 60), (60, 62)))
        code = ctypes.string_at(image, table + size * count)
        if ELFFile(io.BytesIO(code))["e_type"] != "ET_DYN" or not metadata(code)["target"].endswith(self.chip):
            return NO_BINARY
        module[0] = self.add_module(code, self.current)

    def hipModuleGetFunction(self, function, module, name):
        if name.decode() != metadata(self.module(module)[0])[".name"]:
            return NOT_FOUND
        function[0] = module

    def hipModuleLaunchKernel(self, handle, programs, *rest):
        *others, shared, stream, parameters, extra = rest
        code, _, home = self.module(handle)
        kernel = metadata(code)
        assert (others, shared, bool(extra)) == ([1, 1, kernel[".max_flat_workgroup_size"], 1, 1], 0, False)
        if home != self.current:
            return INVALID_DEVICE
        if not 0 < programs * others[2] < 1 << 32:
            return INVALID_VALUE
        sizes = [each[".size"] for each in kernel[".args"]]
        values = [int.from_bytes(ctypes.string_at(parameters[at], size), "little") for at, size in enumerate(sizes)]
        self.enqueue(handle, programs, stream, values)
