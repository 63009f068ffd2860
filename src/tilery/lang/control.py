"""Loops and branches of the kernel itself, and the variables that live across them."""

from collections.abc import Callable, Iterator
from typing import NoReturn

from tilery.errors import TileryError
from tilery.lang.context import builder
from tilery.lang.sizes import as_index
from tilery.lang.tile import Index, Operand, Tile, full, scalar, wrap


class Variable:
    """A tile that can be assigned inside a loop or branch, and read after it."""

    def __init__(self, first: Operand) -> None:
        first = scalar(first)
        self._layout, self._format = first.layout, first.format
        self._slots = [builder().slot(value) for value in first.values]

    @property
    def value(self) -> Tile:
        return Tile(self._layout, map(builder().read, self._slots))

    @value.setter
    def value(self, new: Operand) -> None:
        new = new.relayout(self._layout) if isinstance(new, Tile) else full(self._layout, new, self._format)
        for slot, value in zip(self._slots, new.values, strict=True):
            builder().write(slot, value)

    def __repr__(self) -> str:
        return "Variable"


def range(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Tile]:
    """A loop in the kernel, with a positive step. Its body is traced once."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    scope = builder().open("for", *(scalar(as_index(bound)).value for bound in bounds))
    yield wrap(scope.block.params[0])
    builder().close(scope)


class when:
    """A branch in the kernel, as `with when(condition):`."""

    def __init__(self, condition: Tile | bool) -> None:
        self._flag = scalar(condition).value
        if self._flag.type.format.kind != "bool":
            raise TileryError(f"a condition must be bool, not {self._flag.type}; compare it with 0")

    def __enter__(self) -> None:
        self._scope = builder().open("when", self._flag)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            builder().close(self._scope)

    def __bool__(self) -> NoReturn:
        raise TileryError("a branch is written `with tl.when(condition):`, not with if")


def while_(condition: Callable[[], Tile | bool]) -> Iterator[None]:
    """A loop in the kernel that tests `condition()` before each round."""
    with when(condition()):
        scope = builder().open("repeat")
        yield
        builder().close(scope, scalar(condition()).value)
