"""Which of NVIDIA's ways suit a problem. Like the other defaults, these have not been timed on a GPU."""

from typing import Literal

from tilery.catalog import Target
from tilery.kernels.gpu.engines import GpuEngine, Side
from tilery.kernels.gpu.memory import Source
from tilery.kernels.gpu.tiling import least_tiles_k
from tilery.kernels.gpu.words import WIDEST


def with_copies(engine: GpuEngine, target: Target, sources: tuple[Source, Source], given: dict[str, int]) -> GpuEngine:
    """The engine with both operands brought by cp.async, if the chip, they and the `given` schedule allow it."""
    if "sm_80" not in target.features or given.get("stages") == 1 or not sources[0].k:
        return engine
    a, b = (side._replace(way=_way(side, source)) for side, source in zip(engine.sides, sources, strict=True))
    wide = max(a, b, key=lambda side: side.pitch)
    if not (a.way and b.way) or wide.pitch < wide.bits or (a.pitch != b.pitch and "turned" in (a.way, b.way)):
        return engine
    copying = engine._replace(a=a, b=b)
    # A lane reads one unit or more of the wider operand in each step.
    if 0 < engine.block * wide.pitch < 8 * WIDEST * wide.groups:
        return engine
    return copying if given.get("tiles_k", 1 << 30) >= least_tiles_k(copying) else engine


def is_crowded(engine: GpuEngine, target: Target, sources: tuple[Source, Source]) -> bool:
    """Whether ptxas would spill with 128 sums in each lane."""
    if target.architecture != "nvidia":
        return False
    is_plain = "sm_80" not in target.features and all(each.step is None and each.alignment == 16 for each in sources)
    return bool(engine.instruction.scale_a) or engine.promotes or not (engine.is_matrix and (engine.copies or is_plain))


def _way(side: Side, source: Source) -> Literal["", "copied", "turned"]:
    element, format = side.stored.element, side.format
    if source.alignment < WIDEST or source.bits != element.bits:
        return ""
    if source.step is not None:  # ldmatrix transposes only 16-bit elements
        return "turned" if element is format and source.row == 2 == format.bytes else ""
    is_ready = element is format and element.bits == side.bits
    return "copied" if is_ready or (format.bits == 16 and element.bits in (4, 8)) else ""
