"""What the catalog knows about one instruction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilery.catalog.targets import Target
from tilery.formats import Format
from tilery.layout import Layout


class Fragment(NamedTuple):
    """One operand: its element format, and where its elements sit in each lane's vector."""

    format: Format
    layout: Layout

    @property
    def width(self) -> int:
        return self.layout.size("element")


class Intrinsic(NamedTuple):
    """How LLVM spells an instruction.

    Each argument is "a", "b" or "c" with the LLVM type that the fragment is cut into, or an
    LLVM constant such as ("0", "i32"). The result is cut as `result` says. An intrinsic that
    takes no "c" only multiplies, and the accumulator is added after it.
    """

    name: str
    arguments: tuple[tuple[str, str], ...]
    result: str


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """D = A x B + C, where A is m x k, B is k x n, and D is laid out as C is.

    A CPU dot product has two records. In one, each vector element of C is a column. In the
    other, the vector runs along K, and C has a third axis of partial sums to be added up.
    """

    name: str
    a: Fragment
    b: Fragment
    c: Fragment
    needs: tuple[str, ...]  # target features
    intrinsic: Intrinsic
    arithmetic: str = ""  # where it departs from IEEE arithmetic or exact integer sums

    @property
    def m(self) -> int:
        return self.a.layout.shape[0]

    @property
    def n(self) -> int:
        return self.b.layout.shape[1]

    @property
    def k(self) -> int:
        return self.a.layout.shape[1]

    @property
    def along_k(self) -> bool:
        return len(self.c.layout.shape) == 3

    def runs_on(self, target: Target) -> bool:
        return set(self.needs) <= set(target.features) and self.c.layout.size("lane") == target.wave

    def __repr__(self) -> str:
        return f"{self.name}<{self.m}x{self.n}x{self.k} {self.a.format}*{self.b.format}+{self.c.format}>"
