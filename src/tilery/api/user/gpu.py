"""A user's kernel on a GPU: on its tensors' device, and on that device's current stream."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tilery.api.gpu_launch import cached_code, vouch_for
from tilery.api.on_gpu import inspect_on
from tilery.api.user.compiled import Code
from tilery.api.user.launch import Launch
from tilery.api.user.places import Place, Planner
from tilery.errors import TileryError
from tilery.runtime.arrays import Array, Signature
from tilery.runtime.device import Device, device_of
from tilery.runtime.entry import Door


@dataclass(frozen=True)
class Gpu(Place):
    device: Device = field(kw_only=True, repr=False)

    @staticmethod
    def holding(tensor: Any) -> Gpu:
        device = device_of(tensor)
        return Gpu(device.target, device=device)

    def current(self) -> AbstractContextManager[object]:
        return self.device.current()  # type: ignore[no-any-return]

    def inspect(self, name: str, value: Any) -> tuple[Signature | None, int, object]:
        return inspect_on(self.device, name, value)

    def allocate(self, name: str, array: Array) -> tuple[Any, int]:
        made = self.device.empty(array.shape, array.format)
        return made, made.data_ptr()

    def door(self, launch: Launch, plan: Planner) -> Door:
        device, function = self.device, launch.kernel.function
        if self.target.architecture == "amd" and launch.programs * function.threads >> 32:
            raise TileryError(f"{launch.programs} programs have more than the 2^32 threads of one launch on AMD")
        for instruction in launch.kernel.instructions:
            vouch_for(device, instruction)
        start = _loaded(device, launch.kernel.code).launcher(launch.programs, function.threads)
        return lambda *addresses: start(device.stream_handle(), *addresses, *launch.words)


@lru_cache(maxsize=1024)
def _loaded(device: Device, code: Code) -> Any:
    return device.load(cached_code(device, f"{code!r} {device.target!r}", lambda: code.function), code.function.name)
