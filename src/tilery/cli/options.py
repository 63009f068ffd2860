"""The options with which `run`, `compile` and `tune` describe their work."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, Self

from typer import Argument, Option

from tilery.errors import TileryError

TargetName = Annotated[str, Option("--target", metavar="NAME", help="A chip from `tilery targets`.")]
BLayout = Annotated[str, Option(metavar="NAME", help="How B is stored: kn, nk or packed.")]
KernelName = Annotated[str | None, Argument(metavar="[FILE.py:KERNEL]", help="Your kernel.", show_default=False)]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE,...", help="Your kernel's sizes, constants and types.", show_default=False),
]


def _option(flag: str, value: str, meaning: str) -> Any:
    return Option(flag, metavar=value, help=meaning, show_default=False)


class Product(NamedTuple):
    """Its fields are named as `compile_matmul`'s parameters are."""

    m: Annotated[int | None, _option("-m", "SIZE", "Rows of A.")] = None
    n: Annotated[int | None, _option("-n", "SIZE", "Columns of B.")] = None
    k: Annotated[int | None, _option("-k", "SIZE", "Columns of A and rows of B.")] = None
    a: Annotated[str | None, _option("--a", "TYPE", "A's element type or scaled format.")] = None
    b: Annotated[str | None, _option("--b", "TYPE", "B's; A's if left out.")] = None
    out: Annotated[str | None, _option("--out", "TYPE", "The result's element type.")] = None
    bias: Annotated[bool, Option("--bias", help="Add a bias to each column.")] = False
    activation: Annotated[str | None, _option("--activation", "NAME", "relu, gelu, gelu_tanh or silu.")] = None
    precision: Annotated[
        str, _option("--precision", "NAME", "exact, as by default, or the rounding to permit: tf32, bf16 or int8.")
    ] = "exact"

    def sized(self, usual: int) -> Self:
        """With `usual` for each size that was left out."""
        m, n, k = (usual if size is None else size for size in (self.m, self.n, self.k))
        return self._replace(m=m, n=n, k=k)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.m or 0, self.n or 0, self.k or 0


def with_product(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer an option for each field of the command's keyword-only parameter `product`."""

    def gathered(**given: Any) -> None:
        product = Product(*(given.pop(name) for name in Product._fields))
        command(product=product, **given)

    members = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(Product).parameters.values()]
    own = inspect.signature(command).parameters.values()
    shown = [each for parameter in own for each in (members if parameter.name == "product" else [parameter])]
    vars(gathered)["__signature__"] = inspect.Signature(shown)
    gathered.__annotations__ = {each.name: each.annotation for each in shown}
    gathered.__name__, gathered.__doc__ = command.__name__, command.__doc__
    return gathered


def require_apart(kernel: str | None, settings: object, product: Product, *for_matmul: object) -> None:
    if kernel is not None and any((product.bias, product.activation, product.precision != "exact", *for_matmul)):
        raise TileryError("some of these options are the matmul's; your kernel takes -m -n -k, --a --b --out and --set")
    if settings and kernel is None:
        raise TileryError("--set is for your own kernel; name one as FILE.py:KERNEL")


def fields(texts: Iterable[str] | None) -> dict[str, Any]:
    """The values of lists such as tiles_m=4,stages=2."""
    found: dict[str, Any] = {}
    for part in (part for text in texts or () for part in text.split(",")):
        name, _, value = map(str.strip, part.partition("="))
        if not (name and value) or name in found:
            raise TileryError(f"a list gives each field once, as in tiles_m=4,stages=2; {part[:40]!r} does not")
        found[name] = _value(value)
    return found


def _value(text: str) -> object:
    for kind in (int, float) if len(text) < 30 else ():
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)
