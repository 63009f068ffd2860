"""The one exception that Tilery raises when it refuses something."""

import sys
from collections.abc import Iterable


class TileryError(Exception):
    """A refusal. The message names the cause and what would work."""


# As in pyproject.toml. Tilery is on no package index, so a command that names it could fetch a stranger's package.
EXTRAS = {
    "amd": ["ziglang>=0.17"],
    "nvidia": ["cuda-bindings>=12.9", "nvidia-cuda-nvcc>=13.5"],
    "torch": ["torch>=2.9"],
    "checkpoints": ["gguf>=0.19", "safetensors>=0.8"],
}


def missing_extra(what: str, extra: str) -> TileryError:
    import shlex
    from importlib.util import find_spec

    python = sys.executable or "python"
    install = [python, "-m", "pip", "install"] if find_spec("pip") else ["uv", "pip", "install", "--python", python]
    command = shlex.join([*install, *EXTRAS[extra]])
    return TileryError(f"{what} was not found. It is in Tilery's [{extra}] extra; to get it, run: {command}")


def quoted(line: tuple[str, int] | None) -> str:
    """A line's place and text, on a line of their own."""
    from linecache import getline

    return f"\n  {line[0]}:{line[1]}: {getline(*line).strip()}".removesuffix(": ") if line else ""


def unknown(what: str, name: object, known: Iterable[str]) -> TileryError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    from difflib import get_close_matches

    names = list(known)
    shown = repr(name)[:80]
    nearest = get_close_matches(shown.strip("'").lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return TileryError(f"unknown {what} {shown}.{hint} Choose from: {choices}")
