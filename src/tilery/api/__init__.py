"""The functions that `tilery` exports: thin front doors to the kernels and the runtime."""
