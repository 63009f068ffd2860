"""The last step to a GPU binary, which needs the vendor's linker or assembler."""

import shutil
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from tilery.catalog import Target
from tilery.codegen.machine import to_assembly, to_object
from tilery.errors import TileryError, missing_extra


def to_binary(text: str, target: Target) -> bytes:
    """An ELF object for a CPU, a loadable code object for AMD, or a cubin for NVIDIA."""
    if target.architecture == "amd":
        return _run([*_linker(), "-shared"], to_object(text, target), "kernel.o")[0]
    if target.architecture == "nvidia":
        return run_ptxas(to_assembly(text, target), target)[0]
    return to_object(text, target)


@lru_cache(maxsize=4)
def run_ptxas(ptx: str, target: Target) -> tuple[bytes, str]:
    """A cubin, and the log that gives its registers and spills."""
    return _run([_ptxas(), "-v", f"-arch={target.processor}"], ptx.encode(), "kernel.ptx")


def _in_wheel(package: str, pattern: str) -> str | None:
    spec = find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return next((str(path) for folder in folders for path in sorted(Path(folder).glob(pattern))), None)


def _linker() -> list[str]:
    """The one on PATH comes last: it may be too old for these code objects, and installing the extra must cure that."""
    if found := _in_wheel("ziglang", "zig"):
        return [found, "ld.lld"]
    if found := shutil.which("ld.lld", path="/opt/rocm/llvm/bin") or shutil.which("ld.lld"):
        return [found]
    raise missing_extra("ld.lld, which links AMD code objects,", "amd")


def _ptxas() -> str:
    if found := _in_wheel("nvidia", "*/bin/ptxas") or shutil.which("ptxas"):
        return found
    raise missing_extra("ptxas, which makes cubins,", "nvidia")


def _run(command: list[str], source: bytes, name: str) -> tuple[bytes, str]:
    import subprocess
    import tempfile

    tool = Path(command[0]).name
    try:
        with tempfile.TemporaryDirectory(prefix="tilery-") as folder:
            Path(folder, name).write_bytes(source)
            done = subprocess.run([*command, name, "-o", "out"], cwd=folder, capture_output=True, check=False)
            log = done.stderr.decode(errors="replace")
            if done.returncode:
                raise TileryError(f"{tool} failed with status {done.returncode}: {log.strip()}")
            return Path(folder, "out").read_bytes(), log
    except OSError as error:
        raise TileryError(
            f"{tool} could not be run: {error}; it needs a folder with room, which TMPDIR names"
        ) from None
