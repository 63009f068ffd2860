"""Reporting a mistake in a user's function at its own line, and in its own terms."""

import ast
import linecache
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from tilery.errors import TileryError, quoted

_PACKAGE = Path(__file__).parents[1]
# Python's words for common slips, and what to do about each.
_HINTS = {
    "'Tile' object cannot be interpreted as an integer": "loop over a run-time size with tl.range or tl.spans",
    "'Tile' object is not subscriptable": "index the tensor before loading from it",
    "does not support item assignment": "write with tl.store(tensor[...], tile)",
    "'Variable'": "read and assign a variable's .value",
    "not Variable": "read its .value",
    "not (Span(": "tl.grid gives a tuple, so unpack it, as in (rows,) = tl.grid(...)",
    "attribute 'dtype'": "its type is its .format",
    "attribute 'astype'": "convert with .to()",
    "'Tile' object has no attribute": "reductions and other functions are in tl, as tl.sum(tile, axis) is",
    "'Tile' object is not callable": "tl.while_ takes a function, such as lambda: count.value < n",
    "for ** or pow()": "multiply, or use tl.sqrt, tl.exp and tl.log",
    "for @": "multiply tensors with tilery.engine(...).dot, or tiles with tl.mma",
    "does not support ufuncs": "use tl's functions, such as tl.exp, on tiles",
    "a real number, not 'Tile'": "a run-time value is converted with .to(); name an axis in capitals to fix its size",
    "has no len()": "use its .shape",
    "'Tensor'": "a tensor is memory; tl.load gives a tile of it",
    "'Span'": "a span's first index is its .start",
    "must be real number, not Tile": "use tl's functions, such as tl.exp, on tiles",
}


@contextmanager
def at_the_authors_line(body: Callable[..., object], where: str) -> Iterator[None]:
    """Turn whatever goes wrong while `body` is traced into a refusal that quotes its line."""
    try:
        yield
    except Exception as error:
        code = getattr(body, "__code__", None)
        line = authors_line(error) or (code and (code.co_filename, code.co_firstlineno))
        hint = next((f"; {hint}" for words, hint in _HINTS.items() if words in str(error)), "")
        what = str(error) if isinstance(error, TileryError) else f"{type(error).__name__}: {error}"
        raise TileryError(f"{where}: {what}{hint}{quoted(line)}") from error


def refuse_early_exits(body: Callable[..., object]) -> None:
    """A traced branch's body always runs, so a `return` at its end would silently drop the rest of the kernel."""
    code = body.__code__
    lines = {line for _, _, line in code.co_lines()}
    for line in _early_exits("".join(linecache.getlines(code.co_filename))):
        if line in lines:
            raise TileryError(
                f"in {code.co_name}: Python takes this exit while tracing, whatever the condition; put the rest "
                f"under tl.when with the opposite condition{quoted((code.co_filename, line))}"
            )


@lru_cache(maxsize=16)
def _early_exits(source: str) -> list[int]:
    """The lines that end a `with tl.when` by leaving, where more statements follow it."""
    try:
        blocks = [getattr(node, "body", None) for node in ast.walk(ast.parse(source))]
    except SyntaxError:  # the file is no longer what was imported
        return []
    return [
        each.body[-1].lineno
        for block in blocks
        if isinstance(block, list)
        for each in block[:-1]
        if isinstance(each, ast.With)
        and isinstance(each.body[-1], ast.Return | ast.Continue | ast.Break)
        and isinstance(call := each.items[0].context_expr, ast.Call)
        and ast.unparse(call.func).rpartition(".")[2] == "when"
    ]


def authors_line(error: BaseException) -> tuple[str, int] | None:
    """The innermost line of an error's traceback that belongs neither to Tilery nor to a library."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        library = frame.f_globals.get("__name__", "").partition(".")[0] in ("contextlib", "dataclasses", "numpy")
        if not (library or Path(file).is_relative_to(_PACKAGE)):
            return file, number
    return None
