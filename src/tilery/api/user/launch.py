"""Everything about a kernel's launch that depends only on its arguments' signatures, worked out once."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence

from tilery.api.user.compiled import CompiledKernel, Constants, Operand, Variant, size_name, stride_name
from tilery.api.user.signature import Signature, is_constant
from tilery.catalog import Target
from tilery.errors import TileryError
from tilery.formats import Format, f32, f64, i64
from tilery.ir.evaluation import count_programs, estimate_work
from tilery.runtime import arrays
from tilery.runtime.arrays import Array

MOST_PROGRAMS = (1 << 31) - 1  # a GPU's limit


class Launch:
    def __init__(
        self,
        signature: Signature,
        specialise: Callable[[Variant], CompiledKernel],
        given: Mapping[str, Array | None],
        scalars: Mapping[str, int | float],
        constants: Constants,
        target: Target,
    ) -> None:
        """An output that is None is to be allocated."""
        self.signature = signature
        sizes = signature.sizes({name: array.shape for name, array in given.items() if array})
        self.arrays = {name: array or self._new_output(name, given, sizes) for name, array in given.items()}
        self.new = [name for name in given if not given[name]]
        operands = tuple(self._operand(name, array) for name, array in self.arrays.items())
        self.programs = 0
        if all(0 in self.arrays[name].shape for name in signature.outputs):
            return
        fixed = tuple((axis, size) for axis, size in sizes.items() if is_constant(axis))
        formats = scalar_formats(operands, [isinstance(each, float) for each in scalars.values()])
        self.kernel = specialise(Variant(target, operands, fixed, formats, constants))
        integers = {size_name(signature, axis): size for axis, size in sizes.items()}
        for name, array in self.arrays.items():
            integers |= {stride_name(name, at): stride for at, stride in enumerate(array.strides)}
        integers |= {name: value for name, value in scalars.items() if isinstance(value, int)}
        self._plan(integers, scalars)

    def _plan(self, integers: dict[str, int], scalars: Mapping[str, int | float]) -> None:
        function = self.kernel.function
        self.numbers = [{**integers, **scalars}[name] for name in function.param_names[len(self.arrays) :]]
        self.words = list(
            map(
                _word,
                self.numbers,
                (each.type.format for each in function.body.params[len(self.arrays) :]),
                strict=True,
            )
        )
        programs = count_programs(function, integers)
        if programs is None or not 0 <= programs <= MOST_PROGRAMS:
            raise TileryError(
                f"these arguments give {self.signature.name} {programs or 'too many'} programs; the most is 2^31"
            )
        self.programs, self.work = programs, estimate_work(function, integers, programs)
        self.most_work = estimate_work(function, integers, programs, at_worst=True)
        self._spans = [array.span() for array in self.arrays.values()]

    def _new_output(self, name: str, given: Mapping[str, Array | None], sizes: dict[str, int]) -> Array:
        known = [array for array in given.values() if array]
        if unsized := [axis for axis in self.signature.arrays[name] if axis not in sizes]:
            raise TileryError(f"no other argument of {self.signature.name} gives the size of {unsized[0]}; pass {name}")
        shape = tuple(sizes[axis] for axis in self.signature.arrays[name])
        return arrays.contiguous(known[0].format, shape, any(array.is_torch for array in known))

    def _operand(self, name: str, array: Array) -> Operand:
        if array.format.bits % 8:
            raise TileryError(f"{name} has type {array.format.dtype}; pass its codes as uint8")
        if name in self.signature.outputs and array.overlaps_itself():
            raise TileryError(f"{name}'s strides {array.strides} put several elements in one place; pass a copy of it")
        usual = arrays.contiguous(array.format, array.shape).strides
        if all(size < 2 or own == other for size, own, other in zip(array.shape, array.strides, usual, strict=True)):
            return Operand(array.format)
        return Operand(array.format, tuple(stride == array.format.bytes for stride in array.strides))

    def require_apart(self, addresses: Sequence[int]) -> None:
        """Programs run in any order, so what one writes must not be another's input."""
        names, spans = list(self.arrays), self._spans
        for at in range(len(names) - len(self.signature.outputs), len(names)):
            for other in range(at):
                low = max(addresses[at] + spans[at][0], addresses[other] + spans[other][0])
                if low < min(addresses[at] + spans[at][1], addresses[other] + spans[other][1]):
                    raise TileryError(
                        f"{names[at]} overlaps {names[other]} in memory; pass a copy, "
                        "or have the kernel read and write one array after its ->"
                    )


def scalar_formats(operands: Sequence[Operand], are_floats: Sequence[bool]) -> tuple[Format, ...]:
    real = f64 if any(each.format is f64 for each in operands) else f32
    return tuple(real if is_float else i64 for is_float in are_floats)


def _word(number: float, format: Format) -> int:
    """A parameter's 8-byte slot."""
    if format is i64:
        return int(number)
    data = struct.pack("d", number) if format is f64 else bytes(ctypes.c_float(number))
    return int.from_bytes(data.ljust(8, b"\0"), "little", signed=True)
