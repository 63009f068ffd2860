"""What this machine can do at best, measured with kernels that do nothing else."""

from functools import cache
from pathlib import Path

from timing import best_times

from tilery import lang as tl
from tilery.kernels.selection import choose_engine
from tilery.runtime.host import host_target
from tilery.runtime.jit import compiled
from tilery.runtime.memory import allocate
from tilery.runtime.threads import launcher

ROUNDS = 200_000
STREAMS = 8
STREAM_BYTES = 32 << 20


def _trace_arithmetic(target, instruction, source):
    rows, columns = 6 * instruction.m, target.registers // 8 * instruction.n

    def arithmetic(memory):
        total = tl.Variable(tl.accumulator(instruction, rows, columns))
        for at in tl.range(ROUNDS):
            # The operands alternate between two places in the L1 cache, or LLVM would hoist the products.
            size, k = instruction.a.format.bytes, instruction.k
            view = tl.View(memory + at % 2 * 4096, instruction.a.format, (columns, k), (k * size, size))
            a = tl.load(view, instruction.a.layout.tiled((rows, k)))
            b = tl.load(view.T, instruction.b.layout.tiled((k, columns))).bitcast(instruction.b.format)
            total.value = tl.mma(a, b, total.value, instruction)
        size = total.value.format.bytes
        tl.store(tl.View(memory + 8192, total.value.format, (rows, columns), (columns * size, size)), total.value)

    return tl.trace(arithmetic, target, {"memory": tl.pointer}, "arithmetic")


def _trace_reading(target, source):
    def reading(memory):
        start = memory + tl.program_id() * (STREAMS * (STREAM_BYTES + 4416))
        view = tl.View(start, tl.i32, (STREAMS, STREAM_BYTES // 4), (STREAM_BYTES + 4416, 4))
        layout = tl.Layout.vectors((STREAMS, 16), target.vector_bytes // 4)
        total = tl.Variable(tl.full(layout, 0, tl.i32))
        for at in tl.range(0, STREAM_BYTES // 4, 16):
            total.value |= tl.load(view[:, at:], layout)
        tl.store(view, total.value)

    return tl.trace(reading, target, {"memory": tl.pointer}, "reading")


def _seconds(name, trace, arguments, memory, threads):
    source = Path(__file__).read_text()  # keys the kernel cache
    run = launcher(compiled(name, trace, host_target(), *arguments, source), threads, threads, 0, [0], [])
    return best_times({name: lambda: run(memory)}, rounds=5)[name]


@cache
def operations_per_second(format, threads):
    """Multiplies and adds, with the instruction that Tilery picks for `format`."""
    target = host_target()
    instruction = choose_engine(target, format, format).instruction
    each = 2 * instruction.m * instruction.n * instruction.k * 6 * target.registers // 8
    return threads * ROUNDS * each / _seconds("arithmetic", _trace_arithmetic, [instruction], allocate(16384), 1)


@cache
def bytes_per_second(threads):
    """Reading from main memory."""
    memory = allocate(threads * STREAMS * (STREAM_BYTES + 4416))
    memory[:] = 1
    return threads * STREAMS * STREAM_BYTES / _seconds("reading", _trace_reading, [], memory, threads)
