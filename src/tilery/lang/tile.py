"""Tiles, and the operations that treat each element alike."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

from tilery.errors import TileryError
from tilery.formats import Format, boolean, element, f32, i64, pointer
from tilery.ir import Type, Value, constant
from tilery.lang.context import builder
from tilery.lang.shuffling import Place, gather
from tilery.layout import Layout, Point

SCALAR = Layout(())
_BY_VALUE = ("compare", "min", "max", "div", "mod", "shr")  # a number that had wrapped would change what these give


def _operator(name: str, detail: str | None = None, reflected: bool = False) -> Callable[[Tile, Operand], Tile]:
    def method(self: Tile, other: Operand) -> Tile:
        return _elementwise(name, (other, self) if reflected else (self, other), detail)

    return method


class Tile:
    """Elements of one format, spread over registers by a layout. A scalar is a tile with no axes."""

    __slots__ = ("layout", "values")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to these operators

    def __init__(self, layout: Layout, values: Iterable[Value]) -> None:
        self.layout = layout
        self.values = tuple(values)

    @property
    def format(self) -> Format:
        return self.values[0].type.format

    @property
    def shape(self) -> Point:
        return self.layout.shape

    @property
    def value(self) -> Value:
        """A scalar's IR value."""
        if self.shape:
            raise TileryError(f"a scalar is needed here, not {self!r}")
        return self.values[0]

    @property
    def T(self) -> Tile:
        return Tile(self.layout.transposed(), self.values)

    def to(self, format: Format) -> Tile:
        """Each element converted, rounding to nearest even."""
        if (format := element(format)) is self.format:
            return self
        return Tile(self.layout, (builder().value("convert", value, detail=format) for value in self.values))

    def bitcast(self, format: Format) -> Tile:
        if format.bits != self.format.bits:
            raise TileryError(f"cannot read {self.format} as {format}: their sizes differ")
        return Tile(self.layout, (builder().value("bitcast", value, detail=format) for value in self.values))

    def places(self) -> dict[Point, Place]:
        """Where lane 0 holds each of its elements."""
        registers = zip(self.values, self.layout.points(), strict=True)
        return {point: (value, at) for value, points in registers for at, point in enumerate(points)}

    def relayout(self, layout: Layout) -> Tile:
        """The same elements in other registers of the same lanes. Axes of length 1 broadcast."""
        if layout == self.layout:
            return self
        if not self.shape:
            width = layout.size("element")
            return Tile(layout, gather([[(self.value, 0)] * width]) * layout.size("register"))
        if len(self.shape) != len(layout.shape) or any(
            mine not in (1, other) for mine, other in zip(self.shape, layout.shape, strict=True)
        ):
            raise TileryError(
                f"a {self.shape} tile does not broadcast to {layout.shape}; only one operand's axes of size 1 do"
            )

        def clipped(point: Point) -> Point:
            return tuple(0 if extent == 1 else at for at, extent in zip(point, self.shape, strict=True))

        if self.layout.offsets("lane") != tuple(map(clipped, layout.offsets("lane"))):
            raise TileryError("these layouts put elements in different lanes; move them with tl.relayout")
        places, points = self.places(), layout.points()
        if self.shape != layout.shape:
            points = tuple(tuple(map(clipped, register)) for register in points)
        return Tile(layout, gather([[places[point] for point in register] for register in points]))

    def relabel(self, layout: Layout) -> Tile:
        """The same registers, now said to hold the elements that `layout` puts there. Nothing moves."""
        if any(layout.size(each) != self.layout.size(each) for each in ("lane", "register", "element")):
            raise TileryError(f"a {self.shape} tile does not have the registers of this {layout.shape} layout")
        return Tile(layout, self.values)

    def __add__(self, other: Operand) -> Tile:
        if self.format is pointer:
            return wrap(builder().value("offset", self.value, scalar(other).value))
        return _elementwise("add", (self, other))

    def __truediv__(self, other: Operand) -> Tile:
        return self._divided("/", self, other)

    def __rtruediv__(self, other: Operand) -> Tile:
        return self._divided("/", other, self)

    def __floordiv__(self, other: Operand) -> Tile:
        return self._divided("//", self, other)

    def __rfloordiv__(self, other: Operand) -> Tile:
        return self._divided("//", other, self)

    def _divided(self, symbol: str, *operands: Operand) -> Tile:
        if self.format.is_float != (symbol == "/"):
            raise TileryError(f"{symbol} does not apply to {self.format}: floats take / and integers take //")
        return _elementwise("div", operands)

    def __neg__(self) -> Tile:
        return _elementwise("neg", (self,)) if self.format.is_float else 0 - self

    def __abs__(self) -> Tile:
        if self.format.kind == "unsigned":
            return self
        return _elementwise("abs", (self,)) if self.format.is_float else maximum(self, -self)

    def __invert__(self) -> Tile:
        return self ^ -1

    def __bool__(self) -> NoReturn:
        raise TileryError("a tile's value is unknown while tracing; use when or where, and & | ~ for logic")

    def __repr__(self) -> str:
        return f"Tile({self.format}, shape={self.shape})"

    __radd__ = _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __and__, __rand__ = _operator("and"), _operator("and")
    __or__, __ror__ = _operator("or"), _operator("or")
    __xor__, __rxor__ = _operator("xor"), _operator("xor")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", reflected=True)
    __lt__, __le__ = _operator("compare", "lt"), _operator("compare", "le")
    __gt__, __ge__ = _operator("compare", "gt"), _operator("compare", "ge")
    __eq__, __ne__ = _operator("compare", "eq"), _operator("compare", "ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]


Operand = Tile | float
Index = Tile | int


def wrap(value: Value) -> Tile:
    return Tile(SCALAR, (value,))


def full(layout: Layout, number: float, format: Format) -> Tile:
    if not isinstance(layout, Layout):
        raise TileryError(f"full needs a Layout, such as tl.spread(rows, columns), not {layout!r}")
    if not isinstance(number, int | float | numbers.Real):
        raise TileryError(f"a tile or a number is needed here, not {type(number).__name__}")
    plain = int(number) if isinstance(number, int | numbers.Integral) else float(number)
    # A mask may be written with either sign.
    if format.is_integer and isinstance(plain, int) and not -(1 << format.bits - 1) <= plain < 1 << format.bits:
        raise _beyond(format, plain)
    return Tile(layout, [constant(Type(format, layout.size("element")), plain)] * layout.size("register"))


def _beyond(format: Format, number: int) -> TileryError:
    return TileryError(f"{format} holds {format.min} to {format.max}, not {number}; widen the tile with .to()")


def scalar(number: Operand, format: Format | None = None) -> Tile:
    """A number as a tile: bool, i64 or f32, unless `format` says otherwise. A tile is passed through."""
    if isinstance(number, Tile):
        return number
    natural = boolean if isinstance(number, bool) else i64 if isinstance(number, int | numbers.Integral) else f32
    return full(SCALAR, number, format or natural)


def _aligned(operands: Iterable[Operand], layout: Layout | None = None) -> list[Tile]:
    """The operands in the layout of the largest. Python numbers take the format of the tiles."""
    operands = list(operands)
    tiles = [each for each in operands if isinstance(each, Tile)]
    tiles = tiles or sorted(map(scalar, operands), key=lambda each: (f32, i64, boolean).index(each.format))
    layout = max(
        (*(tile.layout for tile in tiles), layout or SCALAR), key=lambda each: (sum(each.shape), len(each.shape))
    )
    format = tiles[0].format
    return [each.relayout(layout) if isinstance(each, Tile) else full(layout, each, format) for each in operands]


def _elementwise(name: str, operands: tuple[Operand, ...], detail: Any = None) -> Tile:
    tiles, emit = _aligned(operands), builder().value
    if name in _BY_VALUE and (format := tiles[0].format).is_integer:
        for number in operands:
            if isinstance(number, int | numbers.Integral) and not format.min <= int(number) <= format.max:
                raise _beyond(format, int(number))
    registers = zip(*(tile.values for tile in tiles), strict=True)
    try:
        return Tile(tiles[0].layout, [emit(name, *values, detail=detail) for values in registers])
    except TileryError:
        _explain_formats(name, [tile.format for tile in tiles])
        raise


def _explain_formats(name: str, formats: list[Format]) -> None:
    if len(set(formats)) > 1:
        given = " and ".join(map(str, formats))
        raise TileryError(f"{name} needs operands of one type, but got {given}; convert with .to()")
    if formats[0].is_float and formats[0].bits < 32:
        raise TileryError(f"{name} needs f32 or f64: {formats[0]} is only stored and multiplied; use .to(tl.f32)")


def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """a * b + c, rounded once."""
    return _elementwise("fma", (a, b, c))


def sqrt(x: Tile) -> Tile:
    return _elementwise("sqrt", (x,))


def where(condition: Tile | bool, yes: Operand, no: Operand) -> Tile:
    condition = scalar(condition)
    yes, no = _aligned((yes, no), condition.layout)
    flags = condition.relayout(yes.layout).values if condition.shape else condition.values * len(yes.values)
    return Tile(
        yes.layout, [builder().value("select", *each) for each in zip(flags, yes.values, no.values, strict=True)]
    )


def minimum(a: Operand, b: Operand) -> Tile:
    """The smaller of each pair, or `b` where either is NaN."""
    return _elementwise("min", (a, b))


def maximum(a: Operand, b: Operand) -> Tile:
    """The larger of each pair, or `b` where either is NaN."""
    return _elementwise("max", (a, b))


Size = TypeVar("Size", int, Tile, Index)  # for any function that gives the kind of number that it is given


def ceil_div[T: (int, Tile, Index)](size: T, step: T | int) -> T:
    return (size + (step - 1)) // step


def round_up[T: (int, Tile, Index)](size: T, step: T | int) -> T:
    return ceil_div(size, step) * step
