"""Mutated lines and encodings of every instruction either round-trip or get a TileryError.

TILERY_TEST_LONGER=250 runs it for about ten minutes.
"""

import random
import re

import pytest
from helpers import seeds

from tilery import TileryError, assemble, disassemble, explain
from tilery.asm.amd_forms import form
from tilery.catalog import instructions, named_target, support

ROUNDS = len(seeds(400))
TARGETS = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1100:wave64", "gfx1201", "gfx1201:wave64"]
AMX = [
    "tdpbssd tmm1, tmm2, tmm3",
    "tileloadd tmm2, [rax + 8*r13 - 128]",
    "tilestored %tmm3, -8(%r9d,%ecx,4)",
    "ldtilecfg [rip + 64]",
    "tilezero tmm7",
    "tilerelease",
]
TOKENS = [
    *"0189,:[]()-+*.%avs;#\"\t\r\n\0٣²İ\ufeff\u2028\ud800",
    *("", " ", "9" * 30, "9" * 5000, "0xffffffff", "1e999", "-0.5", "0b1", "010", "08", "255", "256", "2147483648"),
    *("vcc", "m0", "rip", "rsp", "riz", "ds:", "//", "/*", "*/", "k:", ".text", " clamp", " cbsz:1", " neg:[1,0,1]"),
]  # fmt: skip


def valid_lines(target):
    """One line for each opcode."""
    if target not in TARGETS:
        return list(AMX)
    chip, words = named_target(target), {}
    for record in (*instructions(chip), *support(chip)):
        size, word, slots, _ = form(record, chip)
        word |= sum((256 + 32 * at) % (1 << slot.bits) << slot.at for at, slot in enumerate(slots))
        words[word.to_bytes(size, "little")] = None
    return [disassemble(word, target) for word in words]


def mutated_text(chance, text):
    tokens = re.findall(r"[a-z_]\w{3,}|[a-z]+|\d+|.", text)
    for _ in range(chance.choice([1, 1, 3])):
        at = chance.randrange(len(tokens))
        tokens[at : at + chance.randrange(2)] = [chance.choice(chance.choice([TOKENS, tokens]))]
    return "".join(tokens)


def mutated_bytes(chance, data):
    number = int.from_bytes(data)
    for _ in range(chance.choice([1, 1, 3])):
        number ^= 1 << chance.randrange(8 * len(data))
    return (number.to_bytes(len(data)) + chance.randbytes(4))[: len(data) + chance.choice([0, 0, 0, 0, -1, 1, 4])]


def unless_refused(function, given, target):
    try:
        return function(given, target)
    except TileryError:
        return None


@pytest.mark.parametrize("target", [*TARGETS, "graniterapids"])
def test_mutations(target):
    chance, lines, accepted = random.Random(target), valid_lines(target), [0, 0, 0]
    for _ in range(ROUNDS):
        at = chance.randrange(len(lines))
        text, data = mutated_text(chance, lines[at]), assemble(lines[at], target)
        code = unless_refused(assemble, text, target)
        if code:
            printed = disassemble(code, target)
            assert assemble(printed, target) == code, text
            if "\n" not in printed and " " in printed:
                assert code.hex(" ") in repr(explain(printed, target))
        else:
            unless_refused(explain, text, target)
        dumped = unless_refused(disassemble, mutated_text(chance, data.hex(" ")), target)
        data = mutated_bytes(chance, data)
        printed = unless_refused(disassemble, data, target)
        if printed:
            again = assemble(printed, target)
            # An x86 address has several encodings.
            assert again == data if target in TARGETS else disassemble(again, target) == printed, data
            lines[at] = printed.splitlines()[0]
        accepted = [count + bool(each) for count, each in zip(accepted, (code, dumped, printed), strict=True)]
    assert all(0.01 < count / ROUNDS < 0.8 for count in accepted)
