"""Why a plan is as it is, and what in it is slow or rounds."""

from collections.abc import Iterator

from tilery.kernels.gpu.engines import Side, block_scales
from tilery.kernels.gpu.memory import Source
from tilery.kernels.gpu.plan import Plan

NOT_RUN = "This kernel has not run on a GPU."


def notes(plan: Plan, named: bool) -> Iterator[str]:
    """`named` if the instruction was asked for."""
    tiling, instruction = plan.tiling, plan.tiling.engine.instruction
    if plan.passed_over:
        yield f"This is the multi-stage kernel. {plan.passed_over}"
    if plan.swapped:
        yield "With so few rows the transpose is computed, so A and B below have changed places."
    reason = "was asked for" if named else "is the fastest of the catalog's for these types"
    yield f"{instruction.name} {reason}. It sums in {instruction.c.format}."
    if not tiling.engine.is_matrix:
        faster = "precision='tf32' or 'bf16'" if "sm_80" in tiling.target.features else "f16 operands"
        yield f"That is no matrix instruction: the chip has none that is exact here. {faster} would use one."
    if tiling.engine.promotes:
        yield f"The engine sums only {tiling.step} of K at a time, and those partial sums are added in f32."
    if tiling.engine.copies:
        yield "cp.async brings both operands to shared memory as they are stored."
    elif "sm_80" in tiling.target.features:
        yield "The operands pass through registers: cp.async needs 16-byte alignment, and data usable as it lies."
    for name, side, source in zip("AB", tiling.engine.sides, plan.sources, strict=True):
        yield from _conversion(name, side, plan)
        yield from _reading(name, source, source.span(tiling.block[name == "B"]), plan)
    (rows, columns), stages = tiling.block, f"{tiling.stages} stage{'s' * (tiling.stages > 1)}"
    yield (
        f"Each workgroup has {tiling.waves} wave{'s' * (tiling.waves > 1)} and computes {rows}x{columns} sums, "
        f"taking {tiling.depth} of K at a time through {stages} of shared memory."
    )
    if tiling.waves_k > 1:
        yield f"{tiling.waves_k} waves share each slice of K, and their sums are added in a fixed order."
    if tiling.split_k > 1:
        yield (
            f"K is split between {tiling.split_k} workgroups. A second launch adds their sums in a fixed order, "
            f"from a workspace of {plan.workspace_bytes} bytes."
        )
    yield NOT_RUN


def _conversion(name: str, side: Side, plan: Plan) -> Iterator[str]:
    element, block = side.stored.element, plan.tiling.engine.block
    if side.shift:
        yield f"{name} is shifted by {side.shift} to fit {side.format}, and the sums are corrected: exact."
    elif not side.format.holds(element):
        yield f"{name} is rounded from {element} to {side.format}, as precision={plan.problem.precision!r} permits."
    elif side.format is not element:
        verb = "decoded" if side.stored.scales else "widened"
        yield f"{name} is {verb} from {side.stored} to {side.format}: exact."
    if block_scales(side.stored):
        how = f"to the sums of each {block} of K" if block else "by the instruction"
        yield f"{name}'s block scales are applied {how}."


def _reading(name: str, source: Source, span: int | None, plan: Plan) -> Iterator[str]:
    if source.is_slow:
        way = "an even length, or K contiguous," if source.row * 8 == source.bits else "a contiguous axis"
        yield f"{name} is read in pieces of less than 4 bytes, which is slow; {way} would allow wider loads."
    elif source.step is not None and not plan.tiling.engine.copies:
        yield f"{name} is transposed in registers, because K is not its contiguous axis."
    if source.alignment < 16 and not source.is_slow:
        yield f"{name}'s loads are aligned to only {source.alignment} bytes, which is slower than 16."
    if (span is None or span >= 1 << 31) and plan.tiling.target.architecture == "amd":
        yield f"{name}'s strides are negative or span 2 GiB, so it is read with 64-bit addresses, which is slower."
