"""An operand's layout as arithmetic, in both directions. Each formula is a Python expression."""

from math import prod

from tilery.catalog.records import Instruction, k_axis


def axis_names(record: Instruction, operand: str) -> list[str]:
    """i, j and k count along M, N and K. s counts what is stored along K, where that is less than all of it.

    A third axis is the block, or on a CPU the partial sum.
    """
    names = ["i", "j"] if operand in ("C", "D") else ["k", "j"] if k_axis(operand) == 0 else ["i", "k"]
    fragment = record.operands[operand]
    names = ["s" if name == "k" and fragment.span > 1 else name for name in names]
    return [*names, "part" if record.along_k else "block"][: len(fragment.layout.shape)]


def _digit(name: str, extent: int, unit: int, size: int, weight: int) -> str:
    digit = name + f" // {unit}" * (unit > 1) + f" % {size}" * (unit * size < extent)
    return digit if weight == 1 else f"{weight} * {digit if digit == name else f'({digit})'}"


def formulas(record: Instruction, operand: str) -> tuple[dict[str, str], dict[str, str]]:
    """Element to lane and bit, and back. `bit` counts through a lane's registers, and `copy` over repeats."""
    fragment, names = record.operands[operand], axis_names(record, operand)
    layout, shift = fragment.layout, record.shift(operand)
    there: dict[str, list[str]] = {"lane": [], "bit": [str(shift)] if shift else []}
    back: dict[str, list[str]] = {name: [] for name in names}
    for place, dims, weight in (("lane", layout.along("lane"), 1), ("bit", layout.along("element"), fragment.pitch)):
        extent = weight * prod(dim.size for dim in dims)
        source = f"(bit - {shift})" if shift and place == "bit" else place
        for _, size, axis, stride in dims:
            if size > 1 and stride:
                there[place].append(_digit(names[axis], layout.shape[axis], stride, size, weight))
                back[names[axis]].append(_digit(source, extent, weight, size, stride))
            elif size > 1:
                there[place].append(_digit("copy", size, 1, size, weight))
            weight *= size
    forward, backward = ({name: " + ".join(terms) or "0" for name, terms in each.items()} for each in (there, back))
    return forward, backward
