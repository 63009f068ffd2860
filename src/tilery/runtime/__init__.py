"""What runs compiled kernels: the host's description, the cache, threads, and users' arrays."""
