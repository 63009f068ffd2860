"""Finding an instruction by any of its names, setting its modifiers, and saying what would work instead."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from math import log2
from numbers import Integral

from tilery.catalog import TARGETS, instructions, support
from tilery.catalog.operands import b1
from tilery.catalog.records import Instruction, Support
from tilery.catalog.targets import Target
from tilery.errors import TileryError
from tilery.formats import Format, element, f32, tf32

LONGEST_NAME = 200

# Other words for a modifier, tried where an instruction has none of that name. AMD's calculator uses these.
_SYNONYMS = {
    "opsel": ("op_sel", "index_key"),
    "op_sel": ("index_key",),
    "opsel_hi": ("op_sel_hi",),
    "neg": ("neg_lo",),
    "neg_lo": ("neg",),
    "blgp": ("neg",),
}


def find(
    name: str, target: Target, a: object = None, b: object = None, settings: Mapping[str, object] = {}
) -> Instruction:
    """The record for a mnemonic, an LLVM intrinsic or IREE's name, with these element types and modifiers."""
    if not isinstance(name, str):
        raise TileryError(f"an instruction's name is a string, not {type(name).__name__}")
    if len(name) > LONGEST_NAME:
        raise TileryError(f"an instruction's name has at most {LONGEST_NAME} characters, not {len(name)}")
    key = name.strip().lower().lstrip("@")
    records = _named(key, target)
    if not records:
        raise missing(key, target)
    return configured(_with_types(records, target, a, b), settings)


@cache
def mnemonics(target: Target) -> dict[str, list[Instruction]]:
    """The records of each mnemonic, its default first: on a CPU, that of the widest vectors."""
    found: dict[str, list[Instruction]] = {}
    for record in instructions(target):
        found.setdefault(record.name, []).append(record)
    return {name: sorted(records, key=lambda each: -each.m * each.n * each.k) for name, records in found.items()}


@cache
def spellings(target: Target) -> dict[str, list[Instruction]]:
    """The records of each name that an assembler takes, in lower case."""
    groups = mnemonics(target).values()
    return {name.lower(): records for records in groups for name in (*records[0].aliases, records[0].name)}


@cache
def _other_names(target: Target) -> dict[str, list[Instruction]]:
    found: dict[str, list[Instruction]] = {}
    # Scaled records come first, because the one intrinsic that serves two mnemonics is named for them.
    for record in sorted(instructions(target), key=lambda each: not each.scale_a):
        for name in filter(None, (record.intrinsic.name, *iree_names(record))):
            found.setdefault(name.lower(), []).append(record)
    return {name: [each for each in records if each.name == records[0].name] for name, records in found.items()}


def movers(key: str, target: Target) -> list[Support]:
    """The support instruction of this name, if `target` has one."""
    return [each for each in support(target) if key in (each.name, *each.aliases)]


def _named(key: str, target: Target) -> list[Instruction]:
    if key in spellings(target):
        return spellings(target)[key]
    others = _other_names(target)
    # An overloaded intrinsic has its types after its name.
    while key not in others and (suffix := re.search(r"\.(v\d+)?b?[if]\d+$", key)) and key.startswith("llvm.amdgcn"):
        key = key[: suffix.start()]
    return others.get(key) or others.get(f"{key}.internal", [])


def iree_names(record: Instruction) -> list[str]:
    """What IREE calls an instruction, by the pattern of its `MMAIntrinsic` names. Its I8 is signed."""
    families = {"cdna": ["MFMA"], "rdna3": ["WMMAR3", "WMMA"], "rdna4": ["WMMAR4"]}
    prefixes = next((names for start, names in families.items() if record.needs[0].startswith(start)), [])
    stem = f"{record.c.format.name.upper()}_{record.m}x{record.n}x{record.k}"
    if record.scale_a:
        return [f"{prefix}_SCALE_{stem}_B32" for prefix in prefixes]
    formats = dict.fromkeys((record.a.format, record.b.format))
    if not record.is_plain or any(each.kind == "unsigned" or each is tf32 for each in formats):
        return []
    types = "_".join(
        each.dtype.replace("float8_", "F8") if each.dtype[:6] == "float8" else each.name for each in formats
    )
    return [f"{prefix}_{stem}_{types.upper()}" for prefix in prefixes]


def _with_types(records: list[Instruction], target: Target, a: object, b: object) -> list[Instruction]:
    wanted = [None if each is None else b1 if str(each) == "b1" else element(each) for each in (a, b)]

    def takes(record: Instruction) -> bool:
        pairs = zip(wanted, (record.a.format, record.b.format), strict=True)
        return all(given in (None, own) or (given, own) == (f32, tf32) for given, own in pairs)

    if matching := list(filter(takes, records)):
        return matching
    left, right = ({getattr(each, side).format.name: 0 for each in records} for side in "ab")
    other = nearest(records[0], filter(takes, instructions(target)))
    raise TileryError(
        f"{records[0].name} multiplies {_either(left)} by {_either(right)}, "
        f"not {wanted[0] or records[0].a.format} by {wanted[1] or records[0].b.format}; "
        + (f"{other.name} does" if other else f"no instruction of {target.name} does")
    )


def configured(records: Sequence[Instruction], settings: Mapping[str, object]) -> Instruction:
    """The first of one mnemonic's records that allows these modifiers, with them set."""
    values: dict[str, int] = {}
    for name, value in settings.items():
        name, _, bit = name.lower().partition("[")
        known = [each.name for each in records[0].modifiers]
        name = next((each for each in (name, *_SYNONYMS.get(name, ())) if each in known), name)
        if bit not in ("", "0]", "1]", "2]"):
            raise TileryError(f"a modifier's bit is [0], [1] or [2], not {'[' + bit[:20]!r}")
        values[name] = values.get(name, 0) | _number(name, value) << int(bit[:1] or 0)
    for name, value in values.items():
        records = allowing(records, name, value)
    record = replace(records[0], settings=values) if values else records[0]
    check_settings(record)
    return record


def _number(name: str, value: object) -> int:
    if isinstance(value, Integral) and abs(int(value)) < 1 << 32:
        return int(value)
    if (
        isinstance(value, list | tuple)
        and len(value) <= 3
        and all(isinstance(x, Integral) and x in (0, 1) for x in value)
    ):
        return sum(int(bit) << at for at, bit in enumerate(value))
    raise TileryError(f"the modifier {name[:40]!r} takes a small integer, or a list of up to three bits")


def legal_values(records: Iterable[Instruction | Support], name: str) -> list[int]:
    return sorted(
        {value for record in records for each in record.modifiers if each.name == name for value in each.values}
    )


def allowing[Record: Instruction | Support](records: Sequence[Record], name: str, value: int) -> list[Record]:
    """Those of one mnemonic's records that take this value of a modifier. There must be some."""
    if found := [record for record in records if value in legal_values([record], name)]:
        return found
    if not any(each.name == name and each.summary for each in records[0].modifiers):
        raise unsupported(records[0], name)
    legal = span_of(legal_values(records, name))
    raise TileryError(f"{name} is out of range: {records[0].name} takes {legal} here, not {value}")


def unsupported(record: Instruction | Support, name: str) -> TileryError:
    usable = ", ".join(each.name for each in record.modifiers if each.summary)
    return TileryError(f"{record.name} does not support the modifier {name[:40]!r}; it takes {usable or 'none'}")


def check_settings(record: Instruction) -> None:
    for name, value in record.settings.items():
        allowing([record], name, value)
    for each in record.modifiers:
        if each.below and record.setting(each.name) >> record.setting(each.below):
            value = record.setting(each.name)
            raise TileryError(
                f"{each.name} is out of range: it must be below 2^{each.below}, "
                f"so {each.name}:{value} needs {each.below}:{value.bit_length()} or more"
            )


def span_of(values: Sequence[int]) -> str:
    """Sorted numbers, in words."""
    return f"{values[0]} to {values[-1]}" if 2 < len(values) == values[-1] - values[0] + 1 else _either(values)


def _either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def nearest(wanted: Instruction, records: Iterable[Instruction]) -> Instruction | None:
    """The record most like `wanted`: in its types first, then in its kind, then in its shape."""

    def gap(own: Format, other: Format) -> float:
        unlike = own.is_float != other.is_float
        return 0 if own is other else 1 + (not own.holds(other)) + 2 * unlike + abs(log2(own.bits / other.bits))

    def distance(each: Instruction) -> tuple[float, ...]:
        types = sum(gap(getattr(each, side).format, getattr(wanted, side).format) for side in "abc")
        kinds = (each.sparse != wanted.sparse) + (each.blocks != wanted.blocks) + (each.along_k != wanted.along_k)
        shape = sum(abs(log2(getattr(each, side) / getattr(wanted, side))) for side in "mnk")
        return types, kinds + (bool(each.scale_a) != bool(wanted.scale_a)), shape, each.name != wanted.name

    return min(records, key=distance, default=None)


def unavailable(record: Instruction, target: Target) -> TileryError:
    """The error for a record that does not run on `target`."""
    if set(record.needs) <= set(target.features):
        chip = target.name.partition(":")[0]
        return TileryError(
            f"this {record.name} is laid out for wave{record.lanes}, but {target.name} runs wave{target.wave}; "
            f"compile for {chip}:wave{record.lanes}, or look the instruction up for {target.name}"
        )
    if record.name in mnemonics(target):
        return TileryError(f"this is another chip's {record.name}; look the instruction up for {target.name}")
    homes = [name for name, each in TARGETS.items() if record.name in mnemonics(each)]
    other = nearest(record, instructions(target))
    return TileryError(
        f"{target.name} does not have {record.name}, which is on {', '.join(homes) or 'no target'}"
        + (f"; the nearest on {target.name} is {other.name}" if other else "")
    )


def missing(key: str, target: Target) -> TileryError:
    """The error for a name that `target` does not have."""
    for other in sorted(TARGETS.values(), key=lambda each: each.architecture != target.architecture):
        if records := _named(key, other):
            if records[0].name in mnemonics(target):
                return TileryError(f"{target.name} does not have {key}; its spelling there is {records[0].name}")
            return unavailable(records[0], target)
    homes = [name for name, other in TARGETS.items() if movers(key, other)]
    if movers(key, target):
        return TileryError(f"{key} only moves data, so it has no shape or layout; `explain` describes it")
    if homes:
        return TileryError(f"{target.name} does not have {key}, which is on {', '.join(homes)}")
    if (as_tf32 := key.replace("f32.f32.f32", "f32.tf32.tf32", 1)) in spellings(target):
        return TileryError(f"an f32 factor means tf32 on NVIDIA; the nearest on {target.name} is {as_tf32}")
    words = _words(key)
    guess = max(_vocabulary(target), key=lambda each: len(each[1] & words) / len(each[1] | words))[0]
    limit = " Of mma.sp, it holds only the forms with a kind::." if key.startswith("mma.sp") else ""
    return TileryError(
        f"unknown instruction {key[:LONGEST_NAME]!r}: the catalog has none of that name.{limit} The nearest on "
        f"{target.name} is {guess}; `tilery instructions --target {target.name}` lists them all"
    )


def _words(name: str) -> frozenset[str]:
    """A name's words, pairs of words, and runs of three letters: enough to match both types and typing slips."""
    words = re.split(r"[._]", name.lower())
    pairs = map(".".join, pairwise(words))
    return frozenset((*words, *pairs, *(word[at : at + 3] for word in words for at in range(len(word) - 2))))


@cache
def _vocabulary(target: Target) -> list[tuple[str, frozenset[str]]]:
    return [(name, _words(name)) for name in (*mnemonics(target), *(each.name for each in support(target)))]
