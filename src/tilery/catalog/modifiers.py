"""What each modifier of a matrix instruction does."""

from collections.abc import Iterator, Sequence

from tilery.catalog.records import Effect, Instruction, Modifier


def absent(name: str) -> Modifier:
    """A field that the encoding has, but that this instruction leaves at zero."""
    return Modifier(name, (0,), "")


def _broadcast(instruction: Instruction, cbsz: int) -> Iterator[Effect]:
    if cbsz:
        size, group, chosen = instruction.m, 1 << cbsz, instruction.setting("abid")
        lanes = tuple((lane // size // group * group + chosen) * size + lane % size for lane in range(64))
        yield Effect("A", f"each group of {group} blocks takes A from its block {chosen}", lanes=lanes)


def broadcast(blocks: int) -> tuple[Modifier, Modifier]:
    return (
        Modifier("cbsz", range(blocks.bit_length()), "groups of 2^cbsz blocks share one block of A", _broadcast),
        Modifier("abid", range(blocks), "which block of each group is shared", below="cbsz"),
    )


def _lane_pattern(_: Instruction, blgp: int) -> Iterator[Effect]:
    if blgp == 3:
        yield Effect("B", "each lane takes B from the lane 16 above it", lanes=(*range(16, 64), *range(16)))
    elif blgp:
        size, first = (32, 32 * (blgp - 1)) if blgp < 3 else (16, 16 * (blgp - 4))
        lanes = tuple(first + lane % size for lane in range(64))
        yield Effect("B", f"every {size} lanes take B from lanes {first}-{first + size - 1}", lanes=lanes)


LANE_PATTERN = Modifier("blgp", range(8), "broadcasts or rotates the lanes of B", _lane_pattern)


def _index_set(instruction: Instruction, number: int) -> Iterator[Effect]:
    assert instruction.index
    bits = 4 * instruction.index.width
    if instruction.setting("cbsz"):
        yield Effect("index", "cbsz is not 0, so abid is ignored")
    else:
        yield Effect("index", shift=number * bits % 32)


def index_set(name: str, sets: int) -> Modifier:
    return Modifier(name, range(sets), "which set of indices in the index register is used", _index_set)


FIRST_INDEX_SET = Modifier("cbsz", range(4), "if not 0, the first set of indices is used whatever abid says")


def element_type(name: str, operand: str, code: int) -> Modifier:
    return Modifier(name, (code,), f"the type of {operand}: e4m3, e5m2, e2m3, e3m2 or e2m1")


def _scale_bit(name: str, shift: int) -> Modifier:
    def effects(_: Instruction, bits: int) -> Iterator[Effect]:
        return (Effect(f"scale_{each}", shift=shift * (bits >> at & 1)) for at, each in enumerate("AB"))

    return Modifier(name, range(4), f"for A and for B, adds {shift // 8} to the number of the scale's byte", effects)


SCALE_BYTE = (_scale_bit("op_sel", 8), _scale_bit("op_sel_hi", 16))


def _flagged(bits: int) -> list[str]:
    return [operand for at, operand in enumerate("ABC") if bits >> at & 1]


def negation(values: Sequence[int]) -> Modifier:
    def effects(_: Instruction, bits: int) -> Iterator[Effect]:
        return (Effect(operand, f"{operand} is negated", sign="negate") for operand in _flagged(bits))

    return Modifier(
        "neg", values, "negates each operand whose bit is set, in the order A, B" + ", C" * (len(values) > 4), effects
    )


def _negate_low(_: Instruction, bits: int) -> Iterator[Effect]:
    for operand in _flagged(bits & 3):
        yield Effect(operand, f"the low half of each register of {operand} is negated", sign="negate low")
    if bits & 4:
        yield Effect("C", "C is negated", sign="negate")


def _negate_high(_: Instruction, bits: int) -> Iterator[Effect]:
    for operand in _flagged(bits & 3):
        yield Effect(operand, f"the high half of each register of {operand} is negated", sign="negate high")
    if bits & 4:
        yield Effect("C", "C's absolute value is taken, before any negation", sign="absolute")


def half_negations(values: Sequence[int]) -> tuple[Modifier, Modifier]:
    return (
        Modifier("neg_lo", values, "by bit: negates A's low halves, B's low halves, C", _negate_low),
        Modifier("neg_hi", values, "by bit: negates A's high halves, B's high halves; takes |C|", _negate_high),
    )


def signedness(bits: int) -> Modifier:
    return Modifier("neg_lo", (bits,), "by bit: A is signed, B is signed")


def clamp(values: Sequence[int]) -> Modifier:
    def effects(_: Instruction, value: int) -> Iterator[Effect]:
        yield Effect("D", f"a sum that overflows {'saturates' if value else 'wraps'}")

    return Modifier("clamp", values, "sums saturate instead of wrapping", effects)


def _half(_: Instruction, bits: int) -> Iterator[Effect]:
    for operand in "CD":
        yield Effect(operand, f"{operand} is in the {'high' if bits else 'low'} half of each register", 4 * bits)


RESULT_HALF = Modifier("op_sel", (0, 4), "bit 2 puts C and D in the high half of each register", _half)


def lane_selector(name: str, operand: str, together: int) -> Modifier:
    """NVIDIA's choice of which `together` of each four lanes supply an operand."""

    def effects(instruction: Instruction, chosen: int) -> Iterator[Effect]:
        picked = range(chosen * together, (chosen + 1) * together)
        lanes = tuple(lane // 4 * 4 + picked[lane % together] for lane in range(instruction.lanes))
        which = " and ".join(map(str, picked))
        yield Effect(operand, f"{operand} comes from lane{'s' * (together > 1)} {which} of each four", lanes=lanes)

    summary = f"which lanes of each four supply {operand}"
    return Modifier(name, range(4 // together), summary, effects) if together < 4 else absent(name)


def byte_selector(name: str, operand: str, count: int) -> Modifier:
    summary = f"the first byte of {operand} in its register"
    return Modifier(name, range(0, 4, count), summary, lambda _, byte: [Effect(operand, shift=8 * byte)])


def _transposed(_: Instruction, value: int) -> Iterator[Effect]:
    yield Effect("B", f"B is contiguous along {'N' if value else 'K'} in shared memory")


TRANSPOSED_B = Modifier("trans_b", range(2), "B is contiguous along N instead of K", _transposed)
