"""What comes between a plan that uses AMX and running it here: Linux's permission, and a known answer."""

import warnings
from collections.abc import Iterable
from functools import cache

import numpy as np

from tilery import catalog
from tilery import lang as tl
from tilery.catalog import Instruction, Target
from tilery.errors import TileryError
from tilery.formats import Format, bf16
from tilery.ir import Function
from tilery.kernels.cpu import amx_tile, schedule
from tilery.kernels.cpu.amx_recipes import SIDE
from tilery.kernels.cpu.recipe import Recipe, Schedule, Sums
from tilery.kernels.problem import Panels, Problem
from tilery.runtime import amx, host, threads
from tilery.runtime.jit import compiled

_DEPTH = 128


def plan_to_run(problem: Problem, target: Target, most_threads: int, wanted: Schedule | None) -> schedule.Plan:
    """`schedule.plan`, for a kernel that this process may run."""
    plan = schedule.plan(problem, target, most_threads, wanted)
    if not plan.recipe.uses_amx or may_run(target, [plan.recipe.engine.instruction]):
        return plan
    return schedule.plan(problem, amx.without_amx(target), most_threads, wanted)


def may_run(target: Target, instructions: Iterable[Instruction]) -> bool:
    """Whether Linux lets this process use AMX, with a warning if not. A wrong answer from the CPU is an error."""
    if refusal := _refusal(target):
        warnings.warn(refusal, RuntimeWarning, stacklevel=1)  # from one place, so that it is shown once
        return False
    for instruction in instructions:
        if error := wrong_answer(target, instruction):
            raise TileryError(f"{error}, so it is not to be trusted; set TILERY_TARGET=znver5 to use AVX-512 instead")
    return True


def plan_to_show(
    problem: Problem, target: Target, wanted: Schedule | None, instruction: str | None
) -> tuple[schedule.Plan, list[str]]:
    """The plan for one thread, and what to report about AMX. For the host, it is the plan that `matmul` would run."""
    plan = schedule.plan(problem, target, 1, wanted, instruction)
    if not plan.recipe.uses_amx:
        return plan, []
    if target is host.host_target() and not instruction and (refusal := _refusal(target)):
        return schedule.plan(problem, amx.without_amx(target), 1, wanted), [f"{refusal}."]
    return plan, _notes(plan.recipe)


def _refusal(target: Target) -> str | None:
    reason = amx.refusal() if host.can_run(target) else None
    return reason and f"{reason}, so AVX-512 answers instead"


def _notes(recipe: Recipe) -> list[str]:
    notes = [
        "A is copied in strips that stay in the L1 cache, while B's tiles stream past them from the L2.",
        "A process must ask Linux for AMX before it runs this code, as matmul does.",
    ]
    if recipe.pieces > 1:
        notes.append(f"Each weight times its scale is cut into {recipe.pieces} bf16 pieces, each multiplied: exact.")
    return notes


@cache
def wrong_answer(target: Target, instruction: Instruction) -> str | None:
    """Run the matmul's inner loop on small integers, in all eight tiles. Say what went wrong, if anything did."""
    a = _known(instruction.a.format, (SIDE, _DEPTH), 7)
    b = _known(instruction.b.format, (_DEPTH, SIDE), 11)
    sums = _known(instruction.c.format, (SIDE, SIDE), 13).astype(instruction.c.format.dtype)
    expected, group = sums + a @ b, 4 // instruction.b.format.bytes
    panel = b.reshape(-1, group, SIDE).swapaxes(1, 2)
    launch = threads.launcher(compiled("known", _trace, target, instruction.name), 1, 1, 1, range(3), ())
    launch(_bits(a, instruction.a.format), _bits(panel, instruction.b.format), sums)
    wrong = int(np.count_nonzero(sums != expected))
    return f"this CPU's {instruction.name} got {wrong} of {sums.size} known sums wrong" if wrong else None


def _known(format: Format, shape: tuple[int, int], step: int) -> np.typing.NDArray[np.int64]:
    """Numbers that cover a byte's whole range, signed or not. Every format here holds them, and their sums."""
    return (np.arange(shape[0] * shape[1]) * step % 251).reshape(shape) - 125 * (format.kind != "unsigned")


def _bits(values: np.typing.NDArray[np.int64], format: Format) -> object:
    if format is bf16:
        return (values.astype(np.float32, "C").view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(format.dtype, "C")


def _trace(target: Target, name: str) -> Function:
    instruction = next(each for each in catalog.instructions(target) if each.name == name)
    size = instruction.a.format.bytes

    def known(a: tl.Tile, b: tl.Tile, c: tl.Tile) -> None:
        left = tl.View(a, instruction.a.format, (SIDE, _DEPTH), (_DEPTH * size, size))
        right = Panels(SIDE, 4 // size, instruction.k).view(b, instruction.b.format, _DEPTH, SIDE)
        sums = tl.View(c, instruction.c.format, (SIDE, SIDE), (4 * SIDE, 4))
        amx_tile.accumulate(instruction, left, right, _DEPTH, (SIDE, SIDE), Sums(sums, True, sums, False))

    return tl.trace(known, target, dict.fromkeys("abc", tl.pointer), "known")
