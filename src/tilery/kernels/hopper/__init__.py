"""The warp-specialised matmul for NVIDIA's Hopper: TMA, mbarriers and wgmma."""
