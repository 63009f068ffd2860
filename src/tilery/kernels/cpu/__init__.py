"""The CPU matmul: one loop nest, whose tiles and blocks are data."""
