"""Users' own kernels: `@tilery.kernel`, from its signature to its launch."""

from tilery.api.user.compiled import CompiledKernel
from tilery.api.user.decorator import Kernel, kernel

__all__ = ["CompiledKernel", "Kernel", "kernel"]
