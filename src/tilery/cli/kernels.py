"""Finding the kernel that FILE.py:KERNEL names, and what the options say about it."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tilery.api.mistakes import authors_line
from tilery.api.user import Kernel
from tilery.cli.options import Product
from tilery.errors import TileryError, quoted, unknown

LARGEST_FILE = 16 << 20


def split(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":") if ":" in Path(reference).name else (reference, "", "")
    return Path(file), name


def load(reference: str) -> Kernel:
    """The kernel's name may be left out if the file has only one."""
    file, name = split(reference)
    kernels = {key: value for key, value in vars(_run(file)).items() if isinstance(value, Kernel)}
    if not kernels:
        raise TileryError(f"{file} defines no kernel; decorate a function with @tilery.kernel(...)")
    if not name and len(kernels) == 1:
        (name,) = kernels
    if name not in kernels:
        raise unknown(f"kernel in {file}:", name, kernels)
    return kernels[name]


def _run(path: Path) -> ModuleType:
    try:
        with path.open("rb") as file:
            source = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise TileryError(f"cannot read {str(path)!r}: {error.strerror}; name a kernel as FILE.py:KERNEL") from None
    if len(source) > LARGEST_FILE:
        raise TileryError(f"{path} is over {LARGEST_FILE >> 20} MiB; name a Python file, as FILE.py:KERNEL")
    module = sys.modules["tilery_kernel_file"] = ModuleType("tilery_kernel_file")
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))  # for its neighbours, which must not hide other modules
    try:
        exec(compile(source, str(path), "exec"), vars(module))  # from bytes, so Python's own rules of encoding hold
    except (Exception, SystemExit) as error:
        what = str(error) if isinstance(error, TileryError) else f"{type(error).__name__}: {error}"
        raise TileryError(f"{path} does not run: {what}{quoted(authors_line(error))}") from None
    return module


def arguments(kernel: Kernel, product: Product, settings: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The arrays' types and the other values, from -m -n -k, from --a --b --out, and from --set."""
    signature = kernel.signature
    arrays, out = list(signature.arrays), product.out
    chosen = {name: type for name, type in zip(arrays, (product.a, product.b), strict=False) if type}
    chosen |= dict.fromkeys(signature.outputs if out else (), out or "")
    chosen |= {name: value for name, value in settings.items() if name in arrays and isinstance(value, str)}
    values = {name: value for name, value in settings.items() if not (name in arrays and isinstance(value, str))}
    for name, size in zip("mnk", (product.m, product.n, product.k), strict=True):
        if size is not None:
            axis = name if name in signature.axes or name.upper() not in signature.axes else name.upper()
            if values.setdefault(axis, size) != size:
                raise TileryError(f"-{name} is {size}, but --set gives {axis}={values[axis]}; give one")
    signature.require_known(values)
    return chosen, values
