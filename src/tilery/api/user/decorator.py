"""`@tilery.kernel`."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, update_wrapper
from numbers import Real
from typing import Any

from tilery.api.tuning import winners
from tilery.api.tuning.search import Fields, Tuning
from tilery.api.user import places, tuning
from tilery.api.user.compiled import CompiledKernel, Constants, Operand, Variant, trace
from tilery.api.user.launch import Launch, scalar_formats
from tilery.api.user.places import Place
from tilery.api.user.signature import EMPTY, is_constant, parse
from tilery.catalog import Target
from tilery.errors import TileryError, unknown
from tilery.formats import element, f16, f32
from tilery.runtime import arrays
from tilery.runtime.arrays import Array
from tilery.runtime.entry import Door
from tilery.runtime.host import resolve_target

LARGEST_SIZE = 1 << 40


def kernel(
    signature: str,
    *,
    waves: int = 1,
    sizes: Mapping[str, int] | None = None,
    choices: Mapping[str, Sequence[int | str]] | None = None,
) -> Callable[[Callable[..., object]], Kernel]:
    """Make a kernel of a function in the tile language.

    `signature` names the axes of its inputs and then its outputs, as in "m k, k n -> m n". Sizes named in
    capitals are compiled in; `sizes` gives those that `compile` uses unless it is told others. Further parameters are
    run-time scalars, and keyword-only ones are constants. `choices` lists the values of constants that `tune`
    may try. A program has `waves` waves on a GPU.
    """
    if not isinstance(signature, str):
        raise TileryError("name the axes of the kernel's arrays, as in @tilery.kernel('m k, k n -> m n')")
    if type(waves) is not int or waves < 1:
        raise TileryError(f"waves must be a positive int, not {waves!r}")
    return lambda body: Kernel(body, signature, waves, dict(sizes or {}), choices or {})


class Kernel:
    """Call it to run it. It is traced and compiled once for each chip and each kind of arguments."""

    def __init__(
        self, body: Callable[..., object], signature: str, waves: int, sizes: dict[str, int], choices: Fields
    ) -> None:
        self.signature = parse(signature, body)
        self.body, self.waves, self.sizes = body, waves, sizes
        self.choices = tuning.checked_choices(choices, self.signature)
        self._specialise = lru_cache(maxsize=256)(self._trace)
        self._prepare = lru_cache(maxsize=1024, typed=True)(self._plan)
        update_wrapper(self, body)

    def __call__(self, *given: Any, emulate: str | None = None, **named: Any) -> Any:
        """Run where the arrays are, or in the emulator as the chip named. It makes any output that is left out."""
        signature = self.signature
        bound = signature.bind(given, named)
        # repr keeps -0.0 apart from 0.0, and 1 from 1.0.
        scalars = tuple((repr(number := signature.number(name, bound[name])), number) for name in signature.scalars)
        free = tuple(name for name in self.choices if name not in named)
        place = places.find(bound.values(), emulate)
        with place.current():
            # The owners keep converted arguments alive until the kernel has run.
            described, found, _owners = self._inspect(place, bound)
            launch, run = self._prepare(described, scalars, self._constants(bound), free, place)
            addresses = dict(zip(signature.arrays, found, strict=True))
            for name in launch.new:
                bound[name], addresses[name] = place.allocate(name, launch.arrays[name])
            if run:
                launch.require_apart([*addresses.values()])
                run(*addresses.values())
        for name in signature.outputs:
            if launch.arrays[name].is_torch and name not in launch.new:
                arrays.note_written(bound[name])
        results = tuple(bound[name] for name in signature.outputs)
        return results if len(results) > 1 else results[0]

    def compile(self, target: str = "host", types: Any = None, **values: Any) -> CompiledKernel:
        """Compile for row-major arrays on any chip, here or not.

        `types` is one element type for every array, or a dict of some; the rest follow the first, or are f32 on a CPU
        and f16 on a GPU. `values` are sizes, scalars and constants to compile in. The others remain parameters.
        """
        signature, chip = self.signature, resolve_target(target)
        values = self.sizes | values
        signature.require_known(values)
        bound = signature.constants | values
        needed = [*filter(is_constant, signature.axes), *signature.constants]
        if missing := [name for name in needed if bound.get(name, EMPTY) is EMPTY]:
            raise TileryError(f"{signature.name} is compiled for one value of {', '.join(missing)}; give it")
        fixed = {axis: _size(axis, values[axis]) for axis in signature.axes if axis in values}
        numbers = {name: signature.number(name, values[name]) for name in signature.scalars if name in values}
        operands = self._operands(types, chip)
        are_floats = [isinstance(numbers.get(name), float) or signature.is_float(name) for name in signature.scalars]
        formats = scalar_formats(operands, are_floats)
        return self._trace(Variant(chip, operands, (*fixed.items(), *numbers.items()), formats, self._constants(bound)))

    def tune(self, *given: Any, seconds: float = 30, **named: Any) -> Tuning:
        """Try the choices of each constant that is not given. Later calls like this one use the winner."""
        signature, fields = self.signature, self._free(named)
        bound = signature.bind(given, named)
        place = places.find(bound.values())
        key = self._key(self._described(self._inspect(place, bound)[0]), self._constants(bound), tuple(fields), place)
        found = tuning.race(self, signature, bound, fields, seconds)
        winners.keep(key, found.winner)
        self._prepare.cache_clear()
        return found

    def rank(self, target: str, types: Any = None, seconds: float = 30, **values: Any) -> Tuning:
        """Search the choices by the static report, for a chip that is not here. It takes `compile`'s arguments."""
        return tuning.rank(partial(self.compile, target, types, **values), self.signature, self._free(values), seconds)

    def _free(self, named: Mapping[str, Any]) -> Fields:
        if fields := {name: values for name, values in self.choices.items() if name not in named}:
            return fields
        raise TileryError(
            f"{self.signature.name} has nothing to tune; give it a keyword-only constant, "
            "and list values for it, as in @tilery.kernel(..., choices={'block': (32, 64)})"
        )

    def _key(self, given: Mapping[str, Array | None], *others: object) -> object:
        """What a winner is stored under. Whether an output was passed or made does not matter."""
        known = {name: array for name, array in given.items() if array}
        sizes = self.signature.sizes({name: array.shape for name, array in known.items()})
        inputs = [(array.format, array.strides) for name, array in known.items() if name not in self.signature.outputs]
        return tuning.identity(self.body, self.signature), sizes, inputs, others

    def _described(self, described: Sequence[arrays.Signature | None]) -> dict[str, Array | None]:
        pairs = zip(self.signature.arrays, described, strict=True)
        return {name: arrays.describe(each, name) if each else None for name, each in pairs}

    def _operands(self, types: Any, target: Target) -> tuple[Operand, ...]:
        names = self.signature.arrays
        given = types if isinstance(types, Mapping) else {} if types is None else dict.fromkeys(names, types)
        if stray := [name for name in given if name not in names]:
            raise unknown(f"array of {self.signature.name}:", stray[0], names)
        usual = next((given[name] for name in names if name in given), f32 if target.is_cpu else f16)
        formats = [element(given.get(name, usual)) for name in names]
        if narrow := [format for format in formats if format.bits % 8]:
            raise TileryError(f"a kernel's arrays have elements of whole bytes; pass {narrow[0]}'s codes as u8")
        return tuple(map(Operand, formats))

    def _inspect(self, place: Place, bound: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        """The arrays' signatures, their addresses, and their owners."""
        found = []
        for name in self.signature.arrays:
            value, is_output = bound[name], name in self.signature.outputs
            if isinstance(value, arrays.Prepared):
                raise TileryError(f"{name} is packed for tilery.matmul; pass a kernel a plain array")
            if value is None and not is_output:
                raise TileryError(f"{name} must be a NumPy array or a tensor; only an output may be None")
            checked = arrays.require_writable(value, name) if is_output and value is not None else value
            found.append((None, 0, None) if value is None else place.inspect(name, checked))
        return list(zip(*found, strict=True))

    def _constants(self, bound: Mapping[str, Any]) -> Constants:
        for name in self.signature.constants:
            try:
                hash(bound[name])
            except TypeError:
                raise TileryError(f"{name} is compiled in, so it must be hashable, as a tuple is") from None
        return tuple((name, _kind(bound[name]), bound[name]) for name in self.signature.constants)

    def _trace(self, variant: Variant) -> CompiledKernel:
        return trace(self.body, self.signature, variant, 1 if variant.target.is_cpu else self.waves)

    def _plan(
        self,
        described: tuple[arrays.Signature | None, ...],
        scalars: tuple[tuple[str, int | float], ...],
        constants: Constants,
        free: tuple[str, ...],
        place: Place,
    ) -> tuple[Launch, Door | None]:
        """`free` are the constants that a stored winner may set."""
        given = self._described(described)
        if free:
            winner = winners.find(self._key(given, constants, free, place))
            tuned = {name: winner[name] for name in free if winner.get(name) in self.choices[name]}
            constants = self._constants({name: value for name, _, value in constants} | tuned)
        numbers = {name: number for name, (_, number) in zip(self.signature.scalars, scalars, strict=True)}
        plan = partial(Launch, self.signature, self._specialise, given, numbers, constants)
        launch = plan(place.target)
        return launch, place.door(launch, plan) if launch.programs else None

    def __repr__(self) -> str:
        return f"<kernel {self.signature.name}: {self.signature.text}>"


def _kind(value: object) -> object:
    """What tells apart constants that compare equal, as 1 and 1.0 do, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_kind, value)
    return repr(value) if isinstance(value, Real) and not isinstance(value, int) else type(value)


def _size(axis: str, size: Any) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__") or not 1 <= size <= LARGEST_SIZE:
        raise TileryError(f"{axis} must be an integer from 1 to 2^40, not {size!r}")
    return int(size)
