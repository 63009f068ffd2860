"""Each engine's exact arithmetic, written in the tile language and compiled for the host."""

from tilery.numerics.launch import bits_dtype, multiply_add, operand_shape

__all__ = ["bits_dtype", "multiply_add", "operand_shape"]
