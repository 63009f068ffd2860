"""Matmul skeletons, their schedules, and the choice of instruction. All are written in the tile language."""
