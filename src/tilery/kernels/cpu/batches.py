"""Batch dimensions, passed to a kernel as a table so that any number of them share one kernel."""

from collections.abc import Sequence

from tilery import lang as tl


def batch_table(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int]:
    """The rank, then for each axis from the last: its length, and each operand's stride."""
    axes = [(size, *each) for size, *each in zip(shape, *strides, strict=True) if size > 1]
    return [len(axes), *(number for axis in reversed(axes) for number in axis)]


def divide(count: tl.Index, by: tl.Index) -> tuple[tl.Tile, tl.Tile]:
    """The quotient and remainder of numbers that are not negative. Signed division takes thrice the code."""
    left, right = tl.scalar(count).to(tl.u64), tl.scalar(by).to(tl.u64)
    return (left // right).to(tl.i64), (left % right).to(tl.i64)


def at_batch(table: tl.Tile, index: tl.Tile, pointers: Sequence[tl.Tile]) -> list[tl.Tile]:
    """Each operand's pointer, moved to the batch at flat position `index`."""
    rest, moved = tl.Variable(index), [tl.Variable(pointer) for pointer in pointers]
    for axis in tl.range(tl.peek(table)):
        row = table + (axis * (len(pointers) + 1) + 1) * 8
        size = tl.peek(row)
        rest.value, position = divide(rest.value, size)
        for column, pointer in enumerate(moved, 1):
            pointer.value += position * tl.peek(row + 8 * column)
    return [pointer.value for pointer in moved]
