"""Matmuls for NVIDIA's Hopper, fed through TMA: one on wgmma, and one that streams weights past a few rows."""
