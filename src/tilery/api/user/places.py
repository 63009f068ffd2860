"""Where a user's kernel can run: on this CPU, in the emulator, or on the GPU that holds its tensors."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from tilery.api import amx
from tilery.api.user.compiled import Code
from tilery.api.user.launch import Launch
from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.ir import Function
from tilery.kernels.cpu.schedule import WORK_PER_THREAD
from tilery.runtime import arrays, interrupts, threads
from tilery.runtime.amx import without_amx
from tilery.runtime.arrays import Array, Signature
from tilery.runtime.entry import Door
from tilery.runtime.host import host_target
from tilery.runtime.jit import compiled
from tilery.runtime.memory import address_of

MOST_EMULATED_WORK, MOST_EMULATED_IN_ONE = 1 << 34, 1 << 28  # operations: of a launch, and of one program
# Up to these, a launch comes back to Python between programs often enough for Ctrl-C.
_SHORT_LAUNCH, _SHORT_PROGRAM = 1 << 40, 1 << 28

Planner = Callable[[Target], Launch]


@dataclass(frozen=True)
class Place:
    """This CPU. The others differ from it where they must."""

    target: Target
    threads: int = 1

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def inspect(self, name: str, value: Any) -> tuple[Signature | None, int, object]:
        return arrays.inspect(value, name)

    def allocate(self, name: str, array: Array) -> tuple[Any, int]:
        """A new array, and its address."""
        try:
            made = arrays.allocator(array)()
        except (MemoryError, RuntimeError, ValueError) as error:
            raise TileryError(f"{name} cannot be allocated: {error}") from None
        return made, arrays.new_tensor_address(made) if array.is_torch else address_of(made)

    def door(self, launch: Launch, plan: Planner) -> Door:
        """A function that takes the arrays' addresses. `plan` gives the launch for another target."""
        on_tiles = [each for each in launch.kernel.instructions if each.unit == "tiles"]
        if launch.kernel.uses_amx and not amx.may_run(self.target, on_tiles):
            launch = plan(without_amx(self.target))
        # The estimate counts operations, of which a core does several at once.
        count = max(1, min(self.threads, launch.programs, launch.work // (4 * WORK_PER_THREAD)))
        function, work = launch.kernel.function, min(launch.work, _SHORT_LAUNCH)
        may_last = launch.most_work > min(_SHORT_LAUNCH, launch.programs * _SHORT_PROGRAM)
        kernel = compiled(function.name, _watching if may_last else Code.trace, launch.kernel.code, function.target)
        pointers = range(len(launch.arrays) + may_last)
        enter = threads.launcher(kernel, launch.programs, count, work, pointers, launch.words)
        return interrupts.interruptible(enter) if may_last else enter


def _watching(code: Code, target: Target) -> Function:
    return interrupts.watching(code.function)


class Emulator(Place):
    def door(self, launch: Launch, plan: Planner) -> Door:
        from tilery import emulator

        if launch.work > min(MOST_EMULATED_WORK, launch.programs * MOST_EMULATED_IN_ONE):
            raise TileryError(
                f"the emulator runs up to 2^34 operations, and 2^28 in each program, but this launch has about "
                f"{launch.work} in {launch.programs}; use smaller arrays"
            )

        def buffer(name: str, address: int) -> emulator.Buffer:
            is_written = name in launch.signature.outputs
            memory = arrays.as_bytes(launch.arrays[name], address, is_written)
            return emulator.Buffer(memory, "output" if name in launch.new else "inout" if is_written else "input")

        def run(*addresses: int) -> None:
            emulator.run(
                launch.kernel.function,
                [*map(buffer, launch.arrays, addresses, strict=True), *launch.numbers],
                launch.programs,
            )

        return run


def find(values: Iterable[Any], emulate: object = None) -> Place:
    if emulate is not None:
        from tilery.api.emulated import emulated_target

        return Emulator(emulated_target(emulate))
    for value in values:
        if arrays.is_tensor(value) and value.is_cuda:
            from tilery.api.user.gpu import Gpu

            return Gpu.holding(value)
    return Place(host_target(), threads.get_num_threads())
