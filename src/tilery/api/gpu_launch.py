"""A plan's kernel on a real GPU, and the small known product that it must get right before it is trusted."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.api import plane_codec, shapes
from tilery.api.gpu_operands import GpuForm, GpuQuantized
from tilery.api.plane_codec import Parts
from tilery.catalog import Instruction
from tilery.errors import TileryError
from tilery.formats import Format, u8
from tilery.ir import Function
from tilery.kernels.choice import Family, Plan, family, plan, trace
from tilery.kernels.codes import is_coded
from tilery.kernels.gpu.schedule import GpuSchedule
from tilery.kernels.problem import Storage
from tilery.runtime import arrays
from tilery.runtime import cache as disk
from tilery.runtime.device import Device
from tilery.runtime.entry import Door
from tilery.scaled_formats import unscaled

_PASSED = b"passed"


def cached_code(device: Device, description: str, traced: Callable[[], Function]) -> bytes:
    if (code := disk.read(description)) is None:
        code = device.code(traced())
        disk.write(description, code)
    return code


@cache
def _loaded(device: Device, kernel: Plan) -> Any:
    """A module is never unloaded, so all the calls that can share one must."""
    return device.load(cached_code(device, f"gpu matmul {kernel!r}", lambda: trace(kernel)), "matmul")


def launcher(device: Device, chosen: Plan) -> Door:
    """A function of a stream, and the addresses of a, b, out and any bias."""
    kernel, size, maps = _loaded(device, chosen.kernel), chosen.workspace_bytes, [chosen.maps] * bool(chosen.maps)
    launches = [(kernel.launcher(count, chosen.threads, *maps), (*more.values(),)) for count, more in chosen.launches]

    def run(*given: int) -> None:
        if size:  # PyTorch hands freed memory only to later work on the same stream, so this can go at once
            workspace = device.empty((size,), u8)
            given += (workspace.data_ptr(),)
        for launch, numbers in launches:
            launch(*given, *numbers)

    return run


def trusted_launcher(device: Device, chosen: Plan) -> Door:
    _require_known_answer(device, family(chosen))
    return launcher(device, chosen.in_size_class())


def vouch_for(device: Device, instruction: Instruction) -> None:
    """Before a user's kernel runs, check its instruction through the matmul, if the matmul can use that one."""
    shapes_of = zip((instruction.a, instruction.b, instruction.c), ((64, 256), (256, 64), (64, 64)), strict=True)
    a, b, c = (arrays.contiguous(fragment.format, shape) for fragment, shape in shapes_of)
    try:
        chosen = plan(shapes.to_problem(a, b, c, None, (None, None)), device.target, GpuSchedule(instruction.name))
    except TileryError:
        return
    _require_known_answer(device, family(chosen))


@cache
def _require_known_answer(device: Device, kind: Family) -> None:
    """Once for each family of kernels. Only a pass is remembered, here and on disk."""
    description = f"known answer {device.description} {kind!r}"
    if disk.read(description) == _PASSED:
        return
    device.require_not_capturing("the first product of its kind checks a known answer")
    rng, instruction, (m, n, k) = np.random.default_rng(0), kind.instruction, kind.sizes
    left, a_form, a_memory, x = _sample(rng, kind.a, m, k, is_left=True)
    right, b_form, b_memory, y = _sample(rng, kind.b, n, k, is_left=False)
    problem = shapes.to_problem(left, right, arrays.contiguous(instruction.c.format, (m, n)), None, (a_form, b_form))
    chosen = kind.plan(problem, device.target)
    tensors = device.upload(a_memory), device.upload(b_memory), device.empty((m, n), instruction.c.format).fill_(-1)
    launcher(device, chosen)(device.stream_handle(), *(each.data_ptr() for each in tensors))
    # Every sum is a small integer. gfx11 may still be out by a last bit.
    wrong = ~(np.abs(np.asarray(tensors[2].cpu()) - x.T @ y) < 0.25)
    if wrong.any():
        raise TileryError(
            f"{device.description} got {wrong.sum()} of {wrong.size} elements of a known product wrong with "
            f"{instruction.name}, so Tilery will not use it; multiply on the CPU, and please report this"
        )
    disk.write(description, _PASSED)


def _small_integers(rng: np.random.Generator, format: Format, shape: tuple[int, int], choices: list[int]) -> Any:
    """As stored, and as numbers."""
    kept = [each for each in choices if each >= format.min and (not is_coded(format) or each in format.values())]
    picked = rng.integers(len(kept), size=shape)
    if is_coded(format):
        return np.array([format.values().index(each) for each in kept], np.uint8)[picked], np.array(kept)[picked]
    return np.array(kept).astype(arrays.numpy_dtype(format))[picked], np.array(kept)[picked]


def _sample(
    rng: np.random.Generator, storage: Storage, outer: int, k: int, is_left: bool
) -> tuple[arrays.Array, GpuForm | None, NDArray[Any], NDArray[Any]]:
    """An operand that is stored as `storage` says: its description, its memory, and its values as K x outer."""
    format = storage.coding.format if storage.coding else unscaled(storage.format)
    stored, values = _small_integers(rng, format.element, (k, outer), [-2, -1, 0, 1, 2, 3])
    shape = (outer, k) if is_left else (k, outer)
    if storage.coding:
        counts = (-(-k // level.span) if level.span else 1 for level in format.levels)
        levels = [
            _small_integers(rng, level.format, (count, outer), [1] if level.divides else [1, 2])[0]
            for level, count in zip(format.levels, counts, strict=True)
        ]
        parts, form = Parts(stored.view(np.uint8), levels), GpuForm.of(format, shape, is_left)
        memory = GpuQuantized(form, lambda _, at: Parts(parts.codes[:, at], [each[:, at] for each in levels])).memory
        return form.array(), form, memory, plane_codec.values(parts, format).astype(np.float64)
    stored = np.ascontiguousarray(stored.T).T if storage.order == "rows" else stored
    strides = stored.strides[::-1] if is_left else stored.strides
    return arrays.Array(format.element, shape, strides), None, stored.ravel("K"), values.astype(np.float64)
