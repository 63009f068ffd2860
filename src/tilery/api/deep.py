"""A product with a small result and a long K, cut along K so that threads can share it.

Equal parts run as one batch. Their sum is the bias of what is left of K, whose kernel has the epilogue.
The cut depends only on the shape, so the result's bits do not depend on the number of threads.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.kernels.cpu.recipe import Schedule
from tilery.kernels.epilogue import working_format
from tilery.kernels.problem import Matrix
from tilery.kernels.selection import sum_format
from tilery.runtime import arrays
from tilery.runtime.arrays import Array
from tilery.runtime.entry import Door
from tilery.runtime.memory import address_of

if TYPE_CHECKING:
    from tilery.api.call import Call

_MOST_SUMS = 128 * 128  # a larger result has enough tiles for the threads
_PART_CYCLES = 250_000  # at the least, so that the second launch costs little
_UNSET = None, Schedule()


def parts_of(call: Call, schedule: object) -> int:
    """How many to cut it into, or 0. A schedule is for the product as a whole."""
    (m, n, k), problem = call.problem[:3], call.problem
    if m * n > _MOST_SUMS or problem.batch or any(call.forms) or not call.target.is_cpu or schedule not in _UNSET:
        return 0
    if problem.out.format.is_float and not (problem.a.format.is_float or problem.b.format.is_float):
        return 0  # the two parts would be added after their conversion, where they do not wrap
    cycles = (m * n / 64 + (m + n) / 10) * k * problem.b.format.bytes  # for arithmetic, and for reading
    most = min(k // max(1024, 24 * max(m, n)), cycles // _PART_CYCLES)
    return next((parts for parts in (64, 32, 16, 8, 4) if parts <= most), 0)


def launcher(call: Call, parts: int) -> Door:
    problem = call.problem
    (m, n, k), sums = problem[:3], sum_format(problem.a.format, problem.b.format)
    depth = k // parts // 64 * 64
    a_step, b_step = depth * problem.a.column, depth * problem.b.row
    partial = arrays.contiguous(sums, (parts, m, n))
    first = replace(
        call,
        a=_array(problem.a, (parts, m, depth), a_step),
        b=_array(problem.b, (parts, depth, n), b_step),
        bias=None,
        result=partial,
        activation=None,
    )
    added = problem.bias and _array(problem.bias, (m, n))
    total = working_format(sums, added.format, problem.out.format) if added else sums
    rest = replace(
        call,
        a=_array(problem.a, (m, k - parts * depth)),
        b=_array(problem.b, (k - parts * depth, n)),
        bias=arrays.contiguous(total, (m, n)),
        result=_array(problem.out, (m, n)),
    )

    def run(*operands: Any) -> None:
        a, b, out, bias = (address_of(each) if isinstance(each, np.ndarray) else each for each in operands)
        first.run(a, b, each_part := first.new_result(), 0)
        with np.errstate(all="ignore"):  # infinities are as welcome here as in a kernel
            earlier = each_part.sum(0, sums.dtype).astype(total.dtype, copy=False)
            if added:
                earlier += arrays.as_bytes(added, bias).view(arrays.numpy_dtype(added.format)).astype(total.dtype)
        rest.run(a + parts * a_step, b + parts * b_step, out, earlier)

    return run


def _array(matrix: Matrix, shape: tuple[int, ...], *batch: int) -> Array:
    return Array(matrix.format, shape, (*batch, matrix.row, matrix.column))
