"""Turning a Python function into a kernel, and what a kernel can ask about where it runs."""

from collections.abc import Callable

from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.formats import Format
from tilery.ir import Builder, Function
from tilery.lang.context import ACTIVE, builder
from tilery.lang.tile import Tile, round_up, scalar, wrap


def trace(
    body: Callable[..., object],
    target: Target,
    params: dict[str, Format],
    name: str,
    is_kernel: bool = True,
    waves: int = 1,
) -> Function:
    """Run `body` with a scalar tile for each of `params`, passed by name, and give the IR that it emitted."""
    active = Builder(name, target, params, is_kernel)
    active.function.waves = waves
    token = ACTIVE.set(active)
    try:
        result = body(**dict(zip(params, map(wrap, active.function.body.params), strict=True)))
    finally:
        ACTIVE.reset(token)
    if isinstance(result, Tile):
        active.function.body.yields = (result.value,)
    return active.finish()


def target() -> Target:
    return builder().function.target


def program_id() -> Tile:
    """Which program of the grid this is. A program is one workgroup on a GPU, and one task on a CPU."""
    return wrap(builder().value("program"))


def program_count() -> Tile:
    """How many programs the grid has. A kernel that asks is launched with at most one for each multiprocessor."""
    return wrap(builder().value("programs"))


def lane_id() -> Tile:
    """Which thread of its program this is, counted through all its waves."""
    return wrap(builder().value("lane"))


def wave_id() -> Tile:
    """Which wave of its program this is."""
    return wrap(builder().value("wave")) if builder().function.waves != 1 else scalar(0)


def scratch(size: int, alignment: int = 128) -> Tile:
    """A pointer to `size` uninitialised bytes of this program's own: shared memory on a GPU."""
    function = builder().function
    if alignment not in ((128,) if function.target.is_cpu else (128, 256, 512, 1024)):
        raise TileryError(f"scratch is aligned to 128 bytes, or on a GPU to 256, 512 or 1024, not to {alignment!r}")
    if type(size) is not int or size < 0:
        raise TileryError(f"scratch takes a number of bytes that is known while tracing, not {size!r}")
    start = round_up(function.scratch_bytes, alignment)
    function.scratch_bytes = start + round_up(size, 128)
    return wrap(builder().value("scratch", detail=(start, size)))
