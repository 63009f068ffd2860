"""Running an instruction's model on arrays of bit patterns."""

from collections.abc import Callable
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np

from tilery.catalog import Instruction, Target, lookup
from tilery.catalog.models import model, partial_sums
from tilery.catalog.operands import Fragment
from tilery.catalog.records import OPERANDS
from tilery.errors import TileryError
from tilery.numerics import kernel
from tilery.numerics.steps import Step
from tilery.runtime.entry import Door
from tilery.runtime.host import libc, real_host
from tilery.runtime.jit import compiled
from tilery.runtime.threads import get_num_threads, launcher

Bits = np.ndarray[Any, np.dtype[Any]]

_PRODUCTS_PER_THREAD = 1 << 18  # fewer are done before another thread wakes
_FENV_ROUNDING = {
    "x86": {"rm": 1 << 10, "rp": 2 << 10, "rz": 3 << 10},
    "arm": {"rp": 1 << 22, "rm": 2 << 22, "rz": 3 << 22},
}


def multiply_add(
    instruction: Instruction,
    target: Target,
    a: Bits,
    b: Bits,
    c: Bits,
    *,
    scale_a: Bits | None = None,
    scale_b: Bits | None = None,
    index: Bits | None = None,
) -> Bits:
    """D for a batch of one instruction, as `target` computes it. Blocks count as part of the batch.

    Each array holds one code in the low bits of each unsigned integer, and has the shape
    `(batch, *operand_shape(instruction, name))`. So a sparse A is (batch, M, K / 2), with four bits
    of `index` for each span of K. Modifiers that move data between lanes or bytes are not applied.
    """
    return _runner(instruction, target, len(a), get_num_threads())(a, b, c, index, scale_a, scale_b)


def operand_shape(instruction: Instruction, name: str) -> tuple[int, ...]:
    """The shape of one block of an input, by its field."""
    shape = instruction.inputs[name].layout.shape
    return shape if instruction.along_k else shape[:2]


def bits_dtype(fragment: Fragment) -> np.dtype[Any]:
    return np.dtype(f"u{fragment.format.bytes}")


def job_for(instruction: Instruction, target: Target) -> kernel.Job:
    a, b, c, d = (instruction.operands[name].format for name in "ABCD")
    scale, rule = instruction.scale_a, model(instruction, target)._replace(evidence="")
    step = Step(rule, a, b, c, d, instruction.product, scale.format if scale else None)
    # Two vectors, so that one's chain of additions overlaps the other's.
    columns = gcd(instruction.n, 2 * real_host().vector_bytes // step.working.bytes)
    span = instruction.index.span if instruction.index else 1
    return kernel.Job(step, instruction.k, columns, partial_sums(instruction), span, scale.span if scale else 1)


def door_for(job: kernel.Job, batch: int, m: int, n: int, threads: int = 1) -> Door:
    """A function of A, B, C, D, the scales and the index, which checks nothing."""
    products = batch * m * n * job.stored
    threads = max(1, min(threads, batch, products // _PRODUCTS_PER_THREAD))
    address = compiled(kernel.NAME, kernel.trace, job, real_host())
    return launcher(address, batch, threads, 4 * products, range(7), (m, n))


@lru_cache(maxsize=1024)
def _runner(instruction: Instruction, target: Target, batch: int, threads: int) -> Callable[..., Bits]:
    if not instruction.runs_on(target):
        raise lookup.unavailable(instruction, target)
    mode = _FENV_ROUNDING[real_host().architecture].get(instruction.rounding or "")
    job = job_for(instruction, target)
    enter = door_for(job, batch, instruction.m, instruction.n, 1 if mode else threads) if batch else lambda *_: None
    enter = _rounding(enter, mode) if mode else enter
    takers = [_taker(instruction, name, batch) for name in OPERANDS]
    shape, dtype = (batch, *operand_shape(instruction, "c")), bits_dtype(instruction.result)

    def run(*given: Bits | None) -> Bits:
        a, b, c, index, scale_a, scale_b = [take(each) for take, each in zip(takers, given, strict=True)]
        d = np.empty(shape, dtype)
        enter(a, b, c, d, scale_a, scale_b, index)
        return d

    return run


def _rounding(enter: Door, mode: int) -> Door:
    """Directed rounding is the host's own, and belongs to the calling thread."""

    def rounded(*operands: object) -> None:
        before = libc.fegetround()
        try:
            libc.fesetround(mode)
            enter(*operands)
        finally:
            libc.fesetround(before)

    return rounded


def _taker(instruction: Instruction, name: str, batch: int) -> Callable[[Any], Bits | int]:
    """A function that checks one operand, and gives it as the kernel reads it."""
    if name not in instruction.inputs:

        def refuse(given: object) -> int:
            if given is not None:
                raise TileryError(f"{instruction.name} takes no {name}")
            return 0

        return refuse
    shape, dtype = (batch, *operand_shape(instruction, name)), bits_dtype(instruction.inputs[name])
    signs = _signs(instruction, name)

    def take(given: Any) -> Bits:
        if not isinstance(given, np.ndarray) or given.shape != shape or given.dtype.kind != "u":
            found = f"{given.dtype} of shape {given.shape}" if isinstance(given, np.ndarray) else type(given).__name__
            raise TileryError(f"{name} of {instruction.name} must be unsigned codes of shape {shape}, not {found}")
        bits = np.ascontiguousarray(given, dtype)
        return bits if signs is None else bits & signs[0] ^ signs[1]

    return take


def _signs(instruction: Instruction, name: str) -> tuple[Bits, Bits] | None:
    """The bits of an operand that its modifiers keep, and those that they then flip."""
    signs = {effect.sign for effect in instruction.effects(OPERANDS[name])} - {""}
    if not signs:
        return None
    fragment = instruction.inputs[name]
    flips = np.zeros(operand_shape(instruction, name), bits_dtype(fragment))
    sign_bit = 1 << fragment.format.bits - 1
    # A register's low half is an even k.
    for sign, ks in (("negate", np.s_[:]), ("negate low", np.s_[::2]), ("negate high", np.s_[1::2])):
        (flips.T if name == "a" else flips)[ks] |= sign_bit * (sign in signs)
    return ~np.full_like(flips, sign_bit * ("absolute" in signs)), flips
