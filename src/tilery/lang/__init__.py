"""The tile language: Python that, as it runs, emits the IR of a kernel.

A tile is a format, a layout and IR values. Python's own loops and branches unroll at trace
time; `range`, `while_` and `when` become the kernel's. Sizes may be ints or scalar tiles,
and whatever is known at trace time is folded away.
"""

from tilery.formats import bf16, boolean, f16, f32, f64, i8, i16, i32, i64, pointer, u8, u16, u32, u64
from tilery.ir.rules import NEAR
from tilery.lang import nvidia
from tilery.lang.control import Variable, range, when, while_
from tilery.lang.engines import issue, operand_layout, tile_load, tile_store, tile_zero
from tilery.lang.lanes import barrier, exchange, keep_order
from tilery.lang.maths import exp, exp2, exp2_within, log, normal_cdf, polynomial, sigmoid, tanh
from tilery.lang.matrix import accumulator, mma, sum
from tilery.lang.memory import load, load_near, prefetch, store
from tilery.lang.moving import apply, copy, indices, relayout, spread
from tilery.lang.reductions import max, min, reduce
from tilery.lang.shaping import concatenate, lookup, reinterpret, take
from tilery.lang.spans import Span, grid, span, spans
from tilery.lang.system import atomic, call, pause, peek, poke
from tilery.lang.tensor import Axis, Tensor, buffer
from tilery.lang.tile import Index, Size, Tile, ceil_div, fma, full, maximum, minimum, round_up, scalar, sqrt, where
from tilery.lang.tracing import lane_id, program_count, program_id, scratch, target, trace, wave_id
from tilery.lang.view import Blocking, View
from tilery.layout import Layout

__all__ = [
    "NEAR",
    "Axis",
    "Blocking",
    "Index",
    "Layout",
    "Size",
    "Span",
    "Tensor",
    "Tile",
    "Variable",
    "View",
    "accumulator",
    "apply",
    "atomic",
    "barrier",
    "bf16",
    "boolean",
    "buffer",
    "call",
    "ceil_div",
    "concatenate",
    "copy",
    "exchange",
    "exp",
    "exp2",
    "exp2_within",
    "f16",
    "f32",
    "f64",
    "fma",
    "full",
    "grid",
    "i8",
    "i16",
    "i32",
    "i64",
    "indices",
    "issue",
    "keep_order",
    "lane_id",
    "load",
    "load_near",
    "log",
    "lookup",
    "max",
    "maximum",
    "min",
    "minimum",
    "mma",
    "normal_cdf",
    "nvidia",
    "operand_layout",
    "pause",
    "peek",
    "pointer",
    "poke",
    "polynomial",
    "prefetch",
    "program_count",
    "program_id",
    "range",
    "reduce",
    "reinterpret",
    "relayout",
    "round_up",
    "scalar",
    "scratch",
    "sigmoid",
    "span",
    "spans",
    "spread",
    "sqrt",
    "store",
    "sum",
    "take",
    "tanh",
    "target",
    "tile_load",
    "tile_store",
    "tile_zero",
    "trace",
    "u8",
    "u16",
    "u32",
    "u64",
    "wave_id",
    "when",
    "where",
    "while_",
]  # fmt: skip
