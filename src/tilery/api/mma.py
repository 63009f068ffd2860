"""`tilery.mma`: one instruction's arithmetic, bit for bit, on users' arrays."""

import sys
from math import prod
from typing import Any

import numpy as np

from tilery import numerics
from tilery.api.instructions import target_from
from tilery.catalog import Instruction, Target, lookup
from tilery.catalog.operands import b1, ue4m3
from tilery.errors import TileryError
from tilery.formats import BY_DTYPE, Format, e4m3, f32, tf32
from tilery.numerics.launch import Bits
from tilery.runtime.arrays import is_tensor, numpy_dtype

_STORED_AS = {tf32: f32, ue4m3: e4m3}
_PART_ELEMENTS = 1 << 22


def mma(
    name: str | Instruction,
    a: Any,
    b: Any,
    c: Any = None,
    target: str = "host",
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    index: Any = None,
    **modifiers: object,
) -> Any:
    """A x B + C as one instruction of `target` computes it, on (..., M, K), (..., K, N) and (..., M, N).

    Leading axes broadcast, and the last of them holds the blocks of an instruction that has several.
    An operand of another type is taken if every value is exact in the instruction's. C defaults to zeros.
    A sparse A is given whole, with its zeros; or as it is stored, (..., M, K / 2), together with `index`.
    """
    chip = target_from(target)
    others = {"c": c, "index": index, "scale_a": scale_a, "scale_b": scale_b}
    given = {"a": a, "b": b, **{field: each for field, each in others.items() if each is not None}}
    arrays = {field: _as_numpy(each, field) for field, each in given.items()}
    record = _record(name, chip, arrays, modifiers)
    shape = numerics.operand_shape(record, "c")
    arrays.setdefault("c", np.zeros(shape, numpy_dtype(record.c.format)))
    if missing := [field for field in record.inputs if field not in (*arrays, "index")]:
        raise TileryError(f"{record.name} also needs {' and '.join(missing)}")
    small = {field: _converted(each, record, field) for field, each in arrays.items() if each.size <= _PART_ELEMENTS}
    batch, arrays = _broadcast(arrays | small, record)
    try:
        d = np.empty((prod(batch), *shape), numerics.bits_dtype(record.result))
        # A part at a time, so that converted and broadcast copies stay small, and Ctrl-C is heard.
        step = max(1, _PART_ELEMENTS // (record.m * record.k + record.k * record.n + prod(shape)))
        for first in range(0, len(d) or 1, step):
            part = range(first, min(first + step, len(d)))
            codes = {field: _codes(_part(each, batch, part), record, field) for field, each in arrays.items()}
            if record.sparse and index is None:
                codes["a"], codes["index"] = _compressed(codes["a"], record)
            d[first : part.stop] = numerics.multiply_add(record, chip, **codes)
    except MemoryError, ValueError:
        raise TileryError(f"a result of shape {batch + shape} cannot be allocated; pass a smaller batch") from None
    d = d.reshape(batch + shape)
    if any(map(is_tensor, given.values())):
        torch = sys.modules["torch"]
        return torch.from_numpy(d).view(getattr(torch, record.result.format.dtype))
    return d.view(numpy_dtype(record.result.format))


def _as_numpy(value: Any, field: str) -> Bits:
    if is_tensor(value):
        format = BY_DTYPE.get(str(value.dtype).removeprefix("torch."))
        tensor = value.detach().cpu().resolve_neg()
        if format and format.is_float and format.bits <= 16:
            bits = tensor.view(getattr(sys.modules["torch"], f"int{format.bits}"))
            return np.asarray(bits.numpy()).view(numpy_dtype(format))
        is_scale = str(value.dtype).endswith("e8m0fnu")
        value = tensor.double() if is_scale else tensor
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" and array.dtype.type.__module__ != "ml_dtypes":
            raise TypeError(f"its type is {array.dtype}")
    except (TypeError, ValueError) as error:
        raise TileryError(f"{field} must be an array of real numbers: {error}") from None
    return array


def _record(
    name: str | Instruction, chip: Target, arrays: dict[str, Bits], modifiers: dict[str, object]
) -> Instruction:
    """Where a mnemonic has several records, the operands' types and shapes choose."""
    if isinstance(name, Instruction):
        record = lookup.configured([name], {**name.settings, **modifiers}) if modifiers else name
    else:
        first = lookup.find(name, chip, settings=modifiers)
        siblings = [first, *lookup.mnemonics(chip)[first.name]]
        for setting, value in first.settings.items():
            siblings = lookup.allowing(siblings, setting, value)

        def fit(each: Instruction) -> tuple[int, bool]:
            types = sum(arrays[side].dtype.name == each.inputs[side].format.dtype for side in "ab")
            return types, arrays["b"].shape[-2:] == (each.k, each.n)

        record = lookup.configured([max(siblings, key=fit)], first.settings)
    if extra := [field for field in arrays if field not in record.inputs]:
        raise TileryError(f"{record.name} takes no {' or '.join(extra)}")
    if moved := [side for side in "AB" if any(each.lanes for each in record.effects(side, given_only=True))]:
        raise TileryError(
            f"these modifiers move {moved[0]} between lanes, and mma works on matrices; "
            f"leave them out, and pass the {moved[0]} that each block should see"
        )
    return record


def _codes(array: Bits, record: Instruction, field: str) -> Bits:
    return _converted(array, record, field).view(numerics.bits_dtype(record.inputs[field]))


def _converted(array: Bits, record: Instruction, field: str) -> Bits:
    format = _STORED_AS.get(own := record.inputs[field].format, own)
    dtype = np.dtype(bool) if format is b1 else numpy_dtype(format)
    return array if array.dtype == dtype else _exactly(array, dtype, format, f"{field} of {record.name}")


def _exactly(array: Bits, dtype: np.dtype[Any], format: Format, what: str) -> Bits:
    with np.errstate(all="ignore"):
        wide = array.astype(np.float64)
        narrow = wide.astype(dtype)
        back = narrow.astype(np.float64)
        inexact = (back != wide) & ~(np.isnan(back) & np.isnan(wide))
        if array.itemsize >= 8:  # f64 itself may have rounded it
            inexact |= (wide.astype(array.dtype) != array) & ~np.isnan(wide)
    if inexact.any():
        raise TileryError(f"{what} is {format}, which does not hold {array[inexact][0]!s}; convert it to {dtype} first")
    return narrow


def _compressed(a: Bits, record: Instruction) -> tuple[Bits, Bits]:
    """What a sparse instruction stores of a whole A, and its index."""
    assert record.index
    span, format = record.index.span, record.a.format
    choices = min(span, 4)
    parts = a.reshape(*a.shape[:-1], record.k // span, choices, span // choices)
    has_negative_zero = format.is_float and format.specials != "fnuz"
    used = (parts & (1 << format.bits - has_negative_zero) - 1).any(-1)
    if (used.sum(-1) > choices // 2).any():
        kept = "two of each four pairs" if span == 8 else f"{span // 2} of each {span}"
        raise TileryError(f"{record.name} keeps {kept} along K, and a has more that are not zero")
    chosen = np.sort(np.argsort(~used, axis=-1, kind="stable")[..., : choices // 2], axis=-1)
    stored = np.take_along_axis(parts, chosen[..., None], axis=-2).reshape(*a.shape[:-1], record.k // 2)
    low, high = (chosen[..., 0], chosen[..., 1]) if choices == 4 else (2 * chosen[..., 0], 2 * chosen[..., 0] + 1)
    return stored, (low | high << 2).astype(np.uint8)


def _broadcast(arrays: dict[str, Bits], record: Instruction) -> tuple[tuple[int, ...], dict[str, Bits]]:
    """The batch's shape, and a view of each operand that has it."""
    shapes = {field: numerics.operand_shape(record, field) for field in arrays}
    if is_whole := record.sparse and "index" not in arrays:
        shapes["a"] = record.m, record.k
    for field, shape in shapes.items():
        if arrays[field].shape[-len(shape) :] != shape:
            name = "without index, a" if is_whole and field == "a" else field
            wanted = ", ".join(map(str, shape))
            raise TileryError(f"{name} of {record.name} must be (..., {wanted}), not {arrays[field].shape}")
    leading = [arrays[field].shape[: -len(shape)] for field, shape in shapes.items()]
    try:
        batch = np.broadcast_shapes(*leading)
        return batch, {field: np.broadcast_to(arrays[field], batch + shape) for field, shape in shapes.items()}
    except ValueError:
        raise TileryError(f"the batch shapes {', '.join(map(str, leading))} do not broadcast") from None


def _part(array: Bits, batch: tuple[int, ...], part: range) -> Bits:
    """Some of the batch, along one axis."""
    if len(batch) == 1:
        return array[part.start : part.stop]
    if len(part) == prod(batch):
        return array.reshape(len(part), *array.shape[len(batch) :])
    return array[np.unravel_index(np.arange(part.start, part.stop), batch)]
