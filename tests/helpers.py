"""Operands, a float64 reference, and other things that several test files share."""

import ctypes
import functools
import itertools
import math
import mmap
import os
import runpy
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import ml_dtypes
import numpy as np

from tilery import lang as tl
from tilery.api.call import prepare
from tilery.api.plane_codec import Parts
from tilery.api.quantized import Quantized
from tilery.codegen import load, to_llvm, to_object
from tilery.kernels.cpu import direct_recipes
from tilery.runtime.entry import door
from tilery.runtime.host import host_target
from tilery.scaled_formats import SCALED

EXAMPLES = Path(__file__).parents[1] / "examples"
bfloat16 = ml_dtypes.bfloat16
FLOATS = [np.float32, bfloat16, np.float16, np.float64]
BYTES = [np.int8, np.uint8]
FORMATS = [name for name, record in SCALED.items() if record.rule]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


def random(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.issubdtype(dtype, np.integer):
        return rng.integers(max(np.iinfo(dtype).min, -128), min(np.iinfo(dtype).max, 255), shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def from_parts(name, codes, *levels):
    """A right operand with exactly these codes and scales."""
    return Quantized(
        SCALED[name], codes.shape, False, lambda _, at: Parts(codes[:, at], [each[:, at] for each in levels])
    )


def assert_product(got, a, b, bias=None, activation=None):
    """Integers must be exact. Floats may be off by the rounding of their sums and of the result."""
    doubles = np.float64 in (a.dtype, b.dtype)
    a, b = a.astype(np.float64), b.astype(np.float64)
    bias = 0 if bias is None else np.asarray(bias).astype(np.float64)
    expected = ACTIVATIONS[activation](a @ b + bias)
    assert got.shape == expected.shape
    if got.dtype == np.int32:
        np.testing.assert_array_equal(got, expected)
        return
    sizes, result = np.abs(a) @ np.abs(b) + np.abs(bias), ml_dtypes.finfo(got.dtype)
    allowed = (2.0**-49 if doubles else 2.0**-20) * sizes + float(result.eps) * np.abs(expected) + float(result.tiny)
    wrong = ~(np.abs(got.astype(np.float64) - expected) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"


def rounded(numbers, format):
    """To the nearest of a float format, ties to even, in one step: a long double holds any f64 or 64-bit integer."""
    exact = numbers.astype(np.longdouble)
    step = np.maximum(np.frexp(exact)[1] - 1, 1 - format.bias) - format.mantissa
    return np.ldexp(np.rint(np.ldexp(exact, -step)), step).astype(np.float64)


def seeds(count):
    """For a random test's cases. TILERY_TEST_LONGER=100 runs a hundred times as many."""
    return range(count * int(os.environ.get("TILERY_TEST_LONGER", 1)))


def keep_to_path(monkeypatch, path, transposed=False):
    """Make the planner take one path, and on one side, wherever that can do the product at all."""
    ways, calls = direct_recipes.ways, itertools.count()

    def rigged(problem, *others):
        on_side = next(calls) % 2 == transposed
        return [way._replace(cycles=1 - (way.path == path) * (1 + on_side)) for way in ways(problem, *others)]

    monkeypatch.setattr(direct_recipes, "ways", rigged)
    monkeypatch.setattr(direct_recipes, "panel_cycles", lambda *_: 0.5)
    prepare.cache_clear()


def at_page_edge(array, end=True):
    """A copy of `array` that has an unmapped page right after its last byte, or right before its first."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - array.nbytes if end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start, order="F" if array.flags.fnc else "C")
    copy[...] = array
    return copy


def start_python(code, **environment):
    command = [sys.executable, "-c", "import numpy as np, tilery\n" + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env={**os.environ, **environment}, text=True, **pipes)


def output_of(process):
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out.strip()


def run_python(code, **environment):
    """What `code` prints in a new process."""
    return output_of(start_python(code, **environment))


def run_kernel(body, *arrays):
    """Trace `body` with a view of each array, and run it once on this CPU."""
    from tilery.formats import element

    def kernel(**pointers):
        pairs = zip(pointers.values(), arrays, strict=True)
        body(*(tl.View(pointer, element(each.dtype), each.shape, each.strides) for pointer, each in pairs))

    target = host_target()
    function = tl.trace(kernel, target, {f"p{index}": tl.pointer for index in range(len(arrays))}, "test")
    door(load(to_object(to_llvm(function), target), "test", target), 0, 1, range(len(arrays)), [])(*arrays)


def elementwise(function, result_type, *inputs):
    out, layout = np.zeros(len(inputs[0]), result_type), tl.Layout.vectors((8,), 8)

    def body(to, *views):
        for at in tl.range(0, len(out), 8):
            tl.store(to[at:], function(*(tl.load(view[at:], layout, True) for view in views)), True)

    run_kernel(body, out, *inputs)
    return out


@functools.cache
def example(name):
    """A file of examples/, as a namespace."""
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))
