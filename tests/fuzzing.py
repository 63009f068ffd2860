"""Random and damaged IR, and misuse of the tile language. Only TileryError may come of them.

Each case follows from its seed. `python tests/fuzzing.py KIND FIRST STOP` runs a range of seeds, and lists the faults.
"""

import faulthandler
import operator
import os
import random
import signal
import sys
import traceback
from collections import Counter
from contextlib import suppress

import numpy as np

import tilery
from tilery import TileryError, catalog, codegen, emulator, formats
from tilery import lang as tl
from tilery.catalog.operands import tile_format
from tilery.ir import Access, Builder, Type, Value, constant
from tilery.ir.matrix_rules import TileLoad
from tilery.ir.nvidia_rules import TensorMap, Wgmma
from tilery.ir.rules import ATOMICS, CONTROL, FLAG, INDEX, POINTER, PREDICATES, RULES
from tilery.runtime import interrupts

TARGETS = [*catalog.TARGETS.values(), *map(catalog.named_target, ("gfx1100:wave64", "gfx1201:wave64"))]
FORMATS = [*formats.ELEMENTS.values(), tl.boolean, tl.pointer, *[tl.f32, tl.i32, tl.u8, tl.i64, tl.u32] * 3]
WIDTHS = [1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 32, 64]
NUMBERS = [0, 0, 1, 1, 2, 3, 4, 7, 8, 16, 31, 32, 64, 128, 255, -1, -8, 2**31, 2**63 - 1, -(2**63)]
JUNK = [None, True, -1, 0, 1, 2, 4, 4.0, 16, 2**70, 0.5, np.nan, "", "add", (), (0,), (1, 2), (4, True), [0], {}, int]
JUNK += [(0.0, 1.0), ([], []), ("wave", "all"), tl.f32, tl.pointer, formats.e2m1, Type(tl.f32), np.int64(2), ...]
CPU_SECONDS = 60  # for one case: more is a hang


class Writer:
    """Writes random operations through the builder, which refuses many. They use the newest values most."""

    def __init__(self, rng):
        self.rng, self.target = rng, rng.choice(TARGETS)
        params = {"p": tl.pointer, "q": tl.pointer, "n": tl.i64, "x": rng.choice(FORMATS[-17:] * 3 + FORMATS)}
        self.out = Builder("fuzzed", self.target, params, is_kernel=not self.target.is_cpu or rng.random() < 0.9)
        self.function = self.out.function
        self.function.waves = 1 if self.target.is_cpu else rng.choice([1, 2, 3, 4, 4])
        self.values = list(self.function.body.params)
        self.instructions = catalog.instructions(self.target)
        self.tiles = [tile_format(tl.f32, (16, 16)), tile_format(tl.bf16, (16, 32)), tile_format(tl.i8, (3, 8))]

    def type(self):
        format = self.rng.choice(FORMATS)
        return Type(format, 1 if format is tl.pointer else self.rng.choice(WIDTHS))

    def any(self):
        return self.values[-1 - min(int(self.rng.expovariate(0.3)), len(self.values) - 1)]

    def of(self, type):
        rng, format = self.rng, type.format
        if (known := [each for each in self.values if each.type == type]) and rng.random() < 0.8:
            return rng.choice(known[-4:])
        if format.kind == "opaque":
            return self.add("tile_zero", detail=format)
        if rng.random() < 0.35 and (format.bits > 6 or format is tl.boolean):
            numbers = NUMBERS if format.is_integer or format in (tl.f32, tl.f64, tl.boolean) else [0]
            several = rng.random() < 0.3
            return constant(type, tuple(rng.choices(numbers, k=type.width)) if several else rng.choice(numbers))
        if format is tl.boolean:
            compared = Type(rng.choice([tl.f32, tl.u8, tl.i64]), type.width)
            return self.add("compare", self.of(compared), self.of(compared), detail=rng.choice(PREDICATES))
        return self.add("load", self.address(), detail=Access(type))

    def address(self):
        if self.rng.random() < 0.3 and self.function.is_kernel:
            return self.add("offset", self.of(POINTER), self.add("mul", self.add("lane"), constant(INDEX, 256)))
        return self.values[0] if self.rng.random() < 0.4 else self.of(POINTER)

    def add(self, name, *operands, detail=None):
        self.values.append(self.out.value(name, *operands, detail=detail))
        return self.values[-1]

    def operation(self):
        """A name, operands and a detail that have a good chance together."""
        rng, x, of, at, architecture = self.rng, self.any(), self.of, self.address, self.target.architecture
        type, size = x.type, rng.choice([1, 2, 4, 16])

        def count():
            return [of(INDEX)] * (rng.random() < 0.5)

        def shuffle():
            sources = [x, of(type if type == POINTER else Type(type.format, rng.choice(WIDTHS)))][: rng.randint(1, 2)]
            indices = range(sum(each.type.width for each in sources))
            return "shuffle", sources, tuple(rng.choices(indices, k=1 if type == POINTER else rng.choice(WIDTHS)))

        def lookup():
            table = tuple(rng.choices(range(256), k=2 ** rng.randint(1, 8)))
            return "lookup", [of(Type(rng.choice([tl.u8, tl.u16]), rng.choice(WIDTHS)))], table

        def mma():
            instruction = rng.choice(self.instructions)
            return "mma", [of(Type(*each.carrier)) for each in instruction.inputs.values()], instruction

        def atomic():
            action, format = rng.choice([*ATOMICS]), rng.choice([tl.i32, tl.i64])
            return "atomic", [at(), *(of(Type(format)) for _ in range(ATOMICS[action]))], (action, format)

        def scratch():
            self.function.scratch_bytes += 1024
            return "scratch", [], (self.function.scratch_bytes - 1024, 1024)

        def wgmma():
            instruction = rng.choice([each for each in self.instructions if each.unit == "warpgroup"] or [None])
            sums = self.add("wgmma_hold", of(Type(*instruction.c.carrier))) if instruction else x
            return "wgmma", [of(Type(tl.u64)), of(Type(tl.u64)), sums], Wgmma(instruction)

        binary = ["add", "sub", "mul", "min", "max", "div", "mod", "and", "or", "xor", "shl", "shr"]
        offset, map = Type(tl.u32), TensorMap(tl.f16, (64,), (), (16,))
        makers = [
            *[lambda: (rng.choice(binary), [x, of(type)], None)] * 5,
            *[lambda: ("convert", [x], rng.choice(FORMATS)), shuffle, mma] * 3,
            *[lambda: ("load", [at(), *count()], Access(self.type(), size))] * 3,
            lambda: (rng.choice(["abs", "neg", "sqrt"]), [x], None),
            lambda: ("fma", [x, of(type), of(type)], None),
            lambda: ("compare", [x, of(type)], rng.choice(PREDICATES)),
            lambda: ("select", [of(rng.choice([FLAG, Type(tl.boolean, type.width)])), x, of(type)], None),
            lambda: ("bitcast", [x], rng.choice(FORMATS)),
            lambda: ("offset", [at(), of(INDEX)], None),
            lambda: (rng.choice(["program", "lane", "wave", "keep_order"]), [], None),
            lambda: ("barrier", [], (rng.choice(["wave", "workgroup"]), rng.choice(["all", "scratch"]))),
            lambda: ("exchange", [of(offset), of(INDEX)], None),
            lambda: ("store", [x, at(), *count()], Access(type, size)),
            lambda: ("load_near", [at(), of(offset), of(offset)], Access(self.type(), 4)),
            *(lookup, atomic, scratch),
        ]
        if self.target.is_cpu:
            makers += [lambda: ("prefetch", [at()], 2), lambda: ("call", [at(), of(INDEX)], tl.i32)]
        if "amx-tile" in self.target.features:
            makers += [lambda: ("tile_load", [at(), of(INDEX)], TileLoad(rng.choice(self.tiles), size > 2))] * 3
        if architecture == "nvidia":
            makers += [
                lambda: ("load_matrices", [at()], (size, rng.random() < 0.5)),
                lambda: ("scratch_address", [at()], None),
                lambda: (rng.choice(["stop", "programs"]), [], None),
            ]
        if "sm_90a" in self.target.features:
            makers += [
                lambda: ("copy_async", [at(), at(), *count()], size),
                lambda: (rng.choice(["mbarrier_init", "mbarrier_arrive"]), [at()], size),
                lambda: ("mbarrier_wait", [at(), of(FLAG)], None),
                lambda: (rng.choice(["tensor_load", "tensor_multicast"]), [at(), at(), self.values[1], of(INDEX)], map),
                lambda: ("tensor_store", [at(), self.values[1], of(INDEX)], map),
                lambda: ("mbarrier_arrive_at", [at(), of(INDEX)], None),
                lambda: (rng.choice(["copy_wait", "wgmma_wait", "store_wait", "cluster_barrier"]), [], size),
                lambda: (rng.choice(["store_commit", "await_previous", "admit_next"]), [], None),
                lambda: (rng.choice(["copy_commit", "wgmma_commit", "wgmma_fence", "proxy_fence"]), [], None),
                lambda: ("fma_pairs", [of(offset)] * 3, tl.bf16),
                *[lambda: ("wgmma_read", [x], size // 2), wgmma] * 2,
            ]
        return rng.choice(makers)()

    def block(self, length, depth):
        first = len(self.values)
        for _ in range(length):
            if depth < 3 and self.rng.random() < 0.12:
                self.control(depth)
                continue
            with suppress(TileryError):
                name, operands, detail = self.operation()
                if RULES[name]([each.type for each in operands], detail):
                    self.add(name, *operands, detail=detail)
                else:
                    self.out.effect(name, *operands, detail=detail)
        for value in self.values[first:]:  # or LLVM would drop them unseen
            with suppress(TileryError):
                self.keep(value)

    def keep(self, value):
        if value.type.format.name.startswith("tile"):
            self.out.effect("tile_store", value, self.values[0], self.values[2])
            return
        if value.type == POINTER:
            value = self.out.value("load", value, detail=Access(INDEX))
        value = self.out.value("convert", value, detail=tl.u8) if value.type.format is tl.boolean else value
        place = self.out.value("offset", self.values[1], constant(INDEX, 512 * self.rng.randrange(100)))
        self.out.effect("store", value, place, detail=Access(value.type))

    def control(self, depth):
        name, out = self.rng.choice([*CONTROL]), self.out
        slots = [out.slot(self.any()) for _ in range(self.rng.randrange(3))]
        bounds = [self.of(type) for type in CONTROL[name][:2]] + [constant(INDEX, 3)] * (name == "for")
        known, scope = len(self.values), out.open(name, *bounds)
        self.values += [*scope.block.params, *map(out.read, slots)]
        self.block(self.rng.randrange(5), depth + 1)
        for slot in slots:
            with suppress(TileryError):
                out.write(slot, self.of(slot.value.type))
        out.close(scope, *[self.of(FLAG) for _ in range(name == "repeat")])
        self.values[known:] = map(out.read, slots)


def random_ir(rng):
    writer = Writer(rng)
    writer.block(rng.randint(1, 14), 0)
    return writer.out.finish()


def damaged_ir(rng):
    function = random_ir(rng)
    blocks = [function.body, *(op.body for op in function.body.walk() if op.body)]
    ops = [*function.body.walk()]
    values = [*function.body.params, *(each for op in ops for each in (*op.operands, *op.results))]

    def changed(items):
        at, value = rng.randint(0, len(items)), rng.choice(values)
        alike = [each for each in values if items and each.type == items[at - 1].type] or values
        start, rest = items[: max(at - 1, 0)], items[at:]
        return rng.choice([(*start, rng.choice(alike), *rest), (*start, *rest), (*items[:at], value, *rest)])

    def retyped(value):
        type = rng.choice([Type(rng.choice(FORMATS), value.type.width), value.type._replace(width=rng.choice([0, 2]))])
        value.type = type if value.literal is None else value.type

    def set_on(owner, field, make):
        return lambda: setattr(owner, field, make(getattr(owner, field)))

    for _ in range(rng.randint(1, 2) if ops else 0):
        op, block = rng.choice(ops), rng.choice(blocks)
        damages = [
            *[set_on(op, "operands", changed), set_on(op, "detail", lambda _: rng.choice(JUNK))] * 3,
            set_on(op, "detail", lambda _: rng.choice(ops).detail),
            set_on(op, "name", lambda _: rng.choice([*RULES, *CONTROL, "nothing"])),
            set_on(op, "results", lambda own: rng.choice([changed(own), (*own, Value(INDEX))])),
            set_on(op, "body", lambda _: None),
            set_on(block, "params", lambda own: [*changed(own)]),
            set_on(block, "yields", changed),
            set_on(block, "ops", lambda own: rng.sample(own, len(own))),
            set_on(block, "ops", lambda own: own + [each for each in rng.sample(ops, 1) if not each.body]),
            set_on(function, "target", lambda _: rng.choice(TARGETS)),
            set_on(function, "waves", lambda _: rng.choice(JUNK)),
            set_on(function, "scratch_bytes", lambda _: rng.choice([0, 1, 2**30, -1])),
            set_on(function, "is_kernel", operator.not_),
            set_on(function, "name", lambda _: rng.choice(["", "a b", "copy_bytes", "memcpy", "entry", "é", "_"])),
            lambda: retyped(rng.choice(values)),
        ]
        rng.choice(damages)()
    return function


def misuse(rng):
    """Any function of the language, on whatever is at hand. What it accepts is stored."""
    functions = [getattr(tl, name) for name in tl.__all__ if callable(getattr(tl, name)) and name != "trace"]
    functions += [getattr(tl.nvidia, name) for name in tl.nvidia.__all__]
    functions += [
        getattr(operator, name)
        for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "and_", "lt", "eq"]
    ]
    functions += [abs, operator.neg, operator.invert, tl.Layout.of, tl.Layout.vectors, tl.Layout.tiled, tl.Tile.to]
    functions += [tl.Tile.bitcast, tl.Tile.relayout, tl.Tile.relabel, tl.Layout.reduced, tl.Layout.transposed]
    functions += [tl.load, tl.store, operator.getitem, lambda x, *key: x[key], lambda x: x.T, lambda x: x.view] * 4
    functions += [tilery.engine, lambda *given: tilery.engine(tl.f16).dot(*given)]
    target = rng.choice(TARGETS)

    def body(x, out, number, real=1.0):
        layouts = [tl.spread(4, 8), tl.Layout.vectors((4, 8), 4), tl.Layout.vectors((3,), 3), tl.Layout(())]
        span, tile = tl.span(number, 4), tl.load(x, layouts[0]).to(tl.f32)
        tiles = [tile, tile.to(tl.u8), tile > 0, tl.load(x, layouts[1]), number, real, number > 0, out.pointer]
        others = [x, out, out[span], out.view, span, slice(number), slice(2, 10), *layouts, lambda *given: given[0]]
        others += [rng.choice(catalog.instructions(target)), *rng.sample(FORMATS, 3), *rng.sample(NUMBERS, 3), 0, 1, -1]
        made = []
        for _ in range(60):
            function, pools = (
                rng.choice(functions),
                rng.choices([tiles, others, JUNK, made or tiles], (4, 5, 1, 3), k=4),
            )
            with suppress(TileryError, TypeError, AttributeError, ValueError, LookupError, ArithmeticError):
                result = function(*map(rng.choice, pools[: rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4])]))
                made += [] if result is None else [result]
        for each in made:
            with suppress(TileryError, TypeError, AttributeError, ValueError, LookupError):
                for value in each.values:
                    tl.poke(out.pointer + 512 * rng.randrange(99), tl.Tile(tl.Layout(()), [value]))
        if rng.random() < 0.2:  # this one's exception is the decorator's to explain
            rng.choice(functions)(*rng.choices(tiles + others + JUNK, k=2))

    return tilery.kernel("m n -> m n")(body).compile(target.name, "f16").function


KINDS = {each.__name__: each for each in (random_ir, damaged_ir, misuse)}


def attempt(kind, seed):
    """How far a case got. Emulated loops are left out, since a random one rarely ends."""
    stage = "refused"
    with suppress(TileryError):
        function = KINDS[kind](random.Random(seed))
        if seed % 4 == 0 and function.target.is_cpu and function.is_kernel:
            function = interrupts.watching(function)
        text, target = codegen.to_llvm(function), function.target
        (codegen.to_assembly if target.architecture == "nvidia" else codegen.to_object)(text, target)
        stage = f"compiled for {target.architecture}"
        if not any(op.name in ("for", "repeat") for op in function.body.walk()):
            formats = [each.type.format for each in function.body.params]
            emulator.run(function, [np.zeros(1 << 17, np.uint8) if each is tl.pointer else 1 for each in formats], 2)
    return stage


def campaign(kind, seeds):
    """The count of each outcome, and the seeds that failed. A child runs cases until one ends it."""
    outcomes, failed, left = Counter(), [], list(seeds)
    codegen.host_processor()  # loads LLVM, so that no child has to
    while left:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            _work(kind, left, writing)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            done = pipe.read().splitlines()
        os.waitpid(child, 0)
        outcomes.update(done)
        failed += left[len(done) : len(done) + 1]
        left = left[len(done) + 1 :]
    return outcomes, failed


def _work(kind, seeds, pipe):
    try:
        faulthandler.disable()
        for seed in seeds:
            signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
            os.write(pipe, f"{attempt(kind, seed)}\n".encode())
    except Exception:
        print(f"{kind} {seed}:", traceback.format_exc(-3), file=sys.stderr, flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    print(*campaign(sys.argv[1], range(int(sys.argv[2]), int(sys.argv[3]))))
