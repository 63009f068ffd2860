"""A ring of stages in scratch. Two mbarriers for each say that it is full, and that it is free again."""

from tilery import lang as tl
from tilery.kernels.hopper.tensors import ATOM_BYTES

MBARRIER_BYTES = 8


def wave_number() -> tl.Tile:
    """The exchange tells ptxas that a wave's lanes agree on it."""
    return tl.exchange(tl.wave_id().to(tl.i32), 0).to(tl.i64)


class Ring:
    def __init__(self, memory: tl.Tile, stages: int, stage_bytes: int, readers: int, cluster: int = 1) -> None:
        """`readers` waves of each workgroup use every stage, and all of a `cluster`'s must have freed it."""
        assert stage_bytes % ATOM_BYTES == 0
        self.memory, self.stages, self.stage_bytes, self.cluster = memory, stages, stage_bytes, cluster
        self._mbarriers = tl.scratch(2 * stages * MBARRIER_BYTES)
        with tl.when(tl.lane_id() == 0):
            for stage in range(stages):
                tl.nvidia.mbarrier_init(self.full(stage), 1)
                tl.nvidia.mbarrier_init(self.free(stage), readers * cluster)
            tl.nvidia.proxy_fence()  # the copy engine updates them too
        if cluster > 1:
            tl.nvidia.cluster_barrier(cluster)
        else:
            tl.barrier()

    def start(self, stage: tl.Index) -> tl.Tile:
        return self.memory + stage * self.stage_bytes

    def full(self, stage: tl.Index) -> tl.Tile:
        return self._mbarriers + stage * MBARRIER_BYTES

    def free(self, stage: tl.Index) -> tl.Tile:
        return self.full(stage + self.stages)

    def release(self, stage: tl.Tile, wanted: tl.Tile | bool = True) -> None:
        """For this wave."""
        lane = tl.lane_id() % 32
        with tl.when((lane < self.cluster) & wanted):
            if self.cluster > 1:
                tl.nvidia.mbarrier_arrive_at(self.free(stage), lane)
            else:
                tl.nvidia.mbarrier_arrive(self.free(stage))


class Cursor:
    """One side's place in the ring, and whether it is on an odd lap."""

    def __init__(self, ring: Ring, fills: bool) -> None:
        # Every stage starts free, and a new mbarrier's odd phase counts as over.
        self._stages, self._awaited = ring.stages, ring.free if fills else ring.full
        self._stage, self._odd = tl.Variable(tl.scalar(0, tl.i32)), tl.Variable(fills)

    def take(self) -> tl.Tile:
        """The next stage, once the other side has done with it."""
        stage, odd = self._stage.value, self._odd.value
        wraps = stage == self._stages - 1
        self._stage.value, self._odd.value = tl.where(wraps, 0, stage + 1), odd ^ wraps
        tl.nvidia.mbarrier_wait(self._awaited(stage.to(tl.i64)), odd)
        return stage.to(tl.i64)
