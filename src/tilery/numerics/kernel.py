"""The loops around a model. Each program is one product: it decodes A and B once, and takes a strip of D at a time."""

from math import gcd
from typing import NamedTuple

from tilery import lang as tl
from tilery.catalog import Target
from tilery.formats import Format
from tilery.ir import Function
from tilery.numerics.steps import Step
from tilery.numerics.values import Term, container, decode, encode, term

NAME = "multiply_add"
MOST_ROWS = 64
_POINTERS = ("a", "b", "c", "d", "scale_a", "scale_b", "index")


class Job(NamedTuple):
    """All that the code depends on. M and N are arguments, so that one kernel serves a family."""

    step: Step
    k: int
    columns: int  # in a strip; they divide N
    partials: int = 1  # sums that each element of D keeps apart, each over its own run of K
    span: int = 1  # a sparse A has an index for this much of K
    scale_span: int = 1

    @property
    def stored(self) -> int:
        """A's columns."""
        return self.k // 2 if self.span > 1 else self.k


def trace(job: Job, target: Target) -> Function:
    def body(m: tl.Tile, n: tl.Tile, **pointers: tl.Tile) -> None:
        _Product(job, m, n, pointers).run()

    return tl.trace(body, target, {**dict.fromkeys(_POINTERS, tl.pointer), "m": tl.i64, "n": tl.i64}, NAME)


class _Terms:
    """Decoded factors in scratch memory."""

    def __init__(self, count: int, format: Format) -> None:
        self.planes = [tl.View(tl.scratch(count * format.bytes), format, (count,), (format.bytes,)) for _ in range(2)]

    def put(self, at: tl.Index, factor: Term) -> None:
        for plane, tile in zip(self.planes, factor, strict=True):
            tl.store(plane[at:], tile)

    def get(self, at: tl.Index, offset: int, layout: tl.Layout) -> Term:
        return Term(*(tl.load(plane[at:][offset:], layout) for plane in self.planes))


class _Product:
    def __init__(self, job: Job, m: tl.Tile, n: tl.Tile, pointers: dict[str, tl.Tile]) -> None:
        self.job, self.step, self.m, self.n, self.pointers = job, job.step, m, n, pointers
        self.left = _Terms(MOST_ROWS * job.stored, job.step.working)
        self.right = _Terms(job.k * job.columns, job.step.working)
        self.strip = self.vectors(job.columns)

    def vectors(self, count: int) -> tl.Layout:
        return tl.Layout.vectors((count,), tl.target().vector_bytes // self.step.working.bytes)

    def view(self, name: str, format: Format, at: tl.Index, count: int, stride: int = 1) -> tl.View:
        size = format.bytes
        return tl.View(self.pointers[name] + at * size, container(format), (count,), (stride * size,))

    def read(self, name: str, format: Format, at: tl.Index, count: int, stride: int = 1) -> tl.Tile:
        bits = tl.load(self.view(name, format, at, count, stride), self.vectors(count))
        return decode(bits, format, self.step.working)

    def factor(self, name: str, at: tl.Index, count: int, scale_at: tl.Index, scales: int) -> Term:
        format, scale = getattr(self.step, name), self.step.scale
        scaling = term(self.read(f"scale_{name}", scale, scale_at, scales), scale) if scale else None
        return self.step.factor(self.read(name, format, at, count), format, scaling)

    def run(self) -> None:
        job, first_row = self.job, tl.program_id() * self.m
        run = gcd(job.stored, 8)
        for at in tl.range(0, self.m * job.stored, run):
            place = first_row * job.stored + at
            self.left.put(at, self.factor("a", place, run, place // max(1, job.scale_span * job.stored // job.k), 1))
        for column in tl.range(0, self.n, job.columns):
            for k in tl.range(job.k):
                row = tl.program_id() * job.k + k
                place, scale_at = (each * self.n + column for each in (row, row // job.scale_span))
                self.right.put(k * job.columns, self.factor("b", place, job.columns, scale_at, job.columns))
            for row in tl.range(self.m):
                for partial in tl.range(job.partials) if job.partials > 1 else [0]:
                    self.sums(row, partial, ((first_row + row) * self.n + column) * job.partials + partial)

    def sums(self, row: tl.Tile, partial: tl.Index, place: tl.Tile) -> None:
        job, step, depth = self.job, self.step, self.job.stored // self.job.partials
        c = self.read("c", step.c, place, job.columns, job.partials)
        total = tl.Variable(step.read(c, step.c))
        for start in tl.range(partial * depth, (partial + 1) * depth, step.model.block):
            total.value = step([self.pair(row, start, k) for k in range(step.model.block)], total.value)
        tl.store(self.view("d", step.d, place, job.columns, job.partials), encode(total.value, step.d))

    def pair(self, row: tl.Tile, start: tl.Tile, k: int) -> tuple[Term, Term]:
        """Stored element `start + k` of a row of A, and the row of B that it multiplies."""
        job = self.job
        a = self.left.get(row * job.stored + start, k, self.vectors(1))
        if job.span == 1:
            return a, self.right.get(start * job.columns, k * job.columns, self.strip)
        # An index names two quarters of its span. A tf32 element fills both, and each holds two of fp4.
        kept = job.span // 2
        group, inside = start // kept + k // kept, k % kept
        index = tl.peek(self.pointers["index"] + (tl.program_id() * self.m + row) * (job.stored // kept) + group, tl.u8)
        quarter = index.to(tl.i64) >> 2 * (2 * inside // kept) & 3
        chosen = group * job.span + quarter * job.span // 4 + inside % max(1, kept // 2)
        return a, self.right.get(chosen * job.columns, 0, self.strip)
