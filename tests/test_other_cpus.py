"""Every CPU family's machine code, executed: natively where this CPU can, and otherwise in a simulator."""

import ctypes
import math
import mmap

import ml_dtypes
import numpy as np
import pytest
from helpers import keep_to_path
from simulators import Fault, simulated

import tilery
from tilery import lang as tl
from tilery.catalog import named_target
from tilery.catalog.targets import cpu
from tilery.formats import u8
from tilery.runtime import host, jit, threads

TYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "i8": np.int8,
    "u8": np.uint8,
    "i32": np.int32,
}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
# M, N and K that lead to each path, and leave a part of a tile, of a vector and of a block over.
SHAPES = {"packed": (11, 77, 2203), "staged": (17, 83, 331), "in place": (3, 149, 331), "dot": (5, 23, 331)}
SHAPES |= {"copied": (67, 21, 139), "thin": (7, 3, 139), "points": (2, 77, 3)}
PATHS = {"thin": "in place", "points": "in place"}

# Compiling takes most of the time, so each target gets the types that have code of their own there.
# A case is "path: a b", and optionally "out bias activation".
CASES = {
    "haswell": [
        "packed: f32 bf16 f32 f32 silu",
        "staged: i8 i8",
        "in place: f16 f16",
        "dot: f64 f64",
        "thin: bf16 bf16",
        "dot: u8 i8",
    ],
    "alderlake": [
        "packed: i8 i8",
        "packed: i8 u8 f32 f32 gelu_tanh",
        "staged: u8 u8",
        "staged: u8 i8 i32 i32 relu",
        "in place: i8 i8",
        "dot: u8 u8",
        "copied: i8 i8",
        "dot: i8 u8",
    ],
    "skylake-avx512": [
        "packed: f32 f32 f32 f32 gelu",
        "packed: f64 f32",
        "packed: u8 i8",
        "staged: f64 f64 f64 f64 silu",
        "staged: bf16 bf16",
        "staged: i8 i8",
        "in place: f16 f16 f16 f16 relu",
        "in place: u8 u8",
        "dot: f32 i8",
        "copied: f32 f32 f32 f32 gelu",
        "thin: f32 f32 f16 f32 relu",
        "points: f32 f32",
        "dot: i8 u8",
    ],
    "icelake-server": [
        "packed: u8 u8",
        "packed: f32 f16",
        "staged: i8 i8 bf16 f32 relu",
        "staged: i8 u8",
        "in place: u8 i8",
        "dot: i8 i8",
        "dot: f64 f32",
        "copied: i8 i8",
        "thin: u8 u8",
    ],
    "znver5": [
        "packed: bf16 bf16 f32 f32 gelu_tanh",
        "packed: f32 bf16",
        "staged: bf16 bf16 bf16 bf16 silu",
        "staged: bf16 i8",
        "in place: bf16 bf16 f32",
        "dot: bf16 bf16",
        "copied: bf16 bf16",
        "dot: u8 i8",
    ],
    "cortex-a72": [
        "packed: f32 f32 f32 f32 gelu",
        "packed: f64 f32",
        "packed: u8 u8",
        "staged: f64 f64 f64 f64 gelu_tanh",
        "staged: f16 f16",
        "staged: i8 i8",
        "in place: bf16 bf16",
        "in place: u8 i8",
        "dot: f32 f16",
        "copied: f64 f64",
        "thin: f32 f32 f32 f32 silu",
        "points: f32 f32",
        "dot: i8 u8",
    ],
    "neoverse-n1": [
        "packed: i8 i8",
        "packed: f32 bf16",
        "staged: u8 i8 f16 f32 relu",
        "staged: u8 u8",
        "in place: i8 u8",
        "in place: f64 i8",
        "dot: u8 i8",
        "dot: i8 i8",
        "copied: i8 u8",
        "thin: i8 i8",
    ],
    "neoverse-v2": [
        "packed: bf16 bf16 bf16 f32 silu",
        "packed: i8 u8",
        "packed: u8 u8",
        "staged: bf16 bf16 f32",
        "staged: i8 i8 i32 i32 relu",
        "staged: u8 i8",
        "in place: bf16 bf16",
        "in place: i8 u8",
        "dot: bf16 bf16 f32",
        "dot: u8 i8",
    ],
}


def guarded(values):
    """A copy that ends where memory does, so that any access beyond it faults."""
    size = values.nbytes + -values.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert host.libc.mprotect(ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def operand(random, name, shape):
    """Bytes include whole rows of their extremes, whose sums would saturate in 16 bits."""
    if name not in ("i8", "u8"):
        return (random.standard_normal(shape) * (1000 if name == "i32" else 0.3)).astype(TYPES[name])
    limits = np.iinfo(TYPES[name])
    values = random.integers(limits.min, limits.max, shape, TYPES[name], endpoint=True)
    values[0], values[-1] = limits.min, limits.max
    return values


def assert_close(result, a, b, bias=None, activation=None):
    wide = np.int64 if result.dtype == np.int32 else np.float64
    is_double = np.float64 in (a.dtype, b.dtype)
    a, b, bias = a.astype(wide), b.astype(wide), 0 if bias is None else bias.astype(wide)
    expected = ACTIVATIONS[activation](a @ b + bias)
    if wide is np.int64:
        np.testing.assert_array_equal(result, expected)
        return
    # Rounding errors of a sum grow about as the root of its length. One lost product is far larger.
    unit = np.finfo(np.float64 if is_double else np.float32).eps
    allowed = unit * (4 + math.sqrt(a.shape[-1])) * (abs(a) @ abs(b) + abs(bias))
    out = ml_dtypes.finfo(result.dtype)
    allowed += float(out.eps) * abs(expected) + float(out.smallest_subnormal)
    overflows = (abs(expected) + allowed > float(out.max)) & (result == np.copysign(np.inf, expected))
    wrong = ~((abs(result.astype(wide) - expected) <= allowed) | overflows)
    assert not wrong.any(), f"at {np.argwhere(wrong)[:5].tolist()}: {result[wrong][:5]}, not {expected[wrong][:5]}"


@pytest.mark.parametrize(("target", "case"), [(target, case) for target, cases in CASES.items() for case in cases])
def test_product(target, case, plans, monkeypatch):
    path, words = case.split(": ")
    a_type, b_type, out_type, bias_type, activation = [*words.split(), None, None, None][:5]
    (m, n, k), random = SHAPES[path], np.random.default_rng(0)
    a, b = guarded(operand(random, a_type, (m, k))), operand(random, b_type, (n, k))
    b = guarded(b).T if path in ("dot", "copied", "points") else guarded(b.T)
    keep_to_path(monkeypatch, PATHS.get(path, path))
    bias = bias_type and guarded(operand(random, bias_type, (n,)))
    if out_type is None:
        out_type = a_type if a_type not in ("i8", "u8") else "i32"
    out = guarded(np.full((m, n), 77, TYPES[out_type]))
    with simulated(target):
        right, blocks = (tilery.pack(b), None) if path == "packed" else (b, {"block_k": 128})
        tilery.matmul(a, right, bias=bias, activation=activation, out=out, out_dtype=out.dtype, schedule=blocks)
    (plan,) = plans
    assert plan.recipe.path == PATHS.get(path, path)
    assert plan.geometry.block_k < k or path == "points"
    assert_close(out, a, b, bias, activation)


# The rest check the simulators, since one that let everything pass would be worse than none.


def fetch(target):
    def kernel(source, to, distance):
        byte = tl.load(tl.View(source + distance, u8, (1,), (1,)), tl.Layout.vectors((1,), 1))
        tl.store(tl.View(to, u8, (1,), (1,)), byte)

    return tl.trace(kernel, target, {"source": tl.pointer, "to": tl.pointer, "distance": tl.i64}, "fetch")


@pytest.mark.parametrize("name", ["haswell", "skylake-avx512", "cortex-a72"])
def test_simulators_reach_exactly_as_far_as_memory_does(name):
    if host.can_run(named_target(name)):
        pytest.skip("this CPU needs no simulator for it")
    source, to = guarded(np.full(5 << 20, 9, np.uint8)), np.zeros(1, np.uint8)
    with simulated(name) as target:
        kernel = jit.compiled("fetch", fetch, target)
        threads.launcher(kernel, 1, 1, 1, range(2), [source.size - 1])(source, to)
        assert to[0] == 9
        with pytest.raises(Fault, match=f"{source.size} bytes from parameter 0"):
            threads.launcher(kernel, 1, 1, 1, range(2), [source.size])(source, to)


@pytest.mark.parametrize(("older", "newer"), [("skylake-avx512", "icelake-server"), ("cortex-a72", "neoverse-n1")])
def test_simulators_refuse_a_newer_cpus_instructions(older, newer):
    if host.can_run(named_target(older)):
        pytest.skip("this CPU needs no simulator for it")
    pretender, ones = cpu(older, older, named_target(newer).features, 1 << 20), np.ones((1, 256), np.int8)
    with simulated(older), host.standing_in_for(pretender), pytest.raises(Fault, match=r"SIGILL|invalid opcode"):
        tilery.matmul(ones, ones.T)
