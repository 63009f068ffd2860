"""What the catalog knows about one instruction."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tilery.catalog.operands import Cell, Fragment, cells
from tilery.catalog.targets import TARGETS, Target
from tilery.errors import TileryError, unknown

# Each operand's field, and its name in vendors' manuals.
OPERANDS = {"a": "A", "b": "B", "c": "C", "index": "index", "scale_a": "scale_A", "scale_b": "scale_B"}


class Intrinsic(NamedTuple):
    """How LLVM spells an instruction.

    Each argument is a name and an LLVM type. The name is an operand's field, whose value is cut
    into pieces of that type; a modifier such as "cbsz", or one bit of it such as "neg_lo[0]";
    "scale_a.byte" for the number of the byte that the modifiers pick, or "index.set" for the bits
    that they pick; or a constant such as "0". The result is cut as `result` says. An intrinsic
    that takes no "c" only multiplies, and C is added after it.
    """

    name: str
    arguments: tuple[tuple[str, str], ...]
    result: str
    ptx: str = ""  # inline assembly to use instead, with {d} and each argument's name in braces
    ptx_version: int = 0  # the oldest PTX that has the instruction, as 87 for 8.7
    sinks: bool = False  # LLVM would move it into a branch that only some lanes take
    overload: str = ""  # what follows the name, where one kernel may call it with several types


class Encoding(NamedTuple):
    form: Literal["VOP3P-MAI", "VOP3PX", "VOP3P", "VOP1", "VEX"]
    opcode: int
    prefix: int = 0  # VEX's implied prefix: none, 66, F3 or F2


class Effect(NamedTuple):
    """One thing that a modifier's value does to one operand."""

    operand: str
    words: str = ""
    shift: int = 0  # the operand is this many bits further on in its registers
    lanes: tuple[int, ...] = ()  # for each lane, the lane whose registers are read in its place
    sign: Literal["", "negate", "negate low", "negate high", "absolute"] = ""  # low and high halves of a register


class Modifier(NamedTuple):
    name: str
    values: Sequence[int]  # the first is the default; a list such as op_sel:[1,0,0] is a number with bit 0 first
    summary: str
    effects: Callable[[Instruction, int], Iterable[Effect]] = lambda *_: ()
    below: str = ""  # the value must also be below 2 to the power of this other modifier


class Support(NamedTuple):
    """An instruction that only moves a matrix engine's data. The assembler knows it; kernels do not name it."""

    name: str
    needs: tuple[str, ...]
    encoding: Encoding
    operands: tuple[str, ...]  # what each may be, in the assembler's words
    summary: str
    modifiers: tuple[Modifier, ...] = ()
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """D = A x B + C, where A is m x k, B is k x n, and D is laid out as C is unless `d` says otherwise.

    A CPU dot product has two records. In one, each vector element of C is a column. In the
    other, the vector runs along K, and C has a third axis of partial sums to be added up.
    A mnemonic whose modifiers choose its element types has a record for each choice.
    """

    name: str
    a: Fragment
    b: Fragment
    c: Fragment
    needs: tuple[str, ...]  # target features
    intrinsic: Intrinsic
    arithmetic: str = ""  # where it departs from IEEE arithmetic or exact integer sums
    d: Fragment | None = None
    index: Fragment | None = None  # which of each span of K a sparse A stores
    scale_a: Fragment | None = None
    scale_b: Fragment | None = None
    product: Literal["multiply", "and", "xor"] = "multiply"
    rounding: Literal["rn", "rz", "rm", "rp"] | None = None  # where the mnemonic names one
    unit: Literal["wave", "warpgroup", "tiles"] = "wave"  # what its lanes make up
    modifiers: tuple[Modifier, ...] = ()  # in the order that assembly writes them
    settings: Mapping[str, int] = field(default_factory=dict)  # the modifiers that were given a value
    encoding: Encoding | None = None
    cycles: int | None = None
    free_cycles: int | None = None  # of those, how many leave the vector unit free for other work
    aliases: tuple[str, ...] = ()  # older mnemonics that the assembler takes
    evidence: str = ""
    notes: tuple[str, ...] = ()

    @property
    def m(self) -> int:
        return self.a.layout.shape[0]

    @property
    def n(self) -> int:
        return self.b.layout.shape[1]

    @property
    def k(self) -> int:
        return self.b.layout.shape[0]

    @property
    def blocks(self) -> int:
        """How many independent products it computes."""
        return (*self.a.layout.shape, 1)[2]

    @property
    def lanes(self) -> int:
        return self.c.layout.size("lane")

    @property
    def along_k(self) -> bool:
        return len(self.c.layout.shape) > len(self.a.layout.shape)

    @property
    def sparse(self) -> bool:
        return self.index is not None

    @property
    def result(self) -> Fragment:
        return self.d or self.c

    @property
    def inputs(self) -> dict[str, Fragment]:
        """The operands of an `mma` operation, in order, by field."""
        return {name: each for name in OPERANDS if (each := getattr(self, name))}

    @property
    def operands(self) -> dict[str, Fragment]:
        """The inputs and the result, by the names that vendors give them."""
        return {**{OPERANDS[name]: each for name, each in self.inputs.items()}, "D": self.result}

    @property
    def is_plain(self) -> bool:
        """Whether it is one dense product of three vectors, which can be repeated over tiles of any size."""
        extras = self.d or self.index or self.scale_a or self.blocks > 1
        return not extras and self.a.passing == self.b.passing == self.c.passing == "vector"

    @property
    def bit_verified(self) -> bool:
        """False if the catalog's first chip with this record has only a stated model of it. `models` says more."""
        from tilery.catalog.models import model

        return model(
            self, next(each for each in TARGETS.values() if set(self.needs) <= set(each.features))
        ).bit_verified

    def runs_on(self, target: Target) -> bool:
        return set(self.needs) <= set(target.features) and (self.unit != "wave" or self.lanes == target.wave)

    def setting(self, name: str) -> int:
        """A modifier's value: as given, else its default, else 0."""
        return self.settings.get(name, next((each.values[0] for each in self.modifiers if each.name == name), 0))

    def effects(self, operand: str, given_only: bool = False) -> list[Effect]:
        """What the modifiers do to an operand."""
        modifiers = (each for each in self.modifiers if each.name in self.settings or not given_only)
        effects = (effect for each in modifiers for effect in each.effects(self, self.setting(each.name)))
        return [effect for effect in effects if effect.operand == operand]

    def shift(self, operand: str) -> int:
        """The bit of its registers at which an operand starts."""
        return sum(effect.shift for effect in self.effects(operand))

    def operand(self, name: str) -> str:
        """The vendor's spelling of an operand's name, in any case."""
        found = {each.lower(): each for each in self.operands}.get(str(name).lower())
        if found is None:
            raise unknown(f"operand of {self.name}:", name, self.operands)
        return found

    def cells(self, operand: str) -> list[Cell]:
        """Where an operand is read or written. Until a selector is given, every lane it could pick is listed."""
        operand = self.operand(operand)
        held = self.operands[operand]
        if held.passing == "descriptor":
            raise TileryError(f"{self.name} reads {operand} from shared memory, so it has no cells in registers")
        lanes = next((effect.lanes for effect in self.effects(operand, given_only=True) if effect.lanes), ())
        return list(cells(held, k_axis(operand), self.k, self.shift(operand), lanes))

    def _repr_svg_(self) -> str:
        from tilery.catalog.lane_map import lane_map

        return lane_map(self)

    def __repr__(self) -> str:
        settings = "".join(f" {name}:{value}" for name, value in self.settings.items())
        return f"{self.name}<{self.m}x{self.n}x{self.k} {self.a.format}*{self.b.format}+{self.c.format}{settings}>"


def k_axis(operand: str) -> int:
    """The axis along which an operand's cells may stand for several elements."""
    return 0 if operand.endswith("B") else 1
