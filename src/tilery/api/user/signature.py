"""What a kernel takes: its arrays with their named axes, its scalars and its constants."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilery.errors import TileryError, unknown

MOST_PARAMETERS = 256  # sizes and strides included
OPTIONS = ("seconds", "target", "types")
EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Signature:
    name: str
    text: str
    arrays: dict[str, tuple[str, ...]]  # the names of each one's axes
    outputs: tuple[str, ...]
    scalars: dict[str, inspect.Parameter]  # passed when it runs
    constants: dict[str, Any]  # compiled in; with their defaults

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for axes in self.arrays.values() for axis in axes))

    def bind(self, given: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name. An output that was left out is None."""
        names = [*self.arrays, *self.scalars]
        if len(given) > len(names):
            raise TileryError(f"{self.name} takes {len(names)} arguments by position ({', '.join(names)}), not more")
        bound = dict(zip(names, given, strict=False))
        for name, value in named.items():
            if name in bound:
                raise TileryError(f"{self.name} was given {name} twice")
            if name not in names and name not in self.constants:
                raise unknown(f"argument of {self.name}:", name, [*names, *self.constants])
            bound[name] = value
        defaults = dict.fromkeys(self.outputs) | {name: each.default for name, each in self.scalars.items()}
        bound = defaults | self.constants | bound
        if missing := [name for name in (*names, *self.constants) if bound.get(name, EMPTY) is EMPTY]:
            raise TileryError(f"{self.name} needs a value for {', '.join(missing)}")
        return bound

    def require_known(self, names: Iterable[str]) -> None:
        known = [*self.axes, *self.scalars, *self.constants]
        if stray := [name for name in names if name not in known]:
            raise unknown(f"size or parameter of {self.name}:", stray[0], known)

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """Each axis's size, on which all the arrays must agree."""
        found: dict[str, tuple[int, str]] = {}
        for name, shape in shapes.items():
            axes = self.arrays[name]
            if len(shape) != len(axes):
                raise TileryError(f"{self.name} needs {name} with the axes ({' '.join(axes)}), not the shape {shape}")
            for axis, size in zip(axes, shape, strict=True):
                first, owner = found.setdefault(axis, (size, name))
                if first != size:
                    raise TileryError(f"axis {axis} of {self.name} is {first} in {owner}, but {size} in {name}")
        return {axis: size for axis, (size, _) in found.items()}

    def number(self, name: str, value: Any) -> int | float:
        """A scalar's value. It is a float if its annotation, its default or the value itself is."""
        if not isinstance(value, numbers.Real):
            raise TileryError(f"{name} must be an int or a float, not {type(value).__name__}")
        if isinstance(value, numbers.Integral) and abs(int(value)) >= 1 << 62:
            raise TileryError(f"{name} must be below 2^62 in size")
        return int(value) if isinstance(value, numbers.Integral) and not self.is_float(name) else float(value)

    def is_float(self, name: str) -> bool:
        return self.scalars[name].annotation in (float, "float") or isinstance(self.scalars[name].default, float)


def is_constant(axis: str) -> bool:
    return axis.isupper()


def parse(text: str, body: Callable[..., object]) -> Signature:
    """Match a signature such as "m k, k n -> m n" to the leading parameters of `body`."""
    if not inspect.isfunction(body):
        raise TileryError(f"a kernel is made from a function, not {type(body).__name__}")
    name, parameters = body.__name__, list(inspect.signature(body).parameters.values())
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.name == "emulate" for each in parameters):
        raise TileryError(f"{name} cannot take *args, **kwargs or a parameter called emulate")
    inputs, outputs = _sides(text)
    positional = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
    count = len(inputs) + len(outputs)
    if len(positional) < count:
        raise TileryError(f"the signature {text!r} has {count} arrays, but {name} takes only {len(positional)}")
    arrays = {each.name: axes for each, axes in zip(positional, inputs + outputs, strict=False)}
    if len(positional) + 2 * sum(map(len, arrays.values())) > MOST_PARAMETERS:
        raise TileryError(f"{name} has more than {MOST_PARAMETERS} parameters, counting its sizes and strides")
    constants = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    scalars = {each.name: each for each in positional[count:]}
    signature = Signature(name, text, arrays, tuple(arrays)[len(inputs) :], scalars, constants)
    if both := set(signature.axes) & {*scalars, *constants}:
        raise TileryError(f"{min(both)} names both an axis and a parameter of {name}; rename one")
    if taken := {*signature.axes, *scalars, *constants} & set(OPTIONS):
        raise TileryError(f"{min(taken)} is an option of every kernel's compile or tune; rename it in {name}")
    return signature


def _sides(text: str) -> list[list[tuple[str, ...]]]:
    sides = [[tuple(part.split()) for part in side.split(",")] if side.strip() else [] for side in text.split("->")]
    names = [axis for side in sides for axes in side for axis in axes or ("",)]
    if len(sides) != 2 or not sides[1] or not all(axis.isidentifier() for axis in names):
        raise TileryError(f"{text!r} does not name the axes of inputs and outputs, as 'm k, k n -> m n' does")
    return sides
