"""The kernel: a pipeline of slices of K, from global memory through registers and shared memory.

While the waves multiply one slice, later ones wait in the other stages, and the loads of one more
are in flight. Where NVIDIA's cp.async can take the operands, they skip the registers.
A short slice at the end of K goes first, so that the loop itself needs no masks.
"""

from collections.abc import Iterator

from tilery import lang as tl
from tilery.ir import Function
from tilery.kernels.gpu.nvidia_feeds import CopiedFeed, MatrixFeed, reads_matrices
from tilery.kernels.gpu.nvidia_scales import WarpScales
from tilery.kernels.gpu.order import Edges, Task, first_of, locate
from tilery.kernels.gpu.output import add_parts, write_sums
from tilery.kernels.gpu.plan import Plan
from tilery.kernels.gpu.scales import Scales
from tilery.kernels.gpu.staging import Feed
from tilery.kernels.gpu.sums import Sums
from tilery.kernels.gpu.words import as_index

Loaded = list[list[tl.Tile]]  # for A and for B


def trace(plan: Plan) -> Function:
    """The kernel. It takes pointers to a, b, out and any bias, and then the numbers of `plan.launches`.

    Where workgroups split K, the workspace comes between those.
    """
    tiling = plan.tiling
    pipeline = _Copied if tiling.engine.copies else _Staged

    def matmul(finishing: tl.Index = 0, m: tl.Tile | None = None, **pointers: tl.Tile) -> None:
        edges: Edges = plan.problem[:2]
        if m is not None:
            edges = (edges[0], m) if plan.swapped else (m, edges[1])
        if plan.swapped:
            pointers |= {"a": pointers["b"], "b": pointers["a"]}
        with tl.when(finishing == 0):
            task, scratch = locate(plan, pointers, edges), tl.scratch(tiling.shared_bytes)
            write_sums(plan, task, pipeline(plan, task, scratch).run(), scratch)
        if plan.workspace_bytes:
            with tl.when(finishing != 0):
                add_parts(plan, pointers, edges)

    params = dict.fromkeys(plan.problem.matrices, tl.pointer)
    if plan.workspace_bytes:
        params |= {"workspace": tl.pointer, "finishing": tl.i32}
    if plan.given_m:
        params["m"] = tl.u32
    return tl.trace(matmul, tiling.target, params, "matmul", waves=tiling.waves)


class _Carried:
    """Loads that one round of the loop starts and the next one uses."""

    def __init__(self, first: Loaded) -> None:
        self._variables = [[tl.Variable(tile) for tile in side] for side in first]

    def get(self) -> Loaded:
        return [[variable.value for variable in side] for side in self._variables]

    def set(self, loaded: Loaded) -> None:
        for variables, tiles in zip(self._variables, loaded, strict=True):
            for variable, tile in zip(variables, tiles, strict=True):
                variable.value = tile


def _turns(count: tl.Index) -> Iterator[tl.Tile]:
    counter = tl.Variable(tl.scalar(0, tl.u32))  # AMD's scalar unit cannot order 64-bit numbers
    for _ in tl.while_(lambda: counter.value < count):
        turn = counter.value
        counter.value = turn + 1
        yield turn


class _Pipeline[AnyFeed: (Feed, CopiedFeed)]:
    """Slices are numbered in the order in which they are multiplied."""

    def __init__(self, plan: Plan, task: Task, scratch: tl.Tile, feed: type[AnyFeed]) -> None:
        self.tiling = tiling = plan.tiling
        self.scratch, self.part, self.sums = scratch, task.part, Sums(tiling)
        self.whole, self.short = plan.problem.k // tiling.depth, int(plan.problem.k % tiling.depth > 0)
        each, more = divmod(self.whole, tiling.split_k)
        self.first = first_of(task.part, self.whole, tiling.split_k)
        self.own: tl.Index = (task.part < more).to(tl.u32) + each if more else each  # whole slices
        self.feeds: list[AnyFeed] = []
        self.scales = []
        scales = WarpScales if tiling.target.architecture == "nvidia" else Scales
        for axis, pointer in enumerate((task.pointers["a"], task.pointers["b"])):
            edge = task.edges[axis]
            is_whole = isinstance(edge, int) and edge % tiling.block[axis] == 0
            self.feeds.append(
                feed(tiling, axis, plan.sources[axis], pointer, task.corner[axis], None if is_whole else edge)
            )
            first = task.corner[axis] + task.wave[axis] * tiling.wave_shape[axis]
            self.scales.append(scales(tiling, axis, plan.planes[axis], pointer, first, task.wave[2]))
        self.reads = [each.own_reads(own, task.wave[2]) for each, own in zip(self.feeds, task.wave, strict=False)]

    def _index(self, number: tl.Index) -> tl.Tile:
        """A whole slice's place along K. The last is loaded again rather than have the loop branch."""
        return self.first + tl.minimum(tl.scalar(number - self.short, tl.u32), self.own - 1)

    def _fetch_scales(self, number: tl.Index) -> Loaded:
        if isinstance(number, int) and number < self.short:
            return self._once([each.fetch(self.whole, is_last=True) for each in self.scales])
        return [each.fetch(self._index(number)) for each in self.scales]

    def _once(self, loaded: Loaded) -> Loaded:
        """The short slice belongs to the first part of K. The others have zeros in its place."""
        return [[tl.where(self.part == 0, tile, 0) for tile in side] for side in loaded]

    def _stage(self, number: tl.Index, axis: int) -> tl.Tile:
        """Each operand's stages lie together, which keeps offsets within the 16 bits that an instruction holds."""
        stages, start = self.tiling.stages, axis * self.tiling.stages * self.tiling.stage_bytes(0)
        return self.scratch + as_index(number % stages * self.tiling.stage_bytes(axis) + start)

    def _multiply(self, number: tl.Index, fetched: Loaded) -> None:
        for step in range(self.tiling.steps):
            a, b = (
                [feed.fragments(self._stage(number, axis), self.reads[axis], step, tile) for tile in range(count)]
                for axis, (feed, count) in enumerate(zip(self.feeds, self.tiling.tiles, strict=True))
            )
            self.sums.add(a, b, self.scales, fetched, step)
            if self.tiling.engine.block:
                tl.keep_order()  # two blocks' sums at once would spill


class _Staged(_Pipeline[Feed]):
    """Through registers."""

    def __init__(self, plan: Plan, task: Task, scratch: tl.Tile) -> None:
        super().__init__(plan, task, scratch, MatrixFeed if reads_matrices(plan.tiling) else Feed)

    def run(self) -> tl.Tile:
        slices = self.own + self.short
        if not isinstance(slices, int) or slices > 1:
            self._loop(slices)
        elif slices:
            scales = self._fetch_scales(0)
            self._store(0, self._fetch(0))
            tl.barrier(memory="scratch")
            self._multiply(0, scales)
        return self.sums.finished(slices * (self.tiling.depth // self.tiling.waves_k))

    def _loop(self, slices: tl.Index) -> None:
        ahead = self.tiling.stages - 1
        for number in range(ahead):
            self._store(number, self._fetch(number))
        data, scales = _Carried(self._fetch(ahead)), _Carried(self._fetch_scales(0))
        for turn in _turns(slices):
            tl.barrier(memory="scratch")
            self._store(turn + ahead, data.get())
            if not ahead:
                tl.barrier(memory="scratch")
            current = scales.get()
            data.set(self._fetch(turn + (ahead + 1)))
            scales.set(self._fetch_scales(turn + 1))
            tl.keep_order()  # or LLVM would save registers by loading last
            self._multiply(turn, current)

    def _fetch(self, number: tl.Index) -> Loaded:
        if isinstance(number, int) and number < self.short:
            done = self.whole * self.tiling.depth
            return self._once([feed.fetch(self.whole, feed.source.k - done) for feed in self.feeds])
        return [feed.fetch(self._index(number)) for feed in self.feeds]

    def _store(self, number: tl.Index, loaded: Loaded) -> None:
        for axis, feed in enumerate(self.feeds):
            feed.store(self._stage(number, axis), loaded[axis])


class _Copied(_Pipeline[CopiedFeed]):
    """By cp.async. Each slice is one group of copies, and every stage but the one being multiplied is in flight."""

    def __init__(self, plan: Plan, task: Task, scratch: tl.Tile) -> None:
        super().__init__(plan, task, scratch, CopiedFeed)

    def run(self) -> tl.Tile:
        slices, ahead = self.own + self.short, self.tiling.stages - 1
        for number in range(ahead):
            self._copy(number, slices)
        scales = _Carried(self._fetch_scales(0))
        for turn in _turns(slices):
            tl.nvidia.copy_wait(ahead - 1)
            tl.barrier(memory="scratch")  # which also frees the stage that the last turn read
            self._copy(turn + ahead, slices)
            current = scales.get()
            if self.whole:
                scales.set(self._fetch_scales(turn + 1))
            self._multiply(turn, current)
        return self.sums.finished(slices * (self.tiling.depth // self.tiling.waves_k))

    def _copy(self, number: tl.Index, slices: tl.Index) -> None:
        with tl.when(number < slices):
            for axis, feed in enumerate(self.feeds):
                if isinstance(number, int) and number < self.short:
                    valid = tl.where(self.part == 0, feed.source.k - self.whole * self.tiling.depth, 0)
                    feed.copy(self._stage(number, axis), self.whole, valid)
                else:
                    feed.copy(self._stage(number, axis), self.first + (number - self.short))
        tl.nvidia.copy_commit()  # even an empty group, so that the wait counts turns
