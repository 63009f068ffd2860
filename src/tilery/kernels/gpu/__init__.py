"""The multi-stage GPU matmul, for MFMA, WMMA and mma.sync alike."""
