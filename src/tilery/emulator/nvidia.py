"""The interpreter's case for each of NVIDIA's own operations."""

from collections.abc import Callable

from tilery.emulator import copies, mbarriers, meetings, tensors, wgmma
from tilery.emulator.waves import Waves
from tilery.ir import Op

EFFECTS: dict[str, Callable[[Op, Waves], None]] = {
    "stop": lambda _, waves: waves.narrow(~waves.active()),
    "limit_registers": lambda *_: None,
    "load_matrices": copies.load_matrices,
    "copy_async": copies.copy_async,
    "copy_commit": copies.copy_commit,
    "copy_wait": copies.copy_wait,
    **dict.fromkeys(("tensor_load", "tensor_multicast"), tensors.load),
    "tensor_store": tensors.store,
    "store_commit": tensors.commit,
    "store_wait": tensors.wait,
    "cluster_barrier": meetings.cluster_barrier,
    **dict.fromkeys(("await_previous", "admit_next"), lambda *_: None),  # the emulator runs one kernel at a time
    "mbarrier_init": mbarriers.init,
    **dict.fromkeys(("mbarrier_arrive", "mbarrier_arrive_at"), mbarriers.arrive),
    "mbarrier_wait": mbarriers.wait,
    "proxy_fence": mbarriers.proxy_fence,
    **dict.fromkeys(("release_registers", "claim_registers"), mbarriers.trade_registers),
    "scratch_address": wgmma.scratch_address,
    "wgmma_hold": wgmma.hold,
    "wgmma": wgmma.multiply,
    "wgmma_read": wgmma.read,
    "wgmma_fence": wgmma.fence,
    "wgmma_commit": wgmma.commit,
    "wgmma_wait": wgmma.wait,
}
