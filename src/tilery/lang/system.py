"""Scalar memory access, atomics and calls: what a thread pool is written with."""

from tilery.formats import Format, i32, i64
from tilery.ir import Access, Type
from tilery.lang.context import builder
from tilery.lang.tile import Index, Tile, scalar, wrap


def peek(address: Tile, format: Format = i64) -> Tile:
    return wrap(builder().value("load", address.value, detail=Access(Type(format))))


def poke(address: Tile, value: Index) -> None:
    stored = scalar(value).value
    builder().effect("store", stored, address.value, detail=Access(stored.type))


def atomic(action: str, address: Tile, *values: Index, format: Format = i64) -> Tile:
    """A sequentially consistent "load", "swap", "add" or "compare_swap". It gives the old value."""
    operands = (scalar(value, format).value for value in values)
    return wrap(builder().value("atomic", address.value, *operands, detail=(action, format)))


def call(function: Tile, *arguments: Index, result: Format = i32) -> Tile:
    """Call a C function through a pointer. The result means something only if the function returns one."""
    return wrap(builder().value("call", function.value, *(scalar(each).value for each in arguments), detail=result))


def pause() -> None:
    """Tell the CPU that this loop is spinning."""
    builder().effect("pause")
