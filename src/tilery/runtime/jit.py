"""From a function that traces a kernel to code that this process can call."""

from collections.abc import Callable, Hashable

from tilery import codegen
from tilery.ir import Function
from tilery.runtime import cache
from tilery.runtime.host import real_host

_addresses: dict[Hashable, int] = {}


def compiled(name: str, trace: Callable[..., Function], *arguments: Hashable) -> int:
    """The address of the function `name` that `trace(*arguments)` gives.

    The arguments' repr keys the disk cache, so it must say everything that the code depends on.
    """
    key = (trace, arguments)
    if key not in _addresses:
        description = f"{trace.__module__}.{trace.__qualname__}{arguments!r}"
        code = cache.read(description)
        if code is None:
            function = trace(*arguments)
            code = codegen.to_object(codegen.to_llvm(function), function.target)
            cache.write(description, code)
        _addresses[key] = codegen.load(code, name, real_host())
    return _addresses[key]
